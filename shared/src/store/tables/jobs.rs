//! The `jobs` table, decoded as [`Job`].

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::keys::schedule_key_expiry;
use super::receipts::{delete_receipts, get_block_start};
use crate::model::{
    Branch, ClaimNumber, Job, JobError, JobId, JobOverrides, Json, Name, RetryState, Timestamp,
};
use crate::store::engine::{
    FromRow, Session, build_id_condition, build_locking_condition, define_row, parse_json, to_json,
    values,
};
use crate::store::types::Result;

pub(crate) const JOBS_TABLE: &str = "@jobs (id, priority, created_at, run_at, expires_at, queue, handler, settings, payload, explicit_queue, branch)";
pub(crate) const EXPIRIES_TABLE: &str = "@expiries (job_id, expires_at)";
/// Most jobs have no row in these tables, which one index probe per table shows for a whole batch.
const PROBE_DEPENDENT_TABLES: &str = "
    SELECT (SELECT min(job_id) FROM @progress WHERE job_id >= ?),
           (SELECT min(job_id) FROM @ticks WHERE job_id >= ?),
           (SELECT min(job_id) FROM @receipts WHERE job_id >= ?),
           (SELECT min(job_id) FROM @job_keys WHERE job_id >= ?)";

define_row! {
    struct JobRow<'r> {
        id: JobId,
        handler: Option<&'r [u8]>,
        queue: Option<&'r [u8]>,
        priority: i64,
        expires_at: Option<Timestamp>,
        retry_state: Option<&'r [u8]> = "tally",
        overrides: Option<&'r [u8]> = "settings",
        payload: Option<&'r [u8]> =
            "CASE WHEN octet_length(payload) <= ? OR id IN ? THEN {bytes payload} END",
        /// Empty if it is too large to read.
        progress: Option<&'r [u8]> = "CASE WHEN tally IS NOT NULL THEN (
            SELECT CASE WHEN octet_length(data) <= ? OR id IN ? THEN data ELSE '' END
            FROM @progress WHERE job_id = id) END",
        due_at: Timestamp = "CASE WHEN run_at > created_at THEN run_at ELSE created_at END",
        branch: Option<&'r [u8]>,
    }
}

/// The default loads jobs outside any claim, without their payloads.
#[derive(Default)]
pub(crate) struct LoadOptions<'a> {
    pub(crate) claim: ClaimNumber,
    pub(crate) claimed_at: Timestamp,
    /// A payload or progress up to this size is read, and those of the jobs in `large_payload_ids`.
    pub(crate) max_payload_bytes: Option<i64>,
    pub(crate) large_payload_ids: &'a [i64],
}

pub(crate) struct LoadedJob {
    pub(crate) job: Job,
    /// Set if the row is corrupt, so that the job cannot run.
    pub(crate) decode_error: Option<JobError>,
    /// If `false`, `job.payload` or `job.progress` was not read.
    pub(crate) has_payload: bool,
}

pub(crate) fn collect_job_ids(jobs: &[Arc<Job>]) -> Vec<i64> {
    jobs.iter().map(|job| job.id.0).collect()
}

pub(crate) async fn load_jobs(
    session: &mut Session,
    ids: &[i64],
    options: &LoadOptions<'_>,
) -> Result<Vec<LoadedJob>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let (condition, id_values) = build_id_condition("id", ids);
    let sql = format!("SELECT {{columns}} FROM @jobs WHERE {condition}");
    let max_bytes = options.max_payload_bytes.unwrap_or(-1);
    let size_values = values![max_bytes, options.large_payload_ids];
    let values = [&size_values[..], &size_values, &id_values].concat();
    let mut jobs: Vec<LoadedJob> = Vec::with_capacity(ids.len());
    for row in session.fetch_rows(&JobRow::expand_columns(&sql), &values).await? {
        let previous = jobs.last().map(|loaded| &loaded.job);
        jobs.push(decode_job(&row.decode()?, previous, options));
    }
    Ok(jobs)
}

/// Pairs each of `ids` with the total size of its payload and progress.
pub(crate) async fn load_payload_sizes(
    session: &mut Session,
    ids: &[i64],
) -> Result<Vec<(i64, usize)>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let (condition, values) = build_id_condition("id", ids);
    let sql = format!(
        "SELECT id, CAST(octet_length(payload)
             + coalesce((SELECT octet_length(data) FROM @progress WHERE job_id = id), 0) AS bigint)
         FROM @jobs WHERE {condition}"
    );
    let sizes = HashMap::<i64, usize>::from_iter(session.fetch_all(&sql, &values).await?);
    Ok(ids.iter().map(|id| (*id, sizes.get(id).copied().unwrap_or(0))).collect())
}

pub(crate) async fn load_jobs_without_payloads(
    session: &mut Session,
    ids: &[i64],
) -> Result<Vec<Arc<Job>>> {
    let jobs = load_jobs(session, ids, &LoadOptions::default()).await?;
    Ok(jobs.into_iter().map(|loaded| loaded.job.into()).collect())
}

/// Recovers the workflow branch of a job with undecodable `settings`. Finalization needs it to
/// notify the run, and needs `is_corrupt` to release the unique key.
fn recover_overrides(row: &JobRow) -> JobOverrides {
    #[derive(serde::Deserialize)]
    struct PartialOverrides {
        workflow: Option<Branch>,
    }
    // A job that format 1 stored has no `branch` column value.
    let parse_settings =
        || parse_json::<PartialOverrides>(row.overrides, "setting").ok()??.workflow;
    let workflow = parse_json(row.branch, "branch").unwrap_or_default().or_else(parse_settings);
    JobOverrides { workflow, is_corrupt: true, ..JobOverrides::default() }
}

/// Reuses the allocation of `previous` if `bytes` is the same name.
fn decode_name(bytes: Option<&[u8]>, previous: Option<&Name>) -> Name {
    match previous {
        Some(previous) if bytes == Some(previous.as_bytes()) => previous.clone(),
        _ => Name::from_stored(&String::from_utf8_lossy(bytes.unwrap_or_default())),
    }
}

fn decode_job(row: &JobRow, previous: Option<&Job>, options: &LoadOptions) -> LoadedJob {
    let retry_state = parse_json::<RetryState>(row.retry_state, "tally");
    let overrides = parse_json(row.overrides, "setting");
    let payload = row.payload.map(Json::from_stored).transpose();
    let message = retry_state.as_ref().err().or(overrides.as_ref().err()).map(ToString::to_string);
    let payload_message =
        payload.as_ref().err().map(|error| format!("the stored payload is {error}"));
    let decode_error = message.or(payload_message).map(|text| JobError::new("undecodable", text));
    let retry_state = retry_state.unwrap_or_default().unwrap_or_default();
    let has_payload = matches!(payload, Ok(Some(_))) && row.progress != Some(b"");
    let job = Job {
        id: row.id,
        claim: options.claim,
        claimed_at: options.claimed_at,
        due_at: row.due_at,
        handler: decode_name(row.handler, previous.map(|job| &job.handler)),
        queue: decode_name(row.queue, previous.map(|job| &job.queue)),
        priority: row.priority as i16,
        payload: payload.unwrap_or_default().unwrap_or_default(),
        retry_state,
        expires_at: row.expires_at.filter(|_| retry_state.attempts == 0),
        overrides: overrides.unwrap_or_else(|_| Some(recover_overrides(row).into())),
        progress: row.progress.and_then(|data| Json::from_stored(data).ok()),
        permit: None,
        unloaded_bytes: 0,
    };
    LoadedJob { job, decode_error, has_payload }
}

/// Runs one `UPDATE` per distinct state, since jobs that fail together usually have equal states.
pub(crate) async fn write_retry_states(
    session: &mut Session,
    retry_states: BTreeMap<JobId, RetryState>,
) -> Result<()> {
    let mut ids_by_state: HashMap<String, Vec<i64>> = HashMap::new();
    for chunk in Vec::from_iter(retry_states).chunk_by(|left, right| left.1 == right.1) {
        let ids = chunk.iter().map(|(id, _)| id.0);
        ids_by_state.entry(to_json(&chunk[0].1)).or_default().extend(ids);
    }
    for (retry_state, ids) in &ids_by_state {
        let (condition, values) = build_locking_condition(session, "@jobs", &[], "id", ids).await?;
        let sql = format!("UPDATE @jobs SET tally = ? WHERE {condition}");
        session.execute(&sql, &[&values![retry_state][..], &values].concat()).await?;
    }
    Ok(())
}

/// Deletes the finalized jobs `ids`, which must be sorted. Their idempotency keys expire later.
pub(crate) async fn delete_job_rows(session: &mut Session, ids: &[i64]) -> Result<()> {
    let (Some(&first_id), Some(&last_id)) = (ids.first(), ids.last()) else { return Ok(()) };
    session.delete_rows("@jobs", "id", ids).await?;
    session.delete_rows("@attempts", "job_id", ids).await?;

    let values = values![first_id, first_id, get_block_start(first_id), first_id];
    let (progress_id, tick_id, receipt_id, key_id) =
        session.fetch_one(PROBE_DEPENDENT_TABLES, &values).await?;
    let is_in_range = |job_id: Option<i64>| job_id.is_some_and(|job_id| job_id <= last_id);
    if is_in_range(progress_id) {
        session.delete_rows("@progress", "job_id", ids).await?;
    }
    if is_in_range(tick_id) {
        session.delete_rows("@ticks", "job_id", ids).await?;
    }
    if is_in_range(receipt_id) {
        delete_receipts(session, ids).await?;
    }
    if is_in_range(key_id) { schedule_key_expiry(session, ids).await } else { Ok(()) }
}
