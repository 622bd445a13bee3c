//! The `held` table of due jobs under a limit, and `lines`, which has one row per partition queue.
//!
//! A `lines` row is derived from the partition queue's jobs and the partition's usage. Code that
//! changes either records it in `LimitChanges`, and `subscribers::limits` recomputes the row at
//! commit, under the limit's lock. A claim thus reads only partition queues whose head can start.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Limit, LimitBinding, Name};
use crate::store::engine::{Session, Transaction, define_row, impl_row, values};
use crate::store::types::{
    LimitedJob, PartitionQueueDelta, PartitionQueueKey, Placement, Result, compute_partition_id,
};

const HELD_TABLE: &str = "@held (job_id, lane, precedence, tier, retry, cost, limit_name, queue)";
const SELECT_HELD_JOBS: &str =
    "SELECT job_id, limit_name, lane, queue, retry FROM @held WHERE job_id IN ?";
pub(crate) const PARTITION_QUEUE_COLUMNS: &str =
    "lane, queue, limit_name, jobs, turn, opens_at, room, precedence, job_id, tier, cost";
const SELECT_RETRY_FLAGS: &str = "SELECT job_id, retry FROM @held WHERE job_id IN ?";

impl_row!(LimitedJob { precedence, id = "job_id", priority_rank = "tier", cost });

define_row! {
    #[derive(Debug, Clone, PartialEq)]
    pub(crate) struct PartitionQueue {
        limit: Name = "limit_name",
        job_count: i64 = "jobs",
        /// Time of creation or of the last claim. Claims rotate through partitions in this order.
        last_claimed_at: i64 = "turn",
        /// When `head` can start: 0 for now, or `i64::MAX` for after a running job finishes.
        available_at: i64 = "opens_at",
        startable_count: i64 = "room",
        head: LimitedJob = "precedence, job_id, tier, cost",
    }
}

pub(crate) type PartitionQueues = BTreeMap<PartitionQueueKey, PartitionQueue>;

/// Locks those of `limits` that `transaction` has not locked yet.
pub(crate) async fn lock_limits(
    transaction: &mut Transaction,
    mut limits: BTreeSet<Name>,
) -> Result<()> {
    limits.retain(|limit| transaction.changes.limits.locked_limits.insert(limit.clone()));
    let lock_names = Vec::from_iter(limits.iter().map(|limit| format!("limit,{limit}")));
    transaction.acquire_locks(&Vec::from_iter(lock_names.iter().map(String::as_str))).await
}

pub(crate) async fn insert_limited_jobs(
    transaction: &mut Transaction,
    jobs: &[(&Placement<'_>, LimitBinding<'_>)],
) -> Result<()> {
    let mut rows = Vec::with_capacity(jobs.len());
    for (placement, binding) in jobs {
        let (partition_id, limit) = (compute_partition_id(binding), binding.name);
        let (queue, is_retry) = (placement.queue, placement.is_retry);
        let job @ LimitedJob { precedence, id, priority_rank: rank, cost } =
            LimitedJob::new(placement, binding);
        transaction.get_count_deltas(queue).limited += 1;
        let delta = transaction.changes.limits.get_delta((partition_id, queue.clone()), limit);
        delta.job_count += 1;
        delta.first_added = Some(delta.first_added.map_or(job, |first| first.min(job)));
        rows.push(values![id, partition_id, precedence, rank, is_retry, cost, limit, queue]);
    }
    transaction.append_rows(HELD_TABLE, &rows).await
}

/// Removes those of `ids` that are in `held`, and returns them.
pub(crate) async fn remove_limited_jobs(
    transaction: &mut Transaction,
    ids: &[i64],
) -> Result<Vec<i64>> {
    if !transaction.policy.has_limits() {
        return Ok(Vec::new());
    }
    type HeldRow = (i64, Name, PartitionQueueKey, bool);
    let rows: Vec<HeldRow> = transaction.fetch_all(SELECT_HELD_JOBS, &values![ids]).await?;
    if rows.is_empty() {
        return Ok(Vec::new());
    }
    let (ids, limits): (Vec<i64>, _) = rows.into_iter().map(|(id, limit, ..)| (id, limit)).unzip();
    lock_limits(transaction, limits).await?;
    // A claim may have removed rows before the locks were acquired.
    let rows: Vec<HeldRow> = transaction.fetch_all(SELECT_HELD_JOBS, &values![&ids]).await?;
    let mut removed_ids = Vec::new();
    for (id, limit, key, is_retry) in rows {
        record_removal(transaction, key, &limit, is_retry);
        removed_ids.push(id);
    }
    transaction.delete_rows("@held", "job_id", &removed_ids).await?;
    Ok(removed_ids)
}

/// Records the removal of one job from `held` in the counts and in the returned delta.
pub(crate) fn record_removal<'a>(
    transaction: &'a mut Transaction,
    key: PartitionQueueKey,
    limit: &Name,
    is_retry: bool,
) -> &'a mut PartitionQueueDelta {
    let counts = transaction.get_count_deltas(&key.1);
    *counts.get_due_count_mut(is_retry) -= 1;
    counts.limited -= 1;
    let delta = transaction.changes.limits.get_delta(key, limit);
    delta.job_count -= 1;
    delta.has_removals = true;
    delta
}

/// Returns whether `limit` is ordered and another queue of `key`'s partition has an earlier head.
pub(crate) fn has_earlier_head(
    queues: &PartitionQueues,
    key: &PartitionQueueKey,
    limit: &Limit,
) -> bool {
    let first_key = (key.0, Name::from_stored(""));
    let mut siblings =
        queues.range(first_key..).take_while(|((partition_id, _), _)| *partition_id == key.0);
    limit.is_ordered()
        && queues.get(key).is_some_and(|queue| siblings.any(|(_, other)| other.head < queue.head))
}

pub(crate) async fn load_partition_queues(
    session: &mut Session,
    partition_ids: &[i64],
) -> Result<PartitionQueues> {
    let sql = format!("SELECT {PARTITION_QUEUE_COLUMNS} FROM @lines WHERE lane IN ?");
    session.fetch_all(&sql, &values![partition_ids]).await.map(BTreeMap::from_iter)
}

/// Returns up to `max_count` leading jobs for each of `keys`, each with its retry flag. The search
/// starts at the head in `queues`, which skips the index entries of removed jobs.
pub(crate) async fn load_leading_jobs(
    session: &mut Session,
    mut keys: &[PartitionQueueKey],
    queues: &PartitionQueues,
    max_count: usize,
) -> Result<Vec<Vec<(LimitedJob, bool)>>> {
    let seek_condition = match session.get_dialect().has_row_value_seek {
        true => "precedence >= ? AND (precedence, job_id) >= (?, ?)",
        false => "precedence >= ? AND (precedence > ? OR job_id >= ?)",
    };
    let format_select = |index| {
        format!(
            "SELECT CAST({index} AS bigint), head.* FROM (
                 SELECT retry, precedence, job_id, tier, cost FROM @held {{by held_order}}
                 WHERE lane = ? AND queue = ? AND {seek_condition}
                 ORDER BY precedence, job_id LIMIT ?) AS head"
        )
    };
    let mut leading_jobs = Vec::new();
    // Few distinct chunk sizes, so that the statements stay in the prepared statement cache.
    while let Some(chunk_size) = [64, 8, 2, 1].into_iter().find(|&size| size <= keys.len()) {
        let sql = Vec::from_iter((0..chunk_size).map(format_select)).join(" UNION ALL ");
        let (chunk, remaining_keys) = keys.split_at(chunk_size);
        let values = Vec::from_iter(chunk.iter().flat_map(|key @ (partition_id, queue)| {
            let head = queues.get(key).map(|partition_queue| partition_queue.head);
            let (precedence, id) = head.map_or((i64::MIN, 0), |head| (head.precedence, head.id));
            values![*partition_id, queue, precedence, precedence, id, max_count as i64]
        }));
        let mut jobs_by_index = vec![Vec::new(); chunk_size];
        for (index, is_retry, job) in session.fetch_all::<(usize, _, _)>(&sql, &values).await? {
            jobs_by_index[index].push((job, is_retry));
        }
        jobs_by_index.iter_mut().for_each(|jobs| jobs.sort_unstable());
        leading_jobs.extend(jobs_by_index);
        keys = remaining_keys;
    }
    Ok(leading_jobs)
}

/// Like [`load_leading_jobs`] with `max_count` 1, but by primary key. `queues` must be current.
pub(crate) async fn load_head_jobs(
    session: &mut Session,
    keys: &[PartitionQueueKey],
    queues: &PartitionQueues,
) -> Result<Vec<Vec<(LimitedJob, bool)>>> {
    let heads = keys.iter().map(|key| queues.get(key).map(|queue| queue.head));
    let ids = Vec::from_iter(heads.clone().flatten().map(|job| job.id));
    let rows: Vec<(i64, bool)> = session.fetch_all(SELECT_RETRY_FLAGS, &values![&ids]).await?;
    let retry_flags = BTreeMap::from_iter(rows);
    let with_retry_flag = |job: LimitedJob| Some((job, *retry_flags.get(&job.id)?));
    Ok(heads.map(|head| Vec::from_iter(head.and_then(with_retry_flag))).collect())
}

/// Marks dirty a batch of partition queues whose `available_at` has passed, and returns its size.
pub(crate) async fn reopen_due_partitions(transaction: &mut Transaction) -> Result<usize> {
    let now = transaction.now;
    let sql = "SELECT lane, limit_name FROM @lines WHERE opens_at > 0 AND opens_at <= ? LIMIT 2000";
    let rows = transaction.fetch_all(sql, &values![now]).await?;
    for (partition_id, limit) in &rows {
        transaction.changes.limits.mark_partition_dirty(*partition_id, limit);
    }
    Ok(rows.len())
}

/// Makes every blocked partition queue due for [`reopen_due_partitions`], after a limit change.
pub(crate) async fn invalidate_partition_queues(
    transaction: &mut Transaction,
    previous_limits: impl Iterator<Item = Name>,
) -> Result<()> {
    let limits = transaction.policy.limits.keys().cloned().chain(previous_limits).collect();
    lock_limits(transaction, limits).await?;
    transaction.execute("UPDATE @lines SET opens_at = 1 WHERE opens_at > 0", &[]).await
}
