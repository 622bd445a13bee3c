//! Applies settlements to claimed jobs: a supervisor's batch, or all jobs of abandoned claims.
//!
//! Fencing comes first: a settlement applies only if its job is still listed in its claim, and it
//! removes the job from that list, so a late or repeated settlement has no effect. Fast-path
//! completions are then one bulk append, and only the other settlements have per-job effects.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::cancellation::apply_cancel_requests;
use super::enqueue::enqueue_jobs;
use super::events::record_attempts;
use super::finalization::{Finalization, finalize_jobs};
use super::placement::place_jobs;
use crate::model::{
    ClaimNumber, FollowUps, InstanceId, Job, JobId, JobTransition, Json, RetryState, Settlement,
    Timestamp,
};
use crate::store::engine::{Conflict, Session, Transaction, Value, impl_column, to_json, values};
use crate::store::tables::jobs::{
    EXPIRIES_TABLE, LoadOptions, LoadedJob, load_jobs, write_retry_states,
};
use crate::store::tables::permits::{release_permits, reserve_partitions};
use crate::store::types::{Placement, RecoveryResult, Result, format_id_list, parse_id_list};

const ATTEMPTS_TABLE: &str =
    "@attempts (job_id, number, instance, started_at, finished_at, outcome)";
const DETAILED_ATTEMPTS_TABLE: &str =
    "@attempts (job_id, number, instance, started_at, finished_at, outcome, result, error, output)";
const SELECT_CANCELS: &str = "SELECT job_id FROM @cancels WHERE job_id IN ? ORDER BY job_id";
const DELETE_CLAIMS: &str = "DELETE FROM @claims WHERE instance = ? AND number IN ?";
const UPDATE_CLAIM: &str = "UPDATE @claims SET jobs = ? WHERE instance = ? AND number = ?";
const LOCK_INSTANCE_CLAIMS: &str = "SELECT number, claimed_at, jobs FROM @claims {by key}
    WHERE instance = ? ORDER BY number FOR UPDATE";
const SELECT_CLAIM_NUMBERS: &str = "SELECT number FROM @claims WHERE instance = ?";

impl_column!(integer ClaimNumber);

struct FenceResult<'a> {
    accepted: Vec<&'a Settlement>,
    rejected_ids: Vec<JobId>,
    /// The numbers of the claims that have no remaining job.
    emptied_claims: Vec<i64>,
}

/// Returns the ids of the jobs whose settlements were rejected by fencing.
pub(crate) async fn apply_settlements(
    transaction: &mut Transaction,
    instance: InstanceId,
    settlements: &[Settlement],
) -> Result<Vec<JobId>> {
    let FenceResult { accepted, rejected_ids, emptied_claims } =
        fence_settlements(transaction, instance, settlements).await?;
    for chunk in accepted.chunk_by(|left, right| left.job.queue == right.job.queue) {
        let unclaimed_count = chunk.iter().filter(|settlement| settlement.ends_claim()).count();
        transaction.get_count_deltas(&chunk[0].job.queue).processing -= unclaimed_count as i64;
    }
    let (fast_path, with_effects): (Vec<&Settlement>, Vec<_>) =
        accepted.iter().partition(|settlement| settlement.is_fast_path());
    record_attempts(transaction, &accepted);
    let build_row = |settlement| build_attempt_row(transaction, instance, settlement);
    let rows = Vec::from_iter(fast_path.into_iter().filter_map(build_row));
    transaction.append_rows(ATTEMPTS_TABLE, &rows).await?;
    insert_detailed_attempts(transaction, instance, &with_effects).await?;

    let mut completions = Vec::with_capacity(accepted.len());
    for &settlement in &accepted {
        if let JobTransition::Complete { .. } = settlement.transition {
            completions.push((&*settlement.job, Finalization::Completed(settlement)));
        }
    }
    finalize_jobs(transaction, &completions).await?;
    Box::pin(apply_effects(transaction, &with_effects)).await?;
    release_permits(transaction, instance, &accepted, &emptied_claims).await?;
    Ok(rejected_ids)
}

async fn fence_settlements<'a>(
    session: &mut Session,
    instance: InstanceId,
    settlements: &'a [Settlement],
) -> Result<FenceResult<'a>> {
    let mut numbers = Vec::from_iter(settlements.iter().map(|settlement| settlement.job.claim.0));
    numbers.dedup();
    let sql =
        "SELECT number, jobs FROM @claims {by key} WHERE instance = ? AND number IN ? FOR UPDATE";
    let rows: Vec<(i64, String)> = session.fetch_all(sql, &values![instance.0, &numbers]).await?;
    // For each claim number, `(job_id, is_claimed)` in ascending order of id.
    let mut claims: BTreeMap<i64, Vec<(i64, bool)>> = BTreeMap::new();
    for (number, id_list) in rows {
        let jobs = claims.entry(number).or_default();
        jobs.extend(parse_id_list(&id_list).map(|id| (id, true)));
        // PostgreSQL's `claim` function lists the ids in start order.
        jobs.sort_unstable();
    }

    let (mut accepted, mut rejected_ids) = (Vec::with_capacity(settlements.len()), Vec::new());
    for settlement @ Settlement { job, .. } in settlements {
        if let Some(jobs) = claims.get_mut(&job.claim.0)
            && let Ok(index) = jobs.binary_search(&(job.id.0, true))
        {
            jobs[index].1 = !settlement.ends_claim();
            accepted.push(settlement);
        } else {
            rejected_ids.push(job.id);
        }
    }

    let mut emptied_claims = Vec::new();
    for (number, jobs) in claims {
        let id_list =
            format_id_list(jobs.iter().filter(|(_, is_claimed)| *is_claimed).map(|(id, _)| *id));
        if id_list.is_empty() {
            emptied_claims.push(number);
        } else {
            session.execute(UPDATE_CLAIM, &values![&id_list, instance.0, number]).await?;
        }
    }
    if !emptied_claims.is_empty() {
        session.execute(DELETE_CLAIMS, &values![instance.0, &emptied_claims]).await?;
    }
    Ok(FenceResult { accepted, rejected_ids, emptied_claims })
}

/// Returns the values for `ATTEMPTS_TABLE`, or `None` if `settlement` has no attempt.
fn build_attempt_row(
    transaction: &Transaction,
    instance: InstanceId,
    settlement: &Settlement,
) -> Option<[Value<'static>; 6]> {
    let (job, attempt) = (&settlement.job, settlement.attempt.as_ref()?);
    let started_at = transaction.to_database_time(attempt.started);
    let finished_at = transaction.to_database_time(attempt.finished);
    let number = i64::from(job.get_attempt_number());
    Some(values![job.id, number, instance.0, started_at, finished_at, attempt.outcome.as_str()])
}

async fn insert_detailed_attempts(
    transaction: &mut Transaction,
    instance: InstanceId,
    settlements: &[&Settlement],
) -> Result<()> {
    let attempts = Vec::from_iter(settlements.iter().filter_map(|settlement| {
        let base_row = build_attempt_row(transaction, instance, settlement)?;
        let details = settlement.get_details();
        let result = details.and_then(|details| details.result.as_ref()).map(Json::as_str);
        let error = details.and_then(|details| details.error.as_ref()).map(to_json);
        // A PostgreSQL text column cannot contain NUL.
        let output =
            details.and_then(|details| Some(details.output.as_ref()?.replace('\0', "\u{fffd}")));
        Some((base_row, result, error, output))
    }));
    let rows = Vec::from_iter(attempts.iter().map(|(base_row, result, error, output)| {
        let [id, number, instance, started_at, finished_at, outcome] = *base_row;
        let (error, output) = (error.as_deref(), output.as_deref());
        values![id, number, instance, started_at, finished_at, outcome, *result, error, output]
    }));
    transaction.append_rows(DETAILED_ATTEMPTS_TABLE, &rows).await
}

/// Applies every transition except completion, and enqueues the follow-up jobs of completions.
async fn apply_effects(transaction: &mut Transaction, settlements: &[&Settlement]) -> Result<()> {
    let requeues = settlements
        .iter()
        .filter(|settlement| matches!(settlement.transition, JobTransition::Requeue { .. }));
    let requeued_ids = Vec::from_iter(requeues.map(|settlement| settlement.job.id.0));
    let mut cancel_requests: Vec<i64> = Vec::new();
    if !requeued_ids.is_empty() {
        cancel_requests = transaction.fetch_all(SELECT_CANCELS, &values![&requeued_ids]).await?;
    }
    let (mut follow_ups, mut placements, mut burials) = (Vec::new(), Vec::new(), Vec::new());
    let (mut cancelled_jobs, mut expiry_rows) = (Vec::<&Job>::new(), Vec::new());
    let (mut retry_states, mut progress) = (BTreeMap::new(), BTreeMap::new());
    let (now, policy) = (transaction.now, transaction.policy.clone());
    for settlement in settlements {
        let (job, attempt) = (&*settlement.job, settlement.attempt.as_ref());
        let retry_state = match &settlement.transition {
            JobTransition::Complete { follow_ups: jobs } => {
                follow_ups.push(jobs);
                continue;
            }
            JobTransition::Progress(data) => {
                progress.insert(job.id, data);
                continue;
            }
            JobTransition::Begin => {
                retry_states.insert(job.id, job.retry_state);
                continue;
            }
            JobTransition::Cancel => {
                cancelled_jobs.push(job);
                let attempts = job.retry_state.attempts + u32::from(attempt.is_some());
                RetryState { attempts, ..job.retry_state }
            }
            JobTransition::Requeue { retry_state, .. }
                if cancel_requests.binary_search(&job.id.0).is_ok() =>
            {
                cancelled_jobs.push(job);
                *retry_state
            }
            JobTransition::Requeue { delay, retry_state } => {
                let finished =
                    attempt.map(|attempt| transaction.to_database_time(attempt.finished));
                let due_at = finished.unwrap_or(now).min(now) + *delay;
                let is_retry = retry_state.counted_attempts > 0;
                placements.push(Placement { is_retry, ..Placement::new(job, &policy, due_at) });
                // The `expiries` row may have been deleted while the job was claimed.
                let expires_at = job.expires_at.filter(|_| retry_state.attempts == 0);
                expiry_rows.extend(expires_at.map(|expires_at| values![job.id, expires_at]));
                *retry_state
            }
            JobTransition::Bury { error, retry_state } => {
                burials.push((job, Finalization::Buried(error)));
                *retry_state
            }
        };
        let retry_state = RetryState { start_marker: None, ..retry_state };
        if retry_state != job.retry_state {
            retry_states.insert(job.id, retry_state);
        }
    }
    write_retry_states(transaction, retry_states).await?;
    let rows = Vec::from_iter(progress.iter().map(|(id, data)| values![*id, data.as_str()]));
    transaction.insert_rows("@progress (job_id, data)", &rows, Conflict::Replace(1)).await?;
    transaction.insert_rows(EXPIRIES_TABLE, &expiry_rows, Conflict::Replace(1)).await?;
    place_jobs(transaction, &placements).await?;
    reserve_partitions(transaction, &placements).await?;
    finalize_jobs(transaction, &burials).await?;
    apply_cancel_requests(transaction, &cancelled_jobs).await?;
    enqueue_follow_ups(transaction, &follow_ups).await
}

/// Enqueues the jobs of `lists`, in order.
async fn enqueue_follow_ups(transaction: &mut Transaction, lists: &[&FollowUps]) -> Result<()> {
    for lists in lists.split_inclusive(|list| list.has_remainder()) {
        let jobs = Vec::from_iter(lists.iter().flat_map(|list| &list.parsed));
        enqueue_jobs(transaction, &jobs).await?;
        for jobs in lists[lists.len() - 1].parse_remainder() {
            enqueue_jobs(transaction, &Vec::from_iter(&jobs)).await?;
        }
    }
    Ok(())
}

/// Settles all claims of `instance` as [`settle_claims`] does, and deletes its row. The caller must
/// have locked that row, which prevents new claims.
pub(crate) async fn delete_instance(
    transaction: &mut Transaction,
    instance: InstanceId,
    build_settlement: impl Fn(Arc<Job>, Duration) -> Settlement,
) -> Result<RecoveryResult> {
    let result = settle_claims(transaction, instance, |_| true, build_settlement).await?;
    // A claim remains only if the `jobs` row of one of its jobs was deleted externally.
    let numbers = transaction.fetch_all(SELECT_CLAIM_NUMBERS, &values![instance.0]).await?;
    release_permits(transaction, instance, &[], &numbers).await?;
    transaction.execute(DELETE_CLAIMS, &values![instance.0, &numbers]).await?;
    transaction.execute("DELETE FROM @instances WHERE id = ?", &values![instance.0]).await?;
    Ok(result)
}

/// Settles the jobs of the selected claims with `build_settlement(job, claim_age)`, or buries them
/// if they are corrupt.
pub(crate) async fn settle_claims(
    transaction: &mut Transaction,
    instance: InstanceId,
    is_selected: impl Fn(ClaimNumber) -> bool,
    build_settlement: impl Fn(Arc<Job>, Duration) -> Settlement,
) -> Result<RecoveryResult> {
    let claims: Vec<(ClaimNumber, Timestamp, String)> =
        transaction.fetch_all(LOCK_INSTANCE_CLAIMS, &values![instance.0]).await?;
    let mut settlements = Vec::new();
    for (claim, claimed_at, id_list) in claims.into_iter().filter(|row| is_selected(row.0)) {
        let ids = Vec::from_iter(parse_id_list(&id_list));
        let options = LoadOptions { claim, claimed_at, ..LoadOptions::default() };
        for LoadedJob { job, decode_error, .. } in load_jobs(transaction, &ids, &options).await? {
            settlements.push(match decode_error {
                Some(error) => Settlement::reject_job(job.into(), error),
                None => build_settlement(job.into(), transaction.now.duration_since(claimed_at)),
            });
        }
    }
    if !settlements.is_empty() {
        Box::pin(apply_settlements(transaction, instance, &settlements)).await?;
    }
    let transitions = settlements.iter().map(|settlement| &settlement.transition);
    let buried =
        transitions.filter(|transition| matches!(transition, JobTransition::Bury { .. })).count();
    Ok(RecoveryResult { requeued: settlements.len() - buried, buried })
}
