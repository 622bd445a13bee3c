//! Claims jobs and settles them. A backend's claim statement returns fast-path jobs complete, and
//! the other claimed jobs are loaded afterwards.

mod filtered;
mod limited;
mod loading;

use std::cmp::Reverse;

use self::loading::load_claimed_jobs;
use self::{filtered::claim_unlimited_jobs, limited::claim_in_priority_order};
use crate::model::{ClaimNumber, InstanceId, JobError, JobId, Name, Policy, Settlement};
use crate::store::commit::{commit_transaction, run_subscribers, write_transaction};
use crate::store::engine::{Store, Transaction, retry_on_deadlock};
use crate::store::lifecycle::finalization::build_expiry_error;
use crate::store::lifecycle::settlement::{apply_settlements, settle_claims};
use crate::store::repositories::policy::load_policy;
use crate::store::tables::jobs::LoadedJob;
use crate::store::types::{
    Claim, ClaimQuery, ClaimRequest, ClaimedRows, Result, compute_partition_id,
};

/// After an error the claim may still have committed, so the caller must pass `request.number` to
/// [`release_claims`].
pub async fn claim_jobs(store: &Store, request: &ClaimRequest) -> Result<Claim> {
    let (policy, rows) = loop {
        let policy = store.cached_policy();
        let queues =
            &Vec::from_iter(request.queues.iter().filter(|queue| policy.allows_claims(queue)));
        let (limit, after) = (request.limit, request.after.as_ref());
        let query = ClaimQuery { request, queues, limit, after, policy: &policy };
        let run_query = || async {
            if policy.has_limits() {
                claim_in_priority_order(store, &query).await
            } else {
                claim_unlimited_jobs(store, &query).await
            }
        };
        match retry_on_deadlock(run_query).await? {
            Some(rows) => break (policy, rows),
            None => load_policy(store).await?,
        };
    };
    let ClaimedRows { claimed_at, jobs, unloaded, mut permits, has_more, .. } = rows;
    let mut claim = Claim { jobs, unrunnable: Vec::new(), has_more };
    if !unloaded.is_empty() {
        let ids = Vec::from_iter(unloaded.iter().map(|(id, _)| *id));
        let loaded = load_claimed_jobs(store, request, claimed_at, &ids).await?;
        for LoadedJob { mut job, decode_error, has_payload } in loaded {
            job.permit = permits.remove(&job.id.0);
            let is_expired = job.expires_at.is_some_and(|expires_at| expires_at <= claimed_at);
            match decode_error.or_else(|| is_expired.then(build_expiry_error)) {
                Some(error) => claim.unrunnable.push(Settlement::reject_job(job.into(), error)),
                None if has_payload => claim.jobs.push(job.into()),
                None => claim.unrunnable.push(Settlement::release_job(job.into())),
            }
        }
    }
    if policy.has_limits() {
        enforce_permits(&mut claim, &policy);
    }
    claim.jobs.sort_by_cached_key(|job| {
        let queue_index = request.queues.iter().position(|queue| *queue == job.queue);
        (queue_index, Reverse(job.priority), job.id)
    });
    Ok(claim)
}

/// Moves the jobs that lack the permit that `policy` requires to `claim.unrunnable`.
fn enforce_permits(claim: &mut Claim, policy: &Policy) {
    // The limit, key and id of the previous job's partition, to avoid one hash per job.
    let mut cached = None::<(Name, String, i64)>;
    for job in std::mem::take(&mut claim.jobs) {
        let Some(binding) = job.find_limit_binding(policy) else {
            claim.jobs.push(job);
            continue;
        };
        let partition_id = match &cached {
            Some((limit, key, id)) if (limit, &**key) == (binding.name, binding.key) => *id,
            _ => {
                let id = compute_partition_id(&binding);
                cached = Some((binding.name.clone(), binding.key.into(), id));
                id
            }
        };
        let permit = job.permit.as_ref().map(|permit| (permit.partition_id, permit.cost));
        match binding.validate_cost().map_err(|error| JobError::new("over_limit", error.0)) {
            Err(error) => claim.unrunnable.push(Settlement::reject_job(job, error)),
            Ok(()) if permit == Some((partition_id, binding.cost)) => claim.jobs.push(job),
            Ok(()) => claim.unrunnable.push(Settlement::release_job(job)),
        }
    }
}

/// Returns the ids of the jobs whose settlements were rejected because they are no longer claimed.
pub async fn settle_jobs(
    store: &Store,
    instance: InstanceId,
    settlements: &[Settlement],
) -> Result<Vec<JobId>> {
    write_transaction!(store, |transaction| {
        apply_settlements(transaction, instance, settlements).await?
    })
}

/// Runs the statements of `settlement` and rolls them back, to test that the database accepts them.
pub async fn dry_run_settlement(
    store: &Store,
    instance: InstanceId,
    settlement: &Settlement,
) -> Result<()> {
    let mut transaction = Transaction::begin_write(store).await?;
    apply_settlements(&mut transaction, instance, std::slice::from_ref(settlement)).await?;
    run_subscribers(&mut transaction).await
}

/// Requeues the jobs of the claims `numbers`, whose responses were lost. Counts no attempt.
pub async fn release_claims(
    store: &Store,
    instance: InstanceId,
    numbers: &[ClaimNumber],
) -> Result<()> {
    let mut transaction = Transaction::begin_write(store).await?;
    let is_selected = |number| numbers.contains(&number);
    settle_claims(&mut transaction, instance, is_selected, |job, _| Settlement::release_job(job))
        .await?;
    commit_transaction(transaction).await
}
