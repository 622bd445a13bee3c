//! Loads the claimed jobs that the claim statement did not return, within the claim's byte limits.

use std::collections::HashSet;

use crate::model::{Timestamp, count_fitting_items};
use crate::store::engine::{Session, Store, Transaction};
use crate::store::tables::jobs::{LoadOptions, LoadedJob, load_jobs, load_payload_sizes};
use crate::store::types::{ClaimRequest, MAX_PREFETCH_BYTES, Result};

/// Reads every small payload, and the large ones that fit. `ids` are in start order.
pub(super) async fn load_claimed_jobs(
    store: &Store,
    request: &ClaimRequest,
    claimed_at: Timestamp,
    ids: &[i64],
) -> Result<Vec<LoadedJob>> {
    let (claim, max_payload_bytes) = (request.number, Some(request.get_small_payload_limit()));
    let options = LoadOptions { claim, claimed_at, max_payload_bytes, large_payload_ids: &[] };
    let mut transaction = Transaction::begin_read(store).await?;
    let mut jobs = load_jobs(&mut transaction, ids, &options).await?;
    let large_jobs = jobs.iter().filter(|loaded| !loaded.has_payload);
    let large_ids = HashSet::from_iter(large_jobs.map(|loaded| loaded.job.id.0));
    if !large_ids.is_empty() {
        let selected_ids =
            &select_large_payloads(&mut transaction, request, ids, &large_ids).await?;
        let id_set = HashSet::<&i64>::from_iter(selected_ids);
        jobs.retain(|loaded| !id_set.contains(&loaded.job.id.0));
        let options = LoadOptions { large_payload_ids: selected_ids, ..options };
        jobs.extend(load_jobs(&mut transaction, selected_ids, &options).await?);
    }
    transaction.end_read().await.map(|()| jobs)
}

/// Returns the leading `large_ids` whose payloads fit: in `request.max_payload_bytes` for the jobs
/// that have a free slot, and in `MAX_PREFETCH_BYTES` for the others.
async fn select_large_payloads(
    session: &mut Session,
    request: &ClaimRequest,
    ids: &[i64],
    large_ids: &HashSet<i64>,
) -> Result<Vec<i64>> {
    let is_large = |id: &i64| large_ids.contains(id);
    let startable_count = ids.iter().copied().take(request.free_slots).filter(is_large).count();
    let mut ids = Vec::from_iter(ids.iter().copied().filter(is_large));
    let sizes = load_payload_sizes(session, &ids).await?;
    let count_within =
        |max_bytes| count_fitting_items(sizes.iter().map(|(_, size)| *size), max_bytes);
    let started_count = count_within(request.max_payload_bytes).min(startable_count);
    ids.truncate(started_count.max(count_within(MAX_PREFETCH_BYTES)));
    Ok(ids)
}

/// Returns the leading `ids` whose payloads a claim of only those jobs would read.
pub(super) async fn select_loadable_jobs(
    session: &mut Session,
    request: &ClaimRequest,
    ids: &[i64],
) -> Result<HashSet<i64>> {
    let selected_ids =
        select_large_payloads(session, request, ids, &ids.iter().copied().collect()).await?;
    Ok(HashSet::from_iter(selected_ids))
}
