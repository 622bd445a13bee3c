//! Recomputes the `lines` rows of the partitions that a transaction has changed.

use std::collections::BTreeMap;

use crate::model::{Availability, Limit, Timestamp, Usage};
use crate::store::engine::{Conflict, Transaction, values};
use crate::store::tables::partition_queues::{
    PARTITION_QUEUE_COLUMNS, PartitionQueue, PartitionQueues, has_earlier_head, load_leading_jobs,
    load_partition_queues, lock_limits,
};
use crate::store::tables::permits::load_usages;
use crate::store::types::{PartitionQueueKey, Result, compute_hash_id};

/// The `available_at` of a partition queue that is blocked until a running job finishes.
const BLOCKED: i64 = i64::MAX;
const PARTITION_BATCH_SIZE: usize = 2000;

pub(crate) async fn apply_changes(transaction: &mut Transaction) -> Result<()> {
    let limits = transaction.changes.limits.dirty_partitions.values().cloned().collect();
    lock_limits(transaction, limits).await?;
    // A limit may have been raised during the lock wait, and a stale policy would block its rows.
    transaction.refresh_policy().await?;
    let dirty_ids = Vec::from_iter(transaction.changes.limits.dirty_partitions.keys().copied());
    for partition_ids in dirty_ids.chunks(PARTITION_BATCH_SIZE) {
        let stored = load_partition_queues(transaction, partition_ids).await?;
        let mut updated = stored.clone();
        apply_deltas(transaction, &mut updated, partition_ids[partition_ids.len() - 1]).await?;
        let mut nonempty_ids = Vec::from_iter(updated.keys().map(|(id, _)| *id));
        nonempty_ids.dedup();
        let usages = load_usages(transaction, &nonempty_ids).await?;
        update_availability(transaction, &mut updated, &usages);
        write_partition_queues(transaction, &stored, &updated).await?;
    }
    Ok(())
}

/// Consumes the transaction's deltas up to `max_partition_id`, and applies them to `queues`.
async fn apply_deltas(
    transaction: &mut Transaction,
    queues: &mut PartitionQueues,
    max_partition_id: i64,
) -> Result<()> {
    let (now, changes) = (transaction.now.0, &mut transaction.changes.limits);
    let mut stale_keys = Vec::new();
    while let Some(entry) =
        changes.deltas.first_entry().filter(|entry| entry.key().0 <= max_partition_id)
    {
        let (key, delta) = entry.remove_entry();
        let created = delta.first_added.map(|head| PartitionQueue {
            limit: changes.dirty_partitions[&key.0].clone(),
            job_count: 0,
            last_claimed_at: now,
            available_at: BLOCKED,
            startable_count: 0,
            head,
        });
        let Some(mut queue) = queues.remove(&key).or(created) else { continue };
        queue.job_count += delta.job_count;
        queue.head = delta.first_added.map_or(queue.head, |added| added.min(queue.head));
        if delta.was_claimed {
            queue.last_claimed_at = now;
        }
        if queue.job_count > 0 {
            stale_keys.extend(delta.has_removals.then(|| key.clone()));
            queues.insert(key, queue);
        }
    }
    let heads = load_leading_jobs(transaction, &stale_keys, queues, 1).await?;
    for (key, jobs) in stale_keys.into_iter().zip(heads) {
        match (queues.get_mut(&key), jobs.first()) {
            (Some(queue), Some((head, _))) => queue.head = *head,
            _ => drop(queues.remove(&key)),
        }
    }
    Ok(())
}

fn update_availability(
    transaction: &Transaction,
    queues: &mut PartitionQueues,
    usages: &BTreeMap<i64, Usage>,
) {
    let (unused, unlimited, now) = (Usage::default(), Limit::default(), transaction.read_clock());
    let availabilities = Vec::from_iter(queues.iter().map(|(key, queue)| {
        let limit = transaction.policy.limits.get(&queue.limit).unwrap_or(&unlimited);
        if has_earlier_head(queues, key, limit) {
            return Availability::Full;
        }
        usages.get(&key.0).unwrap_or(&unused).get_availability(limit, queue.head.cost as u32, now)
    }));
    for (queue, availability) in queues.values_mut().zip(availabilities) {
        (queue.available_at, queue.startable_count) = match availability {
            Availability::Available(capacity) => (0, capacity.min(queue.job_count as u64) as i64),
            Availability::At(Timestamp(time)) => (time, 0),
            Availability::Full => (BLOCKED, 0),
        };
    }
}

/// Orders one queue's rows by partition id, like their jobs and permits, so that a claim from many
/// partitions writes few pages.
fn compute_row_id((partition_id, queue): &PartitionQueueKey) -> i64 {
    partition_id.wrapping_add(compute_hash_id(&[], queue))
}

/// Writes the difference between `stored` and `updated`.
async fn write_partition_queues(
    transaction: &mut Transaction,
    stored: &PartitionQueues,
    updated: &PartitionQueues,
) -> Result<()> {
    let (mut deleted_ids, mut rows) = (Vec::new(), Vec::new());
    for (key, queue) in stored.iter().filter(|(key, queue)| updated.get(key) != Some(queue)) {
        transaction.get_count_deltas(&key.1).startable -= queue.startable_count;
        deleted_ids.extend((!updated.contains_key(key)).then(|| compute_row_id(key)));
    }
    for (key, queue) in updated.iter().filter(|(key, queue)| stored.get(key) != Some(queue)) {
        transaction.get_count_deltas(&key.1).startable += queue.startable_count;
        transaction.changes.should_wake |=
            queue.available_at < stored.get(key).map_or(BLOCKED, |stored| stored.available_at);
        rows.push(values![
            compute_row_id(key),
            key.0,
            &key.1,
            &queue.limit,
            queue.job_count,
            queue.last_claimed_at,
            queue.available_at,
            queue.startable_count,
            queue.head.precedence,
            queue.head.id,
            queue.head.priority_rank,
            queue.head.cost
        ]);
    }
    transaction.delete_rows("@lines", "id", &deleted_ids).await?;
    let table = format!("@lines (id, {PARTITION_QUEUE_COLUMNS})");
    transaction.insert_rows(&table, &rows, Conflict::Replace(1)).await
}
