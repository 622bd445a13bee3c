//! Reads job records for the CLI and the API.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::search::find_matching_ids;
use crate::model::{
    JobError, JobId, JobOverrides, Json, Name, Outcome, RetryState, Status, Timestamp,
    count_fitting_items,
};
use crate::store::engine::{
    Session, Store, Transaction, define_row, impl_column, impl_row, parse_json, values,
};
use crate::store::tables::claims::load_claimed_ids;
use crate::store::tables::ready::BLOCK_SIZE;
use crate::store::types::{AttemptRecord, BurialCause, JobDetails, JobFilter, JobRecord, Result};

/// A page ends with the job whose attempts, or whose errors, bring their total size above this limit, in bytes. A
/// record omits the attempts of a job that exceeds this alone.
const MAX_PAGE_BYTES: usize = 4 << 20;
const MAX_ATTEMPT_PAGE_BYTES: usize = 1 << 20;

const ATTEMPT_SIZE: &str =
    "200 + coalesce(octet_length(output), 0) + coalesce(octet_length(error), 0)";
const SELECT_ERROR_SIZES: &str = "SELECT id, CAST(
        coalesce((SELECT octet_length(error) FROM @buried WHERE job_id = id), 0)
        + coalesce((SELECT octet_length(error) FROM @attempts
                    WHERE job_id = id ORDER BY number DESC LIMIT 1), 0) AS bigint)
    FROM @jobs WHERE id IN ?";
const SELECT_ATTEMPT_RANGE: &str = "
    SELECT number, outcome, instance, started_at, finished_at, error, output
    FROM @attempts WHERE job_id = ? AND number > ? AND number <= ? ORDER BY number";
const SELECT_JOB_DATA: &str = "SELECT {bytes payload},
    (SELECT result FROM @attempts WHERE job_id = id ORDER BY number DESC LIMIT 1),
    (SELECT data FROM @progress WHERE job_id = id) FROM @jobs WHERE id = ?";
const SELECT_BURIAL_CAUSES: &str = "SELECT {columns} FROM @burials
    GROUP BY queue, handler, error_type HAVING sum(jobs) > 0 ORDER BY 4 DESC, 1, 2, 3";
const SELECT_JOB_RECORDS: &str = "SELECT {columns} FROM @jobs AS job
    LEFT JOIN @buried AS burial ON burial.job_id = job.id
    LEFT JOIN @attempts AS latest ON latest.job_id = job.id
        AND number = (SELECT max(number) FROM @attempts WHERE job_id = job.id)
    WHERE id IN ? ORDER BY id DESC";
const SELECT_ATTEMPTS: &str = "
    SELECT job_id, number, outcome, instance, started_at, finished_at, error, output
    FROM @attempts WHERE job_id IN ? ORDER BY job_id, number";

impl_row!(BurialCause { queue, handler, error_type, jobs = "CAST(sum(jobs) AS bigint)" });
impl_column!(variant Outcome);
impl_column!(reader: AttemptRecord => {
    let (number, outcome, instance) = reader.read()?;
    let (started_at, finished_at, error, output) = reader.read()?;
    Self { number, outcome, instance, started_at, finished_at, error: decode_error(error), output }
});

define_row! {
    struct JobRecordRow {
        id: JobId,
        handler: Name = "job.handler",
        queue: Name = "job.queue",
        priority: i64,
        created_at: Timestamp,
        expires_at: Option<Timestamp>,
        retry_state: Option<Vec<u8>> = "tally",
        overrides: Option<Vec<u8>> = "settings",
        /// Set if the job is in `ready`, as a single row or in a block, or in `held`.
        due_row_id: Option<i64> = "coalesce(
            (SELECT job_id FROM @ready
             WHERE queue = job.queue AND tier = -job.priority AND job_id = job.id),
            (SELECT job_id FROM @ready
             WHERE queue = job.queue AND tier = -job.priority
                 AND job_id = job.id - job.id % ? AND size > 1),
            (SELECT job_id FROM @held WHERE job_id = job.id))",
        due_at: Option<Timestamp> = "(SELECT due_at FROM @waiting WHERE job_id = job.id)",
        buried_at: Option<Timestamp> = "burial.finished_at",
        burial_error: Option<Vec<u8>> = "burial.error",
        attempt_count: Option<i64> = "number",
        last_finished_at: Option<Timestamp> = "latest.finished_at",
        last_error: Option<Vec<u8>> = "latest.error",
        cancelled_at: Option<Timestamp> =
            "(SELECT finished_at FROM @cancelled WHERE job_id = job.id)",
        schedule: Option<String> = "(SELECT name FROM @ticks WHERE job_id = job.id)",
        last_outcome: Option<Vec<u8>> = "latest.outcome",
        limit: Option<Name> = "(SELECT limit_name FROM @held WHERE job_id = job.id)",
    }
}

/// Returns a page of the jobs that match `filter`, newest first, after skipping `offset`, and
/// whether more jobs match. The page has fewer than `limit` jobs if it exceeds `MAX_PAGE_BYTES`.
pub async fn list_jobs(
    store: &Store,
    filter: &JobFilter,
    offset: usize,
    limit: usize,
    include_attempts: bool,
) -> Result<(Vec<JobRecord>, bool)> {
    let mut transaction = Transaction::begin_read(store).await?;
    let claimed_ids = load_claimed_ids(&mut transaction).await?;
    let max_count = offset.saturating_add(limit).saturating_add(1);
    let ids = find_matching_ids(&mut transaction, filter, &claimed_ids, max_count).await?;
    let mut ids = ids.get(offset..).unwrap_or_default();
    let records =
        fetch_job_page(&mut transaction, &mut ids, limit, &claimed_ids, include_attempts).await?;
    transaction.end_read().await.map(|()| (records, !ids.is_empty()))
}

/// Removes a page of at most `limit` from the start of `ids`, and returns its records with their
/// attempts, newest first.
pub async fn load_job_page(
    store: &Store,
    ids: &mut &[i64],
    limit: usize,
) -> Result<Vec<JobRecord>> {
    let mut transaction = Transaction::begin_read(store).await?;
    let claimed_ids = load_claimed_ids(&mut transaction).await?;
    let records = fetch_job_page(&mut transaction, ids, limit, &claimed_ids, true).await?;
    transaction.end_read().await.map(|()| records)
}

/// Returns a page of the attempts of job `id` whose numbers exceed `after`, oldest first, and
/// whether more follow. The page has fewer than `limit` if it exceeds `MAX_ATTEMPT_PAGE_BYTES`.
pub async fn list_attempts(
    store: &Store,
    id: JobId,
    after: i64,
    limit: usize,
) -> Result<(Vec<AttemptRecord>, bool)> {
    let sql = format!(
        "SELECT number, CAST({ATTEMPT_SIZE} AS bigint) FROM @attempts
         WHERE job_id = ? AND number > ? ORDER BY number LIMIT ?"
    );
    let mut session = Session::open_reader(store).await?;
    let sizes: Vec<(i64, usize)> =
        session.fetch_all(&sql, &values![id, after, limit as i64 + 1]).await?;
    let count = count_fitting_items(
        sizes.iter().take(limit).map(|(_, size)| *size),
        MAX_ATTEMPT_PAGE_BYTES,
    );
    let Some(&(last, _)) = sizes[..count].last() else { return Ok((Vec::new(), false)) };
    let attempts = session.fetch_all(SELECT_ATTEMPT_RANGE, &values![id, after, last]).await?;
    Ok((attempts, count < sizes.len()))
}

/// Returns the records of `ids` without their attempts, newest first.
pub async fn load_job_records(store: &Store, ids: &[i64]) -> Result<Vec<JobRecord>> {
    let mut transaction = Transaction::begin_read(store).await?;
    let claimed_ids = load_claimed_ids(&mut transaction).await?;
    let records = fetch_job_records(&mut transaction, ids, &claimed_ids).await?;
    transaction.end_read().await.map(|()| records)
}

pub async fn load_job_details(store: &Store, id: JobId) -> Result<Option<JobDetails>> {
    let mut transaction = Transaction::begin_read(store).await?;
    let claimed_ids = load_claimed_ids(&mut transaction).await?;
    let mut records =
        fetch_job_page(&mut transaction, &mut &[id.0][..], 1, &claimed_ids, true).await?;
    let Some(record) = records.pop() else { return transaction.end_read().await.map(|()| None) };
    let (payload, result, progress) = transaction.fetch_one(SELECT_JOB_DATA, &values![id]).await?;
    transaction.end_read().await?;
    let [payload, result, progress] = [payload, result, progress].map(decode_json);
    Ok(Some(JobDetails { record, payload: payload.unwrap_or_default(), result, progress }))
}

/// Returns corrupt JSON as a JSON string, so that an operator can still recover its content.
fn decode_json(bytes: Option<Vec<u8>>) -> Option<Json> {
    let bytes = bytes?;
    Json::from_stored(&bytes).or_else(|_| Json::from_value(&String::from_utf8_lossy(&bytes))).ok()
}

/// Maps each of `ids` that is not finalized to whether it is claimed.
pub(crate) async fn find_unfinished_jobs(
    store: &Store,
    ids: &[i64],
) -> Result<BTreeMap<i64, bool>> {
    if ids.is_empty() {
        return Ok(BTreeMap::new());
    }
    let records = load_job_records(store, ids).await?;
    let unfinished = records.iter().filter(|record| !record.status.is_final());
    Ok(unfinished.map(|record| (record.id.0, record.status == Status::Processing)).collect())
}

/// Returns the causes in descending order of job count.
pub async fn list_burial_causes(store: &Store) -> Result<Vec<BurialCause>> {
    Session::open_reader(store).await?.fetch_all(SELECT_BURIAL_CAUSES, &[]).await
}

async fn fetch_job_records(
    session: &mut Session,
    ids: &[i64],
    claimed_ids: &HashSet<i64>,
) -> Result<Vec<JobRecord>> {
    let rows = session.fetch_all(SELECT_JOB_RECORDS, &values![BLOCK_SIZE, ids]).await?;
    Ok(rows.into_iter().map(|row| build_record(row, claimed_ids)).collect())
}

/// Removes a page from the start of `remaining_ids`, and returns its records, newest first.
async fn fetch_job_page(
    session: &mut Session,
    remaining_ids: &mut &[i64],
    limit: usize,
    claimed_ids: &HashSet<i64>,
    include_attempts: bool,
) -> Result<Vec<JobRecord>> {
    let mut ids = &remaining_ids[..limit.min(remaining_ids.len())];
    if ids.len() > 1 {
        truncate_page(session, SELECT_ERROR_SIZES, &mut ids).await?;
    }
    let mut attempts: BTreeMap<i64, Vec<_>> = BTreeMap::new();
    if include_attempts {
        let sql = format!(
            "SELECT job_id, CAST(sum({ATTEMPT_SIZE}) AS bigint) FROM @attempts
             WHERE job_id IN ? GROUP BY job_id"
        );
        let is_last_oversized = truncate_page(session, &sql, &mut ids).await?;
        let values = values![&ids[..ids.len() - usize::from(is_last_oversized)]];
        for (job_id, attempt) in session.fetch_all(SELECT_ATTEMPTS, &values).await? {
            attempts.entry(job_id).or_default().push(attempt);
        }
    }
    let mut records = fetch_job_records(session, ids, claimed_ids).await?;
    for record in records.iter_mut().filter(|_| include_attempts) {
        record.attempts = Some(attempts.remove(&record.id.0).unwrap_or_default());
    }
    *remaining_ids = &remaining_ids[ids.len()..];
    Ok(records)
}

/// Truncates `ids` after the job that brings the total of the sizes that `sql` selects above
/// `MAX_PAGE_BYTES`. Returns whether that job exceeds it alone.
async fn truncate_page(session: &mut Session, sql: &str, ids: &mut &[i64]) -> Result<bool> {
    let sizes = HashMap::<i64, usize>::from_iter(session.fetch_all(sql, &values![*ids]).await?);
    let mut total_bytes = 0;
    for (index, id) in ids.iter().enumerate() {
        let size = sizes.get(id).copied().unwrap_or(0);
        total_bytes += size;
        if total_bytes > MAX_PAGE_BYTES {
            *ids = &ids[..=index];
            return Ok(size > MAX_PAGE_BYTES);
        }
    }
    Ok(false)
}

/// Derives the job's status from the state table that contains it.
fn build_record(row: JobRecordRow, claimed_ids: &HashSet<i64>) -> JobRecord {
    let retry_state: RetryState =
        parse_json(row.retry_state.as_deref(), "tally").unwrap_or_default().unwrap_or_default();
    let (status, finished_at) = if claimed_ids.contains(&row.id.0) {
        (Status::Processing, None)
    } else if row.due_row_id.is_some() || row.due_at.is_some() {
        (if retry_state.counted_attempts > 0 { Status::Failed } else { Status::Pending }, None)
    } else if row.buried_at.is_some() {
        (Status::Buried, row.buried_at)
    } else if row.cancelled_at.is_some() {
        (Status::Cancelled, row.cancelled_at)
    } else if row.last_outcome.as_deref() == Some(Outcome::Completed.as_str().as_bytes()) {
        (Status::Completed, row.last_finished_at)
    } else {
        (Status::Buried, None)
    };
    let error = match (status, row.buried_at) {
        // The job's row in `waiting`, `ready`, `held` or `claims` was deleted externally.
        (Status::Buried, None) => Some(JobError::new(
            "orphaned",
            "the job never completed and is in no state table, so it cannot run",
        )),
        (_, Some(_)) => decode_error(row.burial_error),
        _ => decode_error(row.last_error),
    };
    let mut overrides: Option<JobOverrides> =
        parse_json(row.overrides.as_deref(), "setting").unwrap_or_default();
    let branch = overrides.as_mut().and_then(|overrides| overrides.workflow.take());
    JobRecord {
        id: row.id,
        handler: row.handler,
        queue: row.queue,
        status,
        priority: row.priority,
        schedule: row.schedule,
        limit: row.limit,
        workflow: branch.map(|branch| branch.run),
        attempt_count: row.attempt_count.unwrap_or(0),
        attempts_spent: retry_state.counted_attempts,
        redrives: retry_state.redrives,
        created_at: row.created_at,
        due_at: row.due_at,
        expires_at: row.expires_at,
        finished_at,
        error,
        settings: overrides.filter(|overrides| *overrides != JobOverrides::default()),
        attempts: None,
    }
}

/// Returns an `undecodable` error for corrupt JSON, so that one value cannot fail a job list, or
/// the cancellations and schedule ticks that read these records.
fn decode_error(json: Option<Vec<u8>>) -> Option<JobError> {
    parse_json(json.as_deref(), "error")
        .unwrap_or_else(|error| Some(JobError::new("undecodable", error.to_string())))
}
