//! The transition of a job to a final state. Every such transition goes through [`finalize_jobs`].

use std::collections::BTreeMap;

use super::deduplication::release_unique_keys;
use super::enqueue::enqueue_jobs;
use super::events::{record_deletions, record_event};
use super::placement::dequeue_jobs;
use crate::model::{Event, Job, JobError, Name, Settlement, split_by_bytes};
use crate::store::engine::{Transaction, to_json, values};
use crate::store::tables::buried::adjust_burial_count;
use crate::store::tables::jobs::{
    LoadOptions, LoadedJob, load_jobs, load_jobs_without_payloads, load_payload_sizes,
};
use crate::store::types::{Result, format_id_list};

/// The fixed weight of pruning one job, in the same unit as its size in bytes.
const BASE_PRUNE_WEIGHT: i64 = 2048;
/// Bounds the total size of the payloads that are loaded at once for `on_buried` jobs.
const MAX_HOOK_BATCH_BYTES: usize = 4 << 20;

const BURIED_TABLE: &str = "@buried (job_id, finished_at, queue, handler, error_type, error)";
const LOCK_DUE_EXPIRIES: &str = "SELECT job_id FROM @expiries {by expiries_due}
    WHERE expires_at <= ? ORDER BY expires_at LIMIT 2000 FOR UPDATE SKIP LOCKED";

#[derive(Clone, Copy)]
pub(crate) enum Finalization<'a> {
    /// Records no event, because the settlement's attempt is the event.
    Completed(&'a Settlement),
    Buried(&'a JobError),
    Cancelled,
    /// Writes no final row. The caller then deletes the job's rows.
    Deleted,
}

/// Writes the final row of each of `jobs`, adjusts the final counts, releases unique keys, enqueues
/// `on_buried` jobs, and records the change for workflow runs and the event log.
///
/// The caller must have removed the jobs from their state table or claim, and from its count. Keys
/// are released here and not at commit, because a follow-up job may reuse its parent's unique key.
pub(crate) async fn finalize_jobs(
    transaction: &mut Transaction,
    jobs: &[(&Job, Finalization<'_>)],
) -> Result<()> {
    let (mut completions, mut burials) = (Vec::with_capacity(jobs.len()), Vec::new());
    let (mut cancelled_rows, mut deleted_jobs) = (Vec::new(), Vec::new());
    for &(job, finalization) in jobs {
        let workflows = &mut transaction.changes.workflows;
        let build_error = |kind| JobError::new(kind, format!("job {} was {kind}", job.id));
        match finalization {
            Finalization::Completed(settlement) => {
                workflows.record_job_completion(settlement);
                completions.push(settlement);
            }
            Finalization::Buried(error) => {
                workflows.record_job_failure(job, || error.to_truncated());
                record_event(transaction, Event::Buried, job, Some(error));
                burials.push((job, error));
            }
            Finalization::Cancelled => {
                workflows.record_job_failure(job, || build_error("cancelled"));
                record_event(transaction, Event::Cancelled, job, None);
                transaction.get_count_deltas(&job.queue).cancelled += 1;
                cancelled_rows.push(values![job.id, transaction.now]);
            }
            Finalization::Deleted => {
                workflows.record_job_failure(job, || build_error("deleted"));
                deleted_jobs.push(job);
            }
        }
    }
    record_deletions(transaction, &deleted_jobs);
    write_completions(transaction, &completions).await?;
    write_burials(transaction, &burials).await?;
    transaction.append_rows("@cancelled (job_id, finished_at)", &cancelled_rows).await?;

    let keyed_jobs = jobs.iter().map(|(job, _)| *job).filter(|job| job.overrides.is_some());
    release_unique_keys(transaction, &Vec::from_iter(keyed_jobs)).await?;
    let deleted_ids = Vec::from_iter(deleted_jobs.iter().map(|job| job.id.0));
    transaction.delete_rows("@expiries", "job_id", &deleted_ids).await?;
    if !burials.is_empty() {
        Box::pin(enqueue_burial_hooks(transaction, &burials)).await?;
    }
    Ok(())
}

/// Appends one `completions` row per queue, through which retention finds the jobs.
async fn write_completions(
    transaction: &mut Transaction,
    settlements: &[&Settlement],
) -> Result<()> {
    let mut queues: BTreeMap<&Name, (Vec<i64>, i64)> = BTreeMap::new();
    let mut expiring_ids = Vec::new();
    for chunk in settlements.chunk_by(|left, right| left.job.queue == right.job.queue) {
        let (ids, prune_weight) = queues.entry(&chunk[0].job.queue).or_default();
        for settlement @ Settlement { job, .. } in chunk {
            ids.push(job.id.0);
            *prune_weight +=
                BASE_PRUNE_WEIGHT + (settlement.estimate_bytes() + job.unloaded_bytes) as i64;
            expiring_ids.extend(job.expires_at.map(|_| job.id.0));
        }
    }
    let id_lists =
        Vec::from_iter(queues.values().map(|(ids, _)| format_id_list(ids.iter().copied())));
    let mut rows = Vec::new();
    for ((queue, (ids, prune_weight)), id_list) in queues.iter().zip(&id_lists) {
        transaction.get_count_deltas(queue).completed += ids.len() as i64;
        rows.push(values![fastrand::i64(..), transaction.now, *prune_weight, *queue, id_list]);
    }
    transaction.append_rows("@completions (id, finished_at, weight, queue, jobs)", &rows).await?;
    transaction.delete_rows("@expiries", "job_id", &expiring_ids).await
}

async fn write_burials(transaction: &mut Transaction, burials: &[(&Job, &JobError)]) -> Result<()> {
    let encoded_errors = Vec::from_iter(burials.iter().map(|(_, error)| to_json(error)));
    let mut rows = Vec::new();
    for (&(Job { id, queue, handler, .. }, error), json) in burials.iter().zip(&encoded_errors) {
        let error_type = error.get_indexed_kind();
        adjust_burial_count(transaction, (queue.clone(), handler.clone(), error_type.into()), 1);
        rows.push(values![*id, transaction.now, queue, handler, error_type, json]);
    }
    transaction.append_rows(BURIED_TABLE, &rows).await
}

/// Enqueues the `on_buried` job of each of `burials` that has one. Reloads the payloads, because
/// expired and lost jobs are loaded without them.
async fn enqueue_burial_hooks(
    transaction: &mut Transaction,
    burials: &[(&Job, &JobError)],
) -> Result<()> {
    let policy = transaction.policy.clone();
    let mut hooks = BTreeMap::new();
    for (job, error) in burials {
        hooks.extend(policy.find_burial_hook(job).map(|handler| (job.id.0, (handler, *error))));
    }
    let options = LoadOptions { max_payload_bytes: Some(i64::MAX), ..LoadOptions::default() };
    let sizes = load_payload_sizes(transaction, &Vec::from_iter(hooks.keys().copied())).await?;
    for chunk in split_by_bytes(&sizes, MAX_HOOK_BATCH_BYTES, |(_, size)| *size) {
        let ids = Vec::from_iter(chunk.iter().map(|(id, _)| *id));
        let jobs = load_jobs(transaction, &ids, &options).await?;
        let hook_jobs = Vec::from_iter(jobs.into_iter().map(|LoadedJob { job, .. }| {
            let (handler, error) = hooks[&job.id.0];
            policy.build_hook_job(handler, &job, error)
        }));
        enqueue_jobs(transaction, &Vec::from_iter(&hook_jobs)).await?;
    }
    Ok(())
}

pub(crate) fn build_expiry_error() -> JobError {
    JobError::new("expired", "the job had not started by the time set with `expires`")
}

/// Processes a batch of due `expiries` rows, and returns its size. Skips claimed jobs, whose expiry
/// the claiming supervisor enforces.
pub(crate) async fn bury_expired_jobs(transaction: &mut Transaction) -> Result<usize> {
    let now = transaction.now;
    let ids: Vec<i64> = transaction.fetch_all(LOCK_DUE_EXPIRIES, &values![now]).await?;
    transaction.delete_rows("@expiries", "job_id", &ids).await?;
    let mut jobs = load_jobs_without_payloads(transaction, &ids).await?;
    jobs.retain(|job| job.expires_at.is_some());
    let (jobs, error) = (dequeue_jobs(transaction, jobs).await?, build_expiry_error());
    let burials = Vec::from_iter(jobs.iter().map(|job| (&**job, Finalization::Buried(&error))));
    finalize_jobs(transaction, &burials).await?;
    Ok(ids.len())
}
