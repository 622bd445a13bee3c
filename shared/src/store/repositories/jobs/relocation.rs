//! Moves queued jobs after the policy has changed their handler's queue or their limit binding.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::search::find_job_ids;
use crate::model::{Job, JobId, Name, Reroute, Status, Timestamp};
use crate::store::commit::{commit_transaction, write_transaction};
use crate::store::engine::{Store, Transaction, values};
use crate::store::lifecycle::deduplication::move_keys;
use crate::store::lifecycle::placement::{dequeue_jobs, place_jobs};
use crate::store::repositories::policy::{load_policy, update_policy};
use crate::store::tables::counts::load_counts;
use crate::store::tables::id_ranges::record_id_ranges;
use crate::store::tables::jobs::{collect_job_ids, load_jobs_without_payloads};
use crate::store::tables::permits::reserve_partitions;
use crate::store::tables::policy::change_policy;
use crate::store::tables::ready::{expand_job_ids, list_priority_ranks};
use crate::store::types::{JobFilter, LimitedJob, Placement, Result, compute_partition_id};

const REROUTE_BATCH_SIZE: usize = 2000;
/// After this delay, a job that was claimed before the change has either started or been released.
const RELEASE_DELAY: Duration = Duration::from_millis(500);

/// Equals the `LIMIT` of the next two statements.
const REBIND_PAGE_SIZE: usize = 4000;
const SELECT_HELD_PAGE: &str =
    "SELECT job_id, lane, cost, precedence FROM @held WHERE job_id > ? ORDER BY job_id LIMIT 4000";
const SELECT_READY_PAGE: &str = "SELECT {columns} FROM @ready
    WHERE queue = ? AND tier = ? AND job_id > ? ORDER BY job_id LIMIT 4000";

/// Executes the policy's due reroutes, and removes them from the policy. Claims from the previous
/// queue are suspended until then. A job with an explicit queue is not moved.
pub(crate) async fn reroute_jobs(store: &Store) -> Result<()> {
    let reroutes = Vec::from_iter(load_policy(store).await?.list_due_reroutes().cloned());
    let build_filter = |Reroute { handler, from }: &Reroute, status| JobFilter {
        queue: Some(from.clone()),
        handler: handler.clone(),
        status: Some(status),
        ..JobFilter::default()
    };
    for reroute in &reroutes {
        if !find_job_ids(store, &build_filter(reroute, Status::Processing), 1).await?.is_empty() {
            tokio::time::sleep(RELEASE_DELAY).await;
            break;
        }
    }
    for reroute in &reroutes {
        for status in [Status::Pending, Status::Failed] {
            let mut filter = build_filter(reroute, status);
            while let ids @ [.., oldest_id] =
                &find_job_ids(store, &filter, REROUTE_BATCH_SIZE).await?[..]
            {
                write_transaction!(store, |transaction| {
                    reroute_batch(transaction, reroute, ids).await?
                })?;
                filter.before = Some(*oldest_id);
            }
        }
    }
    update_policy(store, |policy| policy.reroutes.retain(|reroute| !reroutes.contains(reroute)))
        .await
}

async fn reroute_batch(
    transaction: &mut Transaction,
    reroute: &Reroute,
    ids: &[JobId],
) -> Result<()> {
    let ids = Vec::from_iter(ids.iter().map(|id| id.0));
    let sql = "SELECT id FROM @jobs WHERE queue = ? AND explicit_queue IS NULL AND id IN ?";
    let ids = transaction.fetch_all(sql, &values![&reroute.from, &ids]).await?;
    let policy = transaction.policy.clone();
    let mut jobs_by_queue = BTreeMap::<&Name, Vec<Arc<Job>>>::new();
    for job in load_jobs_without_payloads(transaction, &ids).await? {
        if let Some(queue) = policy.get_reroute_target(reroute, &job.handler) {
            jobs_by_queue.entry(queue).or_default().push(job);
        }
    }
    for (queue, jobs) in jobs_by_queue {
        move_jobs(transaction, jobs, queue).await?;
    }
    Ok(())
}

/// Moves `jobs` to `queue`, except those whose unique key has another owner there.
async fn move_jobs(transaction: &mut Transaction, jobs: Vec<Arc<Job>>, queue: &Name) -> Result<()> {
    let sql = "SELECT job_id, due_at FROM @waiting {by key} WHERE job_id IN ? FOR UPDATE";
    let rows = transaction.fetch_all(sql, &values![&collect_job_ids(&jobs)]).await?;
    let due_times = BTreeMap::<JobId, Timestamp>::from_iter(rows);

    let mut jobs = dequeue_jobs(transaction, jobs).await?;
    let mut ids = collect_job_ids(&jobs);
    let conflicting_ids = move_keys(transaction, &ids, queue).await?;
    ids.retain(|id| !conflicting_ids.contains(id));
    transaction.execute("UPDATE @jobs SET queue = ? WHERE id IN ?", &values![queue, &ids]).await?;
    for job in jobs.iter_mut().filter(|job| !conflicting_ids.contains(&job.id.0)) {
        Arc::make_mut(job).queue = queue.clone();
    }
    record_id_ranges(transaction, jobs.iter().map(|job| (job.id, &job.handler, &job.queue)));

    let (policy, now) = (transaction.policy.clone(), transaction.now);
    let (requeued, unstarted): (Vec<_>, Vec<_>) = jobs
        .iter()
        .map(|job| Placement::new(job, &policy, due_times.get(&job.id).copied().unwrap_or(now)))
        .partition(|placement| placement.first_due_at <= now);
    place_jobs(transaction, &unstarted).await?;
    place_jobs(transaction, &requeued).await?;
    reserve_partitions(transaction, &requeued).await
}

enum JobSource {
    Held,
    Ready { queue: Name, priority_rank: i64 },
}

/// Moves due jobs between `ready` and `held` if `bindings_changed` differs from `bindings_applied`
/// in the policy. This keeps job order and pool sizing correct. Limits hold without it, because a
/// claim releases any job that lacks the required permit.
pub async fn apply_limit_bindings(store: &Store) -> Result<()> {
    let mut transaction = Transaction::begin_read(store).await?;
    let bindings_version = transaction.policy.bindings_changed;
    if bindings_version == transaction.policy.bindings_applied {
        return transaction.end_read().await;
    }
    let mut sources = vec![JobSource::Held];
    for queue in load_counts(&mut transaction).await?.into_keys() {
        for priority_rank in list_priority_ranks(&mut transaction, &queue).await? {
            sources.push(JobSource::Ready { queue: queue.clone(), priority_rank });
        }
    }
    transaction.end_read().await?;
    for source in &sources {
        let mut cursor = Some(0);
        while let Some(after_id) = cursor {
            cursor = write_transaction!(store, |transaction| {
                rebind_page(transaction, source, after_id).await?
            })?;
        }
    }
    let mut transaction = Transaction::begin_write(store).await?;
    change_policy(&mut transaction, |policy| policy.bindings_applied = bindings_version).await?;
    commit_transaction(transaction).await
}

/// Reads the page of `source` after `after_id`, and requeues the jobs whose stored binding differs
/// from the policy's. Returns the page's last id, or `None` if it is empty.
async fn rebind_page(
    transaction: &mut Transaction,
    source: &JobSource,
    after_id: i64,
) -> Result<Option<i64>> {
    // The partition id, cost and precedence of each job in `held`.
    let mut stored_bindings = BTreeMap::<i64, [i64; 3]>::new();
    let ids = match source {
        JobSource::Held => {
            let rows = transaction.fetch_all(SELECT_HELD_PAGE, &values![after_id]).await?;
            stored_bindings = BTreeMap::from_iter(rows);
            stored_bindings.keys().copied().collect()
        }
        JobSource::Ready { queue, priority_rank } => {
            let values = values![queue, *priority_rank, after_id];
            let rows = transaction.fetch_all(SELECT_READY_PAGE, &values).await?;
            expand_job_ids(rows, REBIND_PAGE_SIZE)
        }
    };
    let (policy, now) = (transaction.policy.clone(), transaction.now);
    let compute_binding = |job: &Job| {
        let placement = Placement::new(job, &policy, now);
        let binding = placement.binding?;
        let LimitedJob { cost, precedence, .. } = LimitedJob::new(&placement, &binding);
        Some([compute_partition_id(&binding), cost, precedence])
    };
    let mut jobs = load_jobs_without_payloads(transaction, &ids).await?;
    jobs.retain(|job| stored_bindings.get(&job.id.0).copied() != compute_binding(job));
    let jobs = dequeue_jobs(transaction, jobs).await?;
    let placements = Vec::from_iter(jobs.iter().map(|job| Placement::new(job, &policy, now)));
    place_jobs(transaction, &placements).await?;
    Ok(ids.last().copied())
}
