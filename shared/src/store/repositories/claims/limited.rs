//! Claims from queues that may contain both limited and unlimited jobs.
//!
//! Every function here returns `None` if `query.policy` is stale.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::filtered::{claim_unlimited_jobs, filter_job_ids};
use super::loading::select_loadable_jobs;
use crate::model::{Availability, Limit, Name, Permit, PoolUsage};
use crate::store::commit::commit_transaction;
use crate::store::engine::{Conflict, Session, Store, Transaction, define_row, to_json, values};
use crate::store::tables::claims::insert_claim;
use crate::store::tables::counts::load_counts;
use crate::store::tables::partition_queues::{
    has_earlier_head, load_head_jobs, load_leading_jobs, load_partition_queues, lock_limits,
    record_removal,
};
use crate::store::tables::permits::{PERMITS_TABLE, load_usages};
use crate::store::tables::ready::{ReadyRow, expand_job_ids};
use crate::store::types::{ClaimQuery, ClaimedRows, Result};

/// Maximum delay between the claim and the start of a job that has a free slot. A rate limit counts
/// the job until one period after this delay.
const MAX_START_DELAY: Duration = Duration::from_millis(20);
/// The same delay for a prefetched job.
const MAX_PREFETCHED_START_DELAY: Duration = Duration::from_millis(120);
const MAX_CANDIDATES: usize = 1024;

const RATES_TABLE: &str = "@rates (lane, forget_at, recent)";
const SELECT_CANDIDATES: &str = "SELECT {columns} FROM @lines {by lines_open}
    WHERE opens_at = 0 AND queue = ? ORDER BY tier, turn LIMIT ?";
const SELECT_READY_UP_TO_RANK: &str = "SELECT job_id, size, tier FROM @ready
    WHERE queue = ? AND tier <= ? ORDER BY tier, job_id LIMIT ?";

define_row! {
    /// A partition queue whose head could start when its row was last written.
    struct ClaimCandidate {
        partition_id: i64 = "lane",
        limit: Name = "limit_name",
        priority_rank: i64 = "tier",
        head_id: i64 = "job_id",
    }
}

/// Claims the next jobs in queue and priority order. They are either all unlimited or all limited:
/// at equal priority, the kind whose first job is older.
pub(super) async fn claim_in_priority_order(
    store: &Store,
    query: &ClaimQuery<'_>,
) -> Result<Option<ClaimedRows>> {
    let counts = load_counts(&mut Session::open_reader(store).await?).await?;
    let has_startable =
        |queue: &&Name| counts.get(*queue).is_some_and(|counts| counts.startable > 0);
    let has_ready =
        |queue: &Name| counts.get(queue).is_some_and(|counts| counts.get_ready_count() > 0);
    let mut queues = query.queues;
    loop {
        let (unlimited_queues, remaining_queues) =
            queues.split_at(queues.iter().position(has_startable).unwrap_or(queues.len()));
        let unlimited_query = ClaimQuery { queues: unlimited_queues, ..*query };
        let Some((queue, later_queues)) = remaining_queues.split_first() else {
            return claim_unlimited_jobs(store, &unlimited_query).await;
        };
        let mut rows = Some(ClaimedRows::new(query));
        if unlimited_queues.iter().any(|queue| has_ready(queue)) {
            rows = claim_unlimited_jobs(store, &unlimited_query).await?;
        }
        if rows.as_ref().is_some_and(ClaimedRows::is_empty) {
            rows = claim_from_queue(store, query, queue, has_ready(queue)).await?;
        }
        match rows {
            Some(rows) if rows.is_empty() && !later_queues.is_empty() => queues = later_queues,
            rows => return Ok(rows.map(|rows| ClaimedRows { has_more: !rows.is_empty(), ..rows })),
        }
    }
}

async fn claim_from_queue(
    store: &Store,
    query: &ClaimQuery<'_>,
    queue: &Name,
    has_ready_jobs: bool,
) -> Result<Option<ClaimedRows>> {
    let mut session = Session::open_reader(store).await?;
    let is_filtered = query.request.filter.is_some() || !query.policy.unsupported.is_empty();
    let row_limit = if is_filtered { MAX_CANDIDATES } else { query.limit.min(MAX_CANDIDATES) };
    let mut candidates: Vec<ClaimCandidate> =
        session.fetch_all(SELECT_CANDIDATES, &values![queue, row_limit as i64]).await?;
    candidates.retain(|candidate| query.policy.can_enforce_limit(&candidate.limit));
    if let Some(filter) = &query.request.filter {
        let ids = Vec::from_iter(candidates.iter().map(|candidate| candidate.head_id));
        let matching_ids = filter_job_ids(&mut session, filter, queue, &ids).await?;
        candidates.retain(|candidate| matching_ids.contains(&candidate.head_id));
        candidates.truncate(query.limit);
    }
    let heads = candidates.iter().map(|candidate| (candidate.priority_rank, candidate.head_id));
    let limited_head @ (priority_rank, _) = heads.min().unwrap_or((i64::MAX, 0));
    candidates.retain(|candidate| candidate.priority_rank == priority_rank);

    let mut ready_rows: Vec<(ReadyRow, i64)> = Vec::new();
    if has_ready_jobs {
        let values = values![queue, priority_rank, query.limit as i64];
        ready_rows = session.fetch_all(SELECT_READY_UP_TO_RANK, &values).await?;
    }
    drop(session);
    let ready_count = expand_job_ids(ready_rows.iter().map(|(row, _)| *row), query.limit).len();
    let unlimited_query =
        ClaimQuery { queues: &[queue], limit: ready_count.min(query.limit), after: None, ..*query };
    if ready_rows.first().is_some_and(|(row, rank)| (*rank, row.job_id) < limited_head) {
        match claim_unlimited_jobs(store, &unlimited_query).await? {
            Some(rows) if rows.is_empty() => {}
            rows => return Ok(rows),
        }
    }
    match claim_limited_jobs(store, query, queue, &candidates).await? {
        Some(rows) if rows.is_empty() && has_ready_jobs => {
            claim_unlimited_jobs(store, &ClaimQuery { limit: query.limit, ..unlimited_query }).await
        }
        rows => Ok(rows),
    }
}

/// Claims an equal share of `query.limit` from each of `candidates`, as far as its limit allows.
async fn claim_limited_jobs(
    store: &Store,
    query: &ClaimQuery<'_>,
    queue: &Name,
    candidates: &[ClaimCandidate],
) -> Result<Option<ClaimedRows>> {
    let mut claimed = ClaimedRows::new(query);
    if candidates.is_empty() {
        return Ok(Some(claimed));
    }
    let mut transaction = Transaction::begin_write(store).await?;
    if transaction.policy.version != query.policy.version {
        return commit_transaction(transaction).await.map(|()| None);
    }
    let limits = candidates.iter().map(|candidate| candidate.limit.clone()).collect();
    lock_limits(&mut transaction, limits).await?;
    let partition_ids = Vec::from_iter(candidates.iter().map(|candidate| candidate.partition_id));
    let queues = load_partition_queues(&mut transaction, &partition_ids).await?;
    let mut usages = load_usages(&mut transaction, &partition_ids).await?;
    let keys = Vec::from_iter(partition_ids.iter().map(|id| (*id, queue.clone())));
    let share = query.limit.div_ceil(candidates.len());
    let mut leading_jobs = match share == 1 || queues.values().all(|queue| queue.job_count == 1) {
        true => load_head_jobs(&mut transaction, &keys, &queues).await?,
        false => load_leading_jobs(&mut transaction, &keys, &queues, share).await?,
    };
    if let Some(filter) = &query.request.filter {
        let ids = Vec::from_iter(leading_jobs.iter().flatten().map(|(job, _)| job.id));
        let matching_ids = filter_job_ids(&mut transaction, filter, queue, &ids).await?;
        // Stops at the first job that `filter` excludes, to preserve the partition queue's order.
        for jobs in &mut leading_jobs {
            let count = jobs.iter().take_while(|(job, _)| matching_ids.contains(&job.id)).count();
            jobs.truncate(count);
        }
    }
    // A job whose payload does not fit is released, which would not refund its rate limit.
    let get_rate = |candidate: &ClaimCandidate| query.policy.limits.get(&candidate.limit)?.rate;
    if query.limit > 1 && candidates.iter().any(|candidate| get_rate(candidate).is_some()) {
        let ids = Vec::from_iter(leading_jobs.iter().flatten().map(|(job, _)| job.id));
        let loadable_ids = select_loadable_jobs(&mut transaction, query.request, &ids).await?;
        for jobs in &mut leading_jobs {
            jobs.retain(|(job, _)| loadable_ids.contains(&job.id));
        }
    }
    let (request, unlimited) = (query.request, Limit::default());
    let (instance, number, pool) = (request.instance.0, request.number.0, i64::from(request.pool));
    let now = transaction.read_clock();
    let (mut permit_rows, mut rates) = (Vec::new(), BTreeMap::new());
    for ((candidate, key), jobs) in candidates.iter().zip(&keys).zip(leading_jobs) {
        let &ClaimCandidate { partition_id, limit: ref limit_name, priority_rank, .. } = candidate;
        transaction.changes.limits.mark_partition_dirty(partition_id, limit_name);
        let limit = query.policy.limits.get(limit_name).unwrap_or(&unlimited);
        let usage = usages.entry(partition_id).or_default();
        let is_blocked = has_earlier_head(&queues, key, limit);
        let max_count = if is_blocked { 0 } else { query.limit - claimed.unloaded.len() };
        let mut granted_jobs = Vec::new();
        let jobs = jobs.into_iter().take(max_count);
        for (job, is_retry) in jobs.take_while(|(job, _)| job.priority_rank <= priority_rank) {
            // A job whose cost exceeds the limit is claimed without a permit, and then buried.
            if limit.allows_cost(job.cost as u32) {
                let cost = job.cost as u64;
                let job_usage =
                    PoolUsage { slots: request.slots as u64, total_cost: cost, max_cost: cost };
                let is_prefetched = claimed.unloaded.len() >= request.free_slots;
                let delay =
                    if is_prefetched { MAX_PREFETCHED_START_DELAY } else { MAX_START_DELAY };
                if !usage.admit_job(limit, (instance, pool), job_usage, (now, now + delay)) {
                    break;
                }
                granted_jobs.push(job);
            }
            record_removal(&mut transaction, key.clone(), limit_name, is_retry).was_claimed = true;
            transaction.get_count_deltas(queue).processing += 1;
            claimed.unloaded.push((job.id, None));
        }
        let Some(max_cost) = granted_jobs.iter().map(|job| job.cost).max() else { continue };
        let is_full = usage.get_availability(limit, max_cost as u32, now) == Availability::Full;
        for chunk in granted_jobs.chunk_by(|left, right| left.cost == right.cost) {
            let permit = Arc::new(Permit {
                limit: limit_name.clone(),
                partition_id,
                cost: chunk[0].cost as u32,
                slots: request.slots,
                has_waiter: is_full,
            });
            claimed.permits.extend(chunk.iter().map(|job| (job.id, Arc::clone(&permit))));
        }
        let slots = usage.pools[&(instance, pool)].slots as i64;
        let cost: i64 = granted_jobs.iter().map(|job| job.cost).sum();
        let row = values![instance, number, partition_id, pool, slots, cost, max_cost, limit_name];
        permit_rows.push(row);
        if let Some((expires_at, _)) = usage.recent_starts.last().filter(|_| limit.rate.is_some()) {
            rates.insert(partition_id, (*expires_at, to_json(&usage.recent_starts)));
        }
    }
    let ids = Vec::from_iter(claimed.unloaded.iter().map(|(id, _)| *id));
    transaction.delete_rows("@held", "job_id", &ids).await?;
    transaction.append_rows(PERMITS_TABLE, &permit_rows).await?;
    let rate_rows = rates.iter().map(|(id, (expires_at, json))| values![*id, *expires_at, json]);
    transaction.insert_rows(RATES_TABLE, &Vec::from_iter(rate_rows), Conflict::Replace(1)).await?;
    insert_claim(&mut transaction, request, &ids).await?;
    commit_transaction(transaction).await?;
    Ok(Some(ClaimedRows { claimed_at: now, ..claimed }))
}
