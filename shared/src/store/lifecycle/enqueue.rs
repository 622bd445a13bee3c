//! Inserts new jobs.

use super::{deduplication::deduplicate_jobs, placement::place_jobs};
use crate::model::{Name, NewJob, Policy};
use crate::store::backends::get_backend;
use crate::store::engine::{ConnectionMode, Session, Store, Transaction, to_json, values};
use crate::store::tables::id_ranges::record_id_ranges;
use crate::store::tables::jobs::{EXPIRIES_TABLE, JOBS_TABLE};
use crate::store::types::{Error, FastPathJob, Placement, Receipt, Result};

/// Bounds the size of each statement, since the number of follow-up jobs is unbounded.
const MAX_JOBS_PER_STATEMENT: usize = 16_384;

/// Validates a producer's `job` and returns its queue. `local_policy` is the producer's config,
/// which may differ from the published `policy`.
pub(crate) fn validate_job<'a>(
    job: &'a NewJob,
    policy: &'a Policy,
    local_policy: &'a Policy,
) -> Result<&'a Name> {
    job.validate_keys()?;
    let queue = policy.resolve_queue(job, local_policy);
    let local_binding = job.find_limit_binding(queue, local_policy);
    if let Some(binding) = local_binding.or_else(|| job.find_limit_binding(queue, policy)) {
        binding.validate_cost()?;
    }
    if policy.is_rejecting_jobs(queue) { Err(Error::Paused(queue.clone())) } else { Ok(queue) }
}

/// Skips [`validate_job`] and its paused-queue check, because no caller can receive a rejection.
pub(crate) async fn enqueue_jobs(
    transaction: &mut Transaction,
    jobs: &[&NewJob],
) -> Result<Vec<Receipt>> {
    let policy = transaction.policy.clone();
    let queues = Vec::from_iter(jobs.iter().map(|job| policy.resolve_queue(job, &policy)));
    enqueue_jobs_in_queues(transaction, jobs, &queues).await
}

/// Enqueues `jobs[index]` in `queues[index]`.
pub(crate) async fn enqueue_jobs_in_queues(
    transaction: &mut Transaction,
    jobs: &[&NewJob],
    queues: &[&Name],
) -> Result<Vec<Receipt>> {
    let mut receipts = Vec::with_capacity(jobs.len());
    let queue_chunks = queues.chunks(MAX_JOBS_PER_STATEMENT);
    for (jobs, queues) in jobs.chunks(MAX_JOBS_PER_STATEMENT).zip(queue_chunks) {
        receipts.extend(insert_jobs(transaction, jobs, queues).await?);
    }
    Ok(receipts)
}

async fn insert_jobs(
    transaction: &mut Transaction,
    jobs: &[&NewJob],
    queues: &[&Name],
) -> Result<Vec<Receipt>> {
    let ids = allocate_ids(transaction, "@job_ids", jobs.len()).await?;
    let receipts = deduplicate_jobs(transaction, jobs, queues, &ids).await?;

    let (now, policy) = (transaction.now, transaction.policy.clone());
    let overrides =
        Vec::from_iter(jobs.iter().map(|job| job.build_overrides().as_ref().map(to_json)));
    let branches = Vec::from_iter(jobs.iter().map(|job| job.workflow.as_ref().map(to_json)));
    let (mut job_rows, mut placements, mut expiry_rows) =
        (Vec::with_capacity(jobs.len()), Vec::with_capacity(jobs.len()), Vec::new());
    let new_indexes = (0..jobs.len()).filter(|&index| !receipts[index].deduplicated);
    for index in new_indexes.clone() {
        let (id, job, queue) = (receipts[index].id, jobs[index], queues[index]);
        let priority = i64::from(job.priority);
        let (due_at, expires_at) = (job.get_due_time(now), job.get_expiry_time(now));
        job_rows.push(values![
            id,
            priority,
            now,
            due_at,
            expires_at,
            queue,
            &job.handler,
            overrides[index].as_deref(),
            job.payload.as_str(),
            job.queue.as_ref().map(|_| 1),
            branches[index].as_deref()
        ]);
        expiry_rows.extend(expires_at.map(|expires_at| values![id, expires_at]));
        placements.push(Placement {
            id,
            queue,
            priority_rank: -priority,
            is_retry: false,
            due_at,
            first_due_at: due_at.max(now),
            binding: job.find_limit_binding(queue, &policy),
        });
    }
    let get_range_entry = |index: usize| (receipts[index].id, &jobs[index].handler, queues[index]);
    record_id_ranges(transaction, new_indexes.map(get_range_entry));
    transaction.append_rows(JOBS_TABLE, &job_rows).await?;
    transaction.append_rows(EXPIRIES_TABLE, &expiry_rows).await?;
    place_jobs(transaction, &placements).await?;
    Ok(receipts)
}

/// Returns `count` unused ids from `sequence`, in ascending order.
pub(crate) async fn allocate_ids(
    session: &mut Session,
    sequence: &str,
    count: usize,
) -> Result<Vec<i64>> {
    if count == 0 {
        return Ok(Vec::new());
    }
    get_backend(&session.store).allocate_ids(session, sequence, count).await
}

/// Returns whether the backend's fast path can take `job_count` jobs.
pub(crate) fn has_fast_path(store: &Store, job_count: usize) -> bool {
    (1..=store.get_capabilities().max_fast_path_jobs).contains(&job_count)
        && store.connection_mode() == ConnectionMode::Direct
}

/// Returns `None` unless `job` is valid and goes directly to `ready` under `policy`.
pub(crate) fn build_fast_path_job<'a>(
    job: &'a NewJob,
    policy: &'a Policy,
    local_policy: &'a Policy,
) -> Option<FastPathJob<'a>> {
    let has_timing = job.at.or(job.expires_at).is_some() || job.delay.or(job.expires).is_some();
    let has_key = job.idempotency_key.is_some() || job.unique_key.is_some();
    let queue = validate_job(job, policy, local_policy).ok().filter(|_| job.workflow.is_none())?;
    let is_eligible = !has_timing && !has_key && job.find_limit_binding(queue, policy).is_none();
    is_eligible.then(|| FastPathJob {
        queue,
        is_queue_explicit: job.queue.is_some(),
        priority: job.priority.into(),
        handler: &job.handler,
        settings: job.build_overrides().as_ref().map(to_json),
        payload: job.payload.as_str(),
        inbox_row: None,
    })
}
