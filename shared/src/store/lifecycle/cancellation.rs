//! Applies cancel requests. A request stays in `cancels` until its job is finalized, so a
//! concurrent claim or requeue cannot lose it.

use std::{borrow::Borrow, collections::BTreeSet};

use super::finalization::{Finalization, finalize_jobs};
use super::placement::dequeue_jobs;
use crate::model::{Job, JobError};
use crate::store::engine::{Transaction, values};
use crate::store::tables::jobs::load_jobs_without_payloads;
use crate::store::types::Result;

pub(crate) const CANCELS_TABLE: &str = "@cancels (job_id, burial)";
const SELECT_BURIAL_REQUESTS: &str = "SELECT job_id FROM @cancels WHERE job_id IN ? AND burial = 1";

/// Cancels those of `ids` that are in `waiting`, `ready` or `held`.
pub(crate) async fn cancel_queued_jobs(transaction: &mut Transaction, ids: &[i64]) -> Result<()> {
    let jobs = load_jobs_without_payloads(transaction, ids).await?;
    let jobs = dequeue_jobs(transaction, jobs).await?;
    apply_cancel_requests(transaction, &jobs).await
}

/// Deletes the cancel requests of `jobs`, and finalizes each job as cancelled, or as buried if its
/// request has `burial` set. The jobs must already be removed from their state table or claim.
pub(crate) async fn apply_cancel_requests(
    transaction: &mut Transaction,
    jobs: &[impl Borrow<Job>],
) -> Result<()> {
    if jobs.is_empty() {
        return Ok(());
    }
    let ids = Vec::from_iter(jobs.iter().map(|job| job.borrow().id.0));
    let burial_ids = transaction.fetch_all(SELECT_BURIAL_REQUESTS, &values![&ids]).await?;
    let burial_ids = BTreeSet::<i64>::from_iter(burial_ids);
    transaction.delete_rows("@cancels", "job_id", &ids).await?;
    let error = JobError::new("buried", "an operator buried it");
    let (mut burials, mut cancellations) = (Vec::new(), Vec::new());
    for job in jobs.iter().map(Borrow::<Job>::borrow) {
        match burial_ids.contains(&job.id.0) {
            true => burials.push((job, Finalization::Buried(&error))),
            false => cancellations.push((job, Finalization::Cancelled)),
        }
    }
    finalize_jobs(transaction, &burials).await?;
    finalize_jobs(transaction, &cancellations).await
}
