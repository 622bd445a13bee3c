//! Claims jobs, and writes batches of settlements.
//!
//! The database may permanently reject a settlement, so a rejected batch is bisected down to one
//! settlement. That one is replaced only if the database accepts its fallback and then rejects the
//! original again, which distinguishes a rejection from an outage.

use std::time::Duration;

use shiftboss_shared::model::{InstanceId, JobTransition, Settlement};
use shiftboss_shared::store::{self, ClaimRequest, Store, claims};

use super::context::TaskContext;
use crate::state::{Event, Task};

const MIN_RETRY_DELAY: Duration = Duration::from_millis(10);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(500);
/// A server or proxy may close the connection, with no error, on a packet that is too large. That counts
/// as a rejection for settlements of this many bytes, after this many failures.
const OVERSIZE_BYTES: usize = 1 << 20;
const OVERSIZE_FAILURE_COUNT: u32 = 8;

pub(crate) async fn claim_jobs(context: TaskContext, request: ClaimRequest) {
    let result = claims::claim_jobs(&context.store, &request).await;
    context.send_event(Event::ClaimFinished(request, result.map_err(|error| error.to_string())));
}

/// Retries until every settlement of `batch`, or its fallback, is stored, in order.
pub(crate) async fn write_batch(
    context: TaskContext,
    instance: InstanceId,
    batch: Vec<Settlement>,
) {
    let store = &context.store;
    let (mut fenced_ids, mut buried_ids) = (Vec::new(), Vec::new());
    let (mut parts, mut failure_count) = (vec![&*batch], 0);
    while let Some(part) = parts.pop() {
        let error = match claims::settle_jobs(store, instance, part).await {
            Ok(ids) => {
                fenced_ids.extend(ids);
                failure_count = 0;
                continue;
            }
            Err(error) => error,
        };
        failure_count += 1;
        if is_rejection(&error, part, failure_count) {
            let [settlement] = part else {
                let (first, second) = part.split_at(part.len() / 2);
                parts.extend([second, first]);
                continue;
            };
            if let Some(is_buried) = replace_settlement(store, instance, settlement, &error).await {
                buried_ids.extend(is_buried.then_some(settlement.job.id));
                continue;
            }
        }
        context.report_failure(Task::Settle, error);
        let delay = MIN_RETRY_DELAY * (1 << (failure_count - 1).min(6));
        tokio::time::sleep(delay.min(MAX_RETRY_DELAY)).await;
        parts.push(part);
    }
    if !fenced_ids.is_empty() {
        tracing::warn!(
            "{} results were not saved again: their jobs were already settled or recovered",
            fenced_ids.len()
        );
    }
    let markers =
        batch.iter().filter(|settlement| matches!(settlement.transition, JobTransition::Begin));
    let is_stored = |id| !fenced_ids.contains(&id) && !buried_ids.contains(&id);
    context.send_event(Event::SettlementsWritten {
        start_markers: markers.map(|marker| (marker.job.id, is_stored(marker.job.id))).collect(),
        may_unblock_jobs: batch.iter().any(may_unblock_jobs),
        rejected_count: buried_ids.len() as u64,
    });
}

/// Returns whether storing the settlement may make a job claimable.
fn may_unblock_jobs(Settlement { job, transition, .. }: &Settlement) -> bool {
    match transition {
        _ if job.permit.is_some() || job.get_branch().is_some() => true,
        JobTransition::Complete { follow_ups } => !follow_ups.is_empty(),
        transition => matches!(transition, JobTransition::Requeue { .. }),
    }
}

fn is_rejection(error: &store::Error, part: &[Settlement], failure_count: u32) -> bool {
    let is_oversize =
        || part.iter().any(|settlement| settlement.estimate_bytes() >= OVERSIZE_BYTES);
    error.is_data_rejection()
        || (error.is_disconnection() && failure_count >= OVERSIZE_FAILURE_COUNT && is_oversize())
}

/// Stores a fallback for `settlement`, and returns whether that buried the job. Returns `None` if
/// the database accepts no fallback, or now accepts the original.
async fn replace_settlement(
    store: &Store,
    instance: InstanceId,
    settlement: &Settlement,
    error: &store::Error,
) -> Option<bool> {
    let job = &settlement.job;
    if matches!(settlement.transition, JobTransition::Progress(_)) {
        tracing::warn!(job = job.id.0, "the progress of job {} was not stored: {error}", job.id);
        return Some(false);
    }
    for fallback in settlement.list_fallbacks(&error.to_string(), error.is_unique_violation()) {
        if claims::dry_run_settlement(store, instance, &fallback).await.is_ok() {
            let result = claims::dry_run_settlement(store, instance, settlement).await;
            result.err().filter(|error| error.is_data_rejection() || error.is_disconnection())?;
            claims::settle_jobs(store, instance, std::slice::from_ref(&fallback)).await.ok()?;
            let is_buried = matches!(fallback.transition, JobTransition::Bury { .. });
            let effect = match is_buried {
                true => "is buried",
                false => "is stored without its result, error and output",
            };
            tracing::error!(
                job = job.id.0,
                "job {} ({}) {effect}, because the database rejected its outcome: {error}",
                job.id,
                job.handler
            );
            return Some(is_buried);
        }
    }
    None
}
