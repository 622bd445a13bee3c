//! Claims or enqueues fast-path jobs with a single statement.

use sqlx::postgres::PgSeverity;

use super::dialect::has_severity;
use crate::model::{Name, Timestamp};
use crate::store::engine::{ConnectionRole, Session, Store, define_row, values};
use crate::store::tables::id_ranges::{ID_RANGE_CHECK_DELAY, ID_RANGE_SIZE};
use crate::store::types::{ClaimQuery, ClaimedRows, Error, FastPathBatch, Result};

/// The functions are defined in the migrations.
const CALL_CLAIM_FUNCTION: &str = "SELECT * FROM @claim(?, ?, ?, ?, ?, ?, ?, ?, ?)";
const CALL_ENQUEUE_FUNCTION: &str =
    "SELECT * FROM @enqueue(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";

define_row! {
    /// One queue's claimed jobs, as parallel arrays, in the order of the function's result columns.
    struct ClaimRow<'r> {
        queue: Name,
        /// NULL if the policy version is stale.
        claimed_at: Option<Timestamp>,
        ids: Vec<i64>,
        priorities: Vec<i64>,
        handlers: Vec<String>,
        /// Concatenated; `payload_sizes` delimits them.
        payloads: &'r [u8],
        unloaded_ids: Vec<i64>,
        unloaded_sizes: Vec<i64>,
        due_times: Vec<i64>,
        payload_sizes: Vec<i64>,
    }
}

pub(super) async fn claim_jobs(
    store: &Store,
    query: &ClaimQuery<'_>,
) -> Result<Option<ClaimedRows>> {
    let queues: Vec<&str> = query.queues.iter().map(|queue| &***queue).collect();
    let values = values![
        query.request.instance.0,
        query.request.number.0,
        query.policy.version,
        &queues,
        query.limit as i64,
        query.request.get_small_payload_limit(),
        query.after.map(|cursor| &*cursor.queue),
        query.after.map_or(0, |cursor| cursor.priority_rank),
        query.after.map_or(0, |cursor| cursor.job_id),
    ];
    let mut session = Session::open(store, ConnectionRole::Write).await?;
    let mut claimed = ClaimedRows::new(query);
    for row in session.fetch_rows(CALL_CLAIM_FUNCTION, &values).await? {
        let mut row: ClaimRow = row.decode()?;
        let Some(claimed_at) = row.claimed_at else { return Ok(None) };
        claimed.claimed_at = claimed_at;
        let numbers = row.ids.into_iter().zip(row.priorities).zip(row.due_times);
        for ((((id, priority), due_at), size), handler) in
            numbers.zip(row.payload_sizes).zip(row.handlers)
        {
            let payload = row.payloads.split_off(..size as usize).ok_or(Error::Corrupt("claim"))?;
            claimed.push_fast_path_job(&row.queue, [id, priority, due_at], &handler, payload);
        }
        let sizes = row.unloaded_sizes.into_iter().map(Some);
        claimed.unloaded.extend(row.unloaded_ids.into_iter().zip(sizes));
    }
    Ok(Some(claimed))
}

/// Also returns `None` if the server rejects the statement.
pub(super) async fn enqueue_jobs(
    store: &Store,
    &FastPathBatch { policy_version, jobs, claim }: &FastPathBatch<'_>,
) -> Result<Option<(Timestamp, Vec<i64>)>> {
    let queues = Vec::from_iter(jobs.iter().map(|job| job.queue));
    let priorities = Vec::from_iter(jobs.iter().map(|job| job.priority));
    let handlers = Vec::from_iter(jobs.iter().map(|job| job.handler));
    let settings = Vec::from_iter(jobs.iter().map(|job| job.settings.as_deref().unwrap_or("")));
    let payloads = Vec::from_iter(jobs.iter().map(|job| job.payload));
    let explicit_flags = Vec::from_iter(jobs.iter().map(|job| i64::from(job.is_queue_explicit)));
    let (row_ids, row_versions): (Vec<i64>, Vec<&str>) =
        jobs.iter().filter_map(|job| job.inbox_row).unzip();
    let values = values![
        policy_version,
        &queues,
        &priorities,
        &handlers,
        &settings,
        &payloads,
        &explicit_flags,
        &row_ids,
        &row_versions,
        claim.map(|request| request.instance.0),
        claim.map(|request| request.number.0),
        store.location().wakeups,
        ID_RANGE_SIZE,
        ID_RANGE_CHECK_DELAY.as_micros() as i64
    ];
    let mut session = Session::open(store, ConnectionRole::Write).await?;
    match session.fetch_one::<(Option<Timestamp>, Vec<i64>)>(CALL_ENQUEUE_FUNCTION, &values).await {
        Ok((enqueued_at, ids)) => Ok(enqueued_at.map(|enqueued_at| (enqueued_at, ids))),
        Err(error) => match error.as_database_error() {
            // Only this severity proves a rollback. A fatal error may follow the commit.
            Some(cause) if has_severity(cause, PgSeverity::Error) => Ok(None),
            _ => Err(Error::Uncertain(error.into())),
        },
    }
}
