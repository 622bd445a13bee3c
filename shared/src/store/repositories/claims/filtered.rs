//! Claims from `ready`, optionally only for the handlers that a pool can start.
//!
//! `ready` has no handler column, so a filtered claim reads it in pages and looks up each job's
//! handler. With the cursor, a backlog of other jobs is scanned once, not once per claim.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::Name;
use crate::store::backends::get_backend;
use crate::store::commit::commit_transaction;
use crate::store::engine::{Session, Store, Transaction, build_id_condition, values};
use crate::store::tables::claims::insert_claim;
use crate::store::tables::ready::{expand_job_ids, list_priority_ranks, remove_ready_jobs};
use crate::store::types::{
    ClaimQuery, ClaimRequest, ClaimedRows, HandlerFilter, Result, ScanCursor,
};

const MAX_PAGE_SIZE: usize = 2048;
/// Maximum number of non-matching jobs that one claim scans.
const MAX_SKIPPED_JOBS: usize = 8192;

const SELECT_READY_PAGE: &str = "SELECT {columns} FROM @ready
    WHERE queue = ? AND tier = ? AND job_id > ? ORDER BY job_id LIMIT ?";

/// Claims jobs that are under no limit. Returns `None` if `query.policy` is stale.
pub(super) async fn claim_unlimited_jobs(
    store: &Store,
    query: &ClaimQuery<'_>,
) -> Result<Option<ClaimedRows>> {
    if let ClaimRequest { filter: Some(filter), scan: Some(cursor), .. } = query.request {
        return Box::pin(claim_filtered_jobs(store, query, filter, cursor)).await;
    }
    get_backend(store).claim_fast_path(store, query).await
}

/// Returns those of `ids`, which are jobs in `queue`, that match `filter`.
pub(super) async fn filter_job_ids(
    session: &mut Session,
    filter: &HandlerFilter,
    queue: &Name,
    ids: &[i64],
) -> Result<BTreeSet<i64>> {
    let (condition, values) = build_id_condition("id", ids);
    let sql = format!("SELECT id, handler FROM @jobs WHERE {condition}");
    let mut matching_ids = BTreeSet::new();
    for (id, handler) in session.fetch_all::<(i64, Name)>(&sql, &values).await? {
        if filter.handlers.contains(&handler)
            && !filter.excluded.contains(&(queue.clone(), handler))
        {
            matching_ids.insert(id);
        }
    }
    Ok(matching_ids)
}

/// Claims the first jobs after `cursor` that match `filter`.
async fn claim_filtered_jobs(
    store: &Store,
    query: &ClaimQuery<'_>,
    filter: &HandlerFilter,
    cursor: &ScanCursor,
) -> Result<Option<ClaimedRows>> {
    let mut transaction = Transaction::begin_read(store).await?;
    let candidates = find_candidates(&mut transaction, query, filter, cursor).await?;
    let is_policy_current = transaction.policy.version == query.policy.version;
    transaction.end_read().await?;
    if candidates.is_empty() {
        return Ok(is_policy_current.then(|| ClaimedRows::new(query)));
    }
    let mut transaction = Transaction::begin_write(store).await?;
    if transaction.policy.version != query.policy.version {
        cursor.0.lock().last_ids.clear();
        return commit_transaction(transaction).await.map(|()| None);
    }
    let (mut claimed_ids, mut candidate_count) = (Vec::new(), 0);
    for ((queue, priority_rank), ids) in &candidates {
        let removed_ids = remove_ready_jobs(&mut transaction, queue, *priority_rank, ids).await?;
        transaction.get_count_deltas(queue).processing += removed_ids.len() as i64;
        candidate_count += ids.len();
        claimed_ids.extend(removed_ids);
    }
    insert_claim(&mut transaction, query.request, &claimed_ids).await?;
    // If another pool claimed some candidates, the queues may contain more jobs.
    let (claimed_at, has_more) = (transaction.now, claimed_ids.len() < candidate_count);
    commit_transaction(transaction).await?;
    let unloaded = claimed_ids.into_iter().map(|id| (id, None)).collect();
    Ok(Some(ClaimedRows { claimed_at, unloaded, has_more, ..ClaimedRows::new(query) }))
}

/// Returns up to `query.limit` job ids, grouped by queue and priority rank.
async fn find_candidates(
    session: &mut Session,
    query: &ClaimQuery<'_>,
    filter: &HandlerFilter,
    cursor: &ScanCursor,
) -> Result<BTreeMap<(Name, i64), Vec<i64>>> {
    let mut candidates = BTreeMap::<_, Vec<i64>>::new();
    let (mut remaining_count, mut skipped_count) = (query.limit, 0);
    for &queue in query.queues {
        let mut priority_ranks = list_priority_ranks(session, queue).await?;
        priority_ranks.sort_unstable();
        for priority_rank in priority_ranks {
            let key = (queue.clone(), priority_rank);
            loop {
                if remaining_count == 0 || skipped_count >= MAX_SKIPPED_JOBS {
                    cursor.0.lock().is_truncated = remaining_count > 0;
                    return Ok(candidates);
                }
                let last_id = cursor.0.lock().last_ids.get(&key).copied().unwrap_or(0);
                let page_size = (remaining_count + 4 * skipped_count).min(MAX_PAGE_SIZE);
                let values = values![queue, priority_rank, last_id, page_size as i64];
                let rows = session.fetch_all(SELECT_READY_PAGE, &values).await?;
                let ids = expand_job_ids(rows, page_size);
                let Some(&page_end) = ids.last() else { break };
                let matching_ids = filter_job_ids(session, filter, queue, &ids).await?;
                skipped_count += ids.len() - matching_ids.len();
                let selected_ids = Vec::from_iter(matching_ids.into_iter().take(remaining_count));
                remaining_count -= selected_ids.len();
                let last_id =
                    selected_ids.last().filter(|_| remaining_count == 0).map_or(page_end, |id| *id);
                cursor.0.lock().last_ids.insert(key.clone(), last_id);
                if !selected_ids.is_empty() {
                    candidates.entry(key.clone()).or_default().extend(selected_ids);
                }
            }
        }
    }
    Ok(candidates)
}
