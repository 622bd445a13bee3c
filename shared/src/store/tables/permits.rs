//! The usage of each partition: the `permits` that claims hold, and the recent starts in `rates`.

use std::collections::BTreeMap;

use crate::model::{InstanceId, Name, PermitHolder, PoolUsage, Settlement, Usage};
use crate::store::engine::{Transaction, parse_json, values};
use crate::store::types::{Placement, Result, compute_partition_id};

/// The `instance` of a reservation. Its `number` is the job id.
const RESERVATION_INSTANCE: i64 = 0;

pub(crate) const PERMITS_TABLE: &str =
    "@permits (instance, number, lane, pool, slots, total, widest, limit_name)";
const SELECT_RECENT_STARTS: &str = "SELECT lane, recent FROM @rates WHERE lane IN ?";
const SELECT_PERMITS: &str = "SELECT number, lane, pool, slots, total, widest, limit_name
    FROM @permits WHERE instance = ? AND number IN ?";
const DELETE_PERMITS: &str = "DELETE FROM @permits WHERE instance = ? AND number = ? AND lane IN ?";

/// Returns the usage of each of `partition_ids` that has any.
pub(crate) async fn load_usages(
    transaction: &mut Transaction,
    partition_ids: &[i64],
) -> Result<BTreeMap<i64, Usage>> {
    let mut usages: BTreeMap<i64, Usage> = BTreeMap::new();
    if partition_ids.is_empty() {
        return Ok(usages);
    }
    let sql = "SELECT lane, instance, pool, slots, total, widest FROM @permits WHERE lane IN ?";
    let rows: Vec<(i64, PermitHolder, [i64; 3])> =
        transaction.fetch_all(sql, &values![partition_ids]).await?;
    for (partition_id, holder, amounts) in rows {
        let [slots, total_cost, max_cost] = amounts.map(i64::cast_unsigned);
        let usage = usages.entry(partition_id).or_default().pools.entry(holder).or_default();
        *usage = usage.merge_usage(PoolUsage { slots, total_cost, max_cost });
    }
    if transaction.policy.limits.values().any(|limit| limit.rate.is_some()) {
        let rows: Vec<(i64, Option<Vec<u8>>)> =
            transaction.fetch_all(SELECT_RECENT_STARTS, &values![partition_ids]).await?;
        for (partition_id, json) in rows {
            usages.entry(partition_id).or_default().recent_starts =
                parse_json(json.as_deref(), "rate").unwrap_or_default().unwrap_or_default();
        }
    }
    Ok(usages)
}

/// Releases the permits of the jobs that `settlements` remove from their claims, and all permits of
/// the claim numbers in `emptied_claims`.
pub(crate) async fn release_permits(
    transaction: &mut Transaction,
    instance: InstanceId,
    settlements: &[&Settlement],
    emptied_claims: &[i64],
) -> Result<()> {
    if !transaction.policy.has_limits() {
        return Ok(());
    }
    let mut released_costs: BTreeMap<(i64, i64), i64> = BTreeMap::new();
    for Settlement { job, .. } in settlements.iter().filter(|settlement| settlement.ends_claim()) {
        if let Some(permit) = &job.permit {
            *released_costs.entry((job.claim.0, permit.partition_id)).or_default() +=
                i64::from(permit.cost);
        }
    }
    let mut numbers = Vec::from_iter(released_costs.keys().map(|(number, _)| *number));
    numbers.dedup();
    numbers.extend(emptied_claims);
    let get_released_cost = |number, partition_id| match emptied_claims.contains(&number) {
        true => Some(i64::MAX),
        false => released_costs.get(&(number, partition_id)).copied(),
    };
    reduce_permits(transaction, instance.0, &numbers, get_released_cost).await
}

/// Inserts a reservation for each delayed job under an ordered limit. It blocks the later jobs of
/// the partition until that job is due again.
pub(crate) async fn reserve_partitions(
    transaction: &mut Transaction,
    placements: &[Placement<'_>],
) -> Result<()> {
    let (mut rows, now) = (Vec::new(), transaction.now);
    for placement in placements.iter().filter(|placement| placement.due_at > now) {
        if let Some(binding) = placement.binding.filter(|binding| binding.limit.is_ordered()) {
            let (partition_id, limit) = (compute_partition_id(&binding), binding.name);
            transaction.changes.limits.mark_partition_dirty(partition_id, limit);
            rows.push(values![RESERVATION_INSTANCE, placement.id, partition_id, 0, 1, 1, 1, limit]);
        }
    }
    transaction.append_rows(PERMITS_TABLE, &rows).await
}

pub(crate) async fn release_reservations(
    transaction: &mut Transaction,
    job_ids: &[i64],
) -> Result<()> {
    reduce_permits(transaction, RESERVATION_INSTANCE, job_ids, |_, _| Some(i64::MAX)).await
}

/// Subtracts `get_released_cost(number, partition_id)` from the total cost of each row of
/// `numbers`, and deletes the rows that reach zero.
async fn reduce_permits(
    transaction: &mut Transaction,
    instance: i64,
    numbers: &[i64],
    get_released_cost: impl Fn(i64, i64) -> Option<i64>,
) -> Result<()> {
    if numbers.is_empty() || !transaction.policy.has_limits() {
        return Ok(());
    }
    let rows: Vec<([i64; 6], Name)> =
        transaction.fetch_all(SELECT_PERMITS, &values![instance, numbers]).await?;
    let (mut changed_partitions, mut reduced_rows) = (BTreeMap::<i64, Vec<i64>>::new(), Vec::new());
    for &([number, partition_id, pool, slots, total_cost, max_cost], ref limit) in &rows {
        let Some(released_cost) = get_released_cost(number, partition_id) else { continue };
        transaction.changes.limits.mark_partition_dirty(partition_id, limit);
        changed_partitions.entry(number).or_default().push(partition_id);
        if let cost @ 1.. = total_cost - released_cost {
            let row = values![instance, number, partition_id, pool, slots, cost, max_cost, limit];
            reduced_rows.push(row);
        }
    }
    for (number, partition_ids) in &changed_partitions {
        transaction.execute(DELETE_PERMITS, &values![instance, *number, partition_ids]).await?;
    }
    transaction.append_rows(PERMITS_TABLE, &reduced_rows).await
}
