//! Inserts jobs into the state tables and removes them. A job is in `waiting` until it is due, and
//! then in `ready`, or in `held` if it is under a limit.

use std::{collections::BTreeMap, sync::Arc};

use crate::model::{Job, JobId, Name};
use crate::store::engine::{Transaction, build_locking_condition, values};
use crate::store::tables::jobs::{collect_job_ids, load_jobs_without_payloads};
use crate::store::tables::partition_queues::{insert_limited_jobs, remove_limited_jobs};
use crate::store::tables::permits::release_reservations;
use crate::store::tables::ready::{insert_ready_jobs, remove_ready_jobs};
use crate::store::types::{Placement, Result};

const LOCK_DUE_JOBS: &str = "SELECT job_id, queue, tier, retry FROM @waiting {by waiting_due}
    WHERE due_at <= ? ORDER BY due_at LIMIT 5000 FOR UPDATE SKIP LOCKED";

/// A job's id, queue, priority rank and retry flag.
type WaitingRow = (JobId, Name, i64, bool);

pub(crate) async fn place_jobs(
    transaction: &mut Transaction,
    placements: &[Placement<'_>],
) -> Result<()> {
    let now = transaction.now;
    let (mut ready, mut waiting_rows, mut limited) =
        (Vec::with_capacity(placements.len()), Vec::new(), Vec::new());
    for chunk in placements.chunk_by(|left, right| left.queue == right.queue) {
        let counts = transaction.get_count_deltas(chunk[0].queue);
        for placement @ &Placement { id, queue, priority_rank, is_retry, due_at, .. } in chunk {
            if due_at > now {
                *counts.get_waiting_count_mut(is_retry) += 1;
                waiting_rows.push(values![id, priority_rank, is_retry, queue, due_at]);
                continue;
            }
            *counts.get_due_count_mut(is_retry) += 1;
            match placement.binding {
                Some(binding) => limited.push((placement, binding)),
                None => ready.push(placement),
            }
        }
    }
    transaction.changes.should_wake |= placements.len() > limited.len();
    insert_ready_jobs(transaction, &ready).await?;
    transaction.append_rows("@waiting (job_id, tier, retry, queue, due_at)", &waiting_rows).await?;
    insert_limited_jobs(transaction, &limited).await
}

/// Deletes the locked `rows`, releases their reservations, and returns their job ids.
async fn delete_waiting_rows(
    transaction: &mut Transaction,
    rows: &[WaitingRow],
) -> Result<Vec<i64>> {
    for (_, queue, _, is_retry) in rows {
        *transaction.get_count_deltas(queue).get_waiting_count_mut(*is_retry) -= 1;
    }
    let ids = Vec::from_iter(rows.iter().map(|(id, ..)| id.0));
    transaction.delete_rows("@waiting", "job_id", &ids).await?;
    release_reservations(transaction, &ids).await?;
    Ok(ids)
}

/// Moves a batch of due jobs from `waiting` to `ready` or `held`, and returns its size.
pub(crate) async fn promote_due_jobs(transaction: &mut Transaction) -> Result<usize> {
    let (due_at, policy) = (transaction.now, transaction.policy.clone());
    let rows: Vec<WaitingRow> = transaction.fetch_all(LOCK_DUE_JOBS, &values![due_at]).await?;
    let ids = delete_waiting_rows(transaction, &rows).await?;

    let jobs = match policy.has_limits() {
        true => load_jobs_without_payloads(transaction, &ids).await?,
        false => Vec::new(),
    };
    let jobs_by_id: BTreeMap<JobId, &Job> = jobs.iter().map(|job| (job.id, &**job)).collect();
    let mut placements = Vec::with_capacity(rows.len());
    for &(id, ref queue, priority_rank, is_retry) in &rows {
        let job = jobs_by_id.get(&id);
        let first_due_at = job.map_or(due_at, |job| job.due_at);
        let binding = job.and_then(|job| job.find_limit_binding(&policy));
        let placement =
            Placement { id, queue, priority_rank, is_retry, due_at, first_due_at, binding };
        placements.push(placement);
    }
    place_jobs(transaction, &placements).await?;
    Ok(placements.len())
}

/// Removes `jobs` from `waiting`, `ready` and `held`, and returns those that were found. The tables
/// are searched in the order in which jobs move through them.
pub(crate) async fn dequeue_jobs(
    transaction: &mut Transaction,
    mut jobs: Vec<Arc<Job>>,
) -> Result<Vec<Arc<Job>>> {
    if jobs.is_empty() {
        return Ok(jobs);
    }
    let ids = collect_job_ids(&jobs);
    let (condition, values) =
        build_locking_condition(transaction, "@waiting", &[], "job_id", &ids).await?;
    let sql = format!(
        "SELECT job_id, queue, tier, retry FROM @waiting {{by key}} WHERE {condition} FOR UPDATE"
    );
    let rows: Vec<WaitingRow> = transaction.fetch_all(&sql, &values).await?;
    let mut removed_ids = delete_waiting_rows(transaction, &rows).await?;

    let mut ids_by_rank: BTreeMap<(&Name, i64), Vec<i64>> = BTreeMap::new();
    for job in &jobs {
        ids_by_rank.entry((&job.queue, -i64::from(job.priority))).or_default().push(job.id.0);
    }
    for ((queue, priority_rank), ids) in ids_by_rank {
        removed_ids.extend(remove_ready_jobs(transaction, queue, priority_rank, &ids).await?);
    }
    removed_ids.extend(remove_limited_jobs(transaction, &ids).await?);
    removed_ids.sort_unstable();
    jobs.retain(|job| removed_ids.binary_search(&job.id.0).is_ok());
    Ok(jobs)
}
