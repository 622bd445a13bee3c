//! Operator actions on jobs: cancel, bury, retry and delete.

use std::{collections::BTreeSet, sync::Arc};

use super::read::{find_unfinished_jobs, load_job_records};
use super::search::lock_matching_jobs;
use crate::model::{Job, JobId, Status};
use crate::store::commit::{commit_transaction, write_transaction};
use crate::store::engine::{Conflict, Session, Store, Transaction, values};
use crate::store::lifecycle::cancellation::{
    CANCELS_TABLE, apply_cancel_requests, cancel_queued_jobs,
};
use crate::store::lifecycle::finalization::{Finalization, finalize_jobs};
use crate::store::lifecycle::mutations::{delete_jobs, retry_jobs};
use crate::store::lifecycle::placement::dequeue_jobs;
use crate::store::subscribers::workflows::retry_steps;
use crate::store::tables::jobs::load_jobs_without_payloads;
use crate::store::types::{JobFilter, JobMutation, Result};

/// Cancels the queued jobs among `ids`, and stores a request for the supervisors of the claimed
/// ones. If `should_bury` is set, the jobs are finalized as buried.
pub async fn cancel_jobs(store: &Store, ids: &[JobId], should_bury: bool) -> Result<()> {
    let ids = Vec::from_iter(BTreeSet::from_iter(ids).into_iter().map(|id| id.0));
    let rows = Vec::from_iter(ids.iter().map(|&id| values![id, should_bury]));
    write_transaction!(store, |transaction| {
        transaction.insert_rows(CANCELS_TABLE, &rows, Conflict::Replace(1)).await?;
        cancel_queued_jobs(transaction, &ids).await?;
        transaction.changes.should_wake = true;
        transaction.changes.audited_count = ids.len();
    })
}

/// Like [`cancel_jobs`], for the ids of each of `groups` that still match its filter, which must
/// have a `status`. Returns those ids.
pub async fn cancel_matching_jobs(
    store: &Store,
    groups: &[(JobFilter, Vec<JobId>)],
    redrive_count: Option<u32>,
    should_bury: bool,
) -> Result<Vec<JobId>> {
    write_transaction!(store, |transaction| {
        let mut matched_ids = Vec::new();
        for (filter, ids) in groups {
            let mut jobs = lock_matching_jobs(transaction, filter, ids, redrive_count).await?;
            let is_queued = matches!(filter.status, Some(Status::Pending | Status::Failed));
            if is_queued {
                jobs = dequeue_jobs(transaction, jobs).await?;
            }
            let rows = Vec::from_iter(jobs.iter().map(|job| values![job.id, should_bury]));
            transaction.insert_rows(CANCELS_TABLE, &rows, Conflict::Replace(1)).await?;
            if is_queued {
                apply_cancel_requests(transaction, &jobs).await?;
            }
            matched_ids.extend(jobs.iter().map(|job| job.id));
        }
        transaction.changes.should_wake = true;
        transaction.changes.audited_count = matched_ids.len();
        matched_ids
    })
}

/// Applies the cancel requests of queued jobs, and deletes those of finalized jobs. Returns the ids
/// of the claimed jobs that have a request.
pub(crate) async fn process_cancel_requests(store: &Store) -> Result<Vec<JobId>> {
    let sql = "SELECT job_id FROM @cancels ORDER BY job_id LIMIT 10000";
    let mut finalized_ids: Vec<i64> =
        Session::open_reader(store).await?.fetch_all(sql, &[]).await?;
    let unfinished = find_unfinished_jobs(store, &finalized_ids).await?;
    finalized_ids.retain(|id| !unfinished.contains_key(id));
    let (claimed_ids, queued_ids): (Vec<i64>, Vec<i64>) =
        unfinished.keys().partition(|id| unfinished[id]);
    if !finalized_ids.is_empty() || !queued_ids.is_empty() {
        write_transaction!(store, |transaction| {
            transaction.delete_rows("@cancels", "job_id", &finalized_ids).await?;
            cancel_queued_jobs(transaction, &queued_ids).await?;
        })?;
    }
    Ok(claimed_ids.into_iter().map(JobId).collect())
}

/// Retries or deletes the ids of each of `groups` that still match its filter, which must have a
/// `status`, and returns them. A retry skips a job whose unique key has another owner.
pub async fn mutate_jobs(
    store: &Store,
    mutation: JobMutation,
    groups: &[(JobFilter, Vec<JobId>)],
    redrive_count: Option<u32>,
) -> Result<Vec<JobId>> {
    write_transaction!(store, |transaction| {
        let mut mutated_ids = Vec::new();
        for (filter, ids) in groups {
            let jobs = lock_matching_jobs(transaction, filter, ids, redrive_count).await?;
            mutated_ids.extend(match mutation {
                JobMutation::Retry => redrive_jobs(transaction, jobs, filter.status).await?,
                JobMutation::Delete => delete_jobs(transaction, jobs, filter.status).await?,
            });
        }
        transaction.changes.audited_count = mutated_ids.len();
        mutated_ids
    })
}

/// Retries `jobs`. A finalized workflow step is retried through its run, which may reject that.
async fn redrive_jobs(
    transaction: &mut Transaction,
    jobs: Vec<Arc<Job>>,
    status: Option<Status>,
) -> Result<Vec<JobId>> {
    let is_final = status.is_none_or(Status::is_final);
    let (steps, other_jobs): (Vec<_>, Vec<_>) = jobs.into_iter().partition(|job| {
        is_final && job.get_branch().is_some_and(|branch| !branch.is_compensation)
    });
    let mut retried_ids = retry_jobs(transaction, other_jobs, status.as_slice()).await?;
    retried_ids.extend(retry_steps(transaction, &steps).await?.iter().map(|job| job.id));
    Ok(retried_ids)
}

/// Buries those of `ids` that are in no state table, so that they can be retried or deleted.
pub async fn bury_orphaned_jobs(store: &Store, ids: &[JobId]) -> Result<()> {
    let ids = Vec::from_iter(ids.iter().map(|id| id.0));
    for record in load_job_records(store, &ids).await? {
        if let (Status::Buried, None, Some(error)) =
            (record.status, record.finished_at, &record.error)
        {
            let mut transaction = Transaction::begin_write(store).await?;
            for job in load_jobs_without_payloads(&mut transaction, &[record.id.0]).await? {
                finalize_jobs(&mut transaction, &[(&job, Finalization::Buried(error))]).await?;
            }
            commit_transaction(transaction).await?;
        }
    }
    Ok(())
}
