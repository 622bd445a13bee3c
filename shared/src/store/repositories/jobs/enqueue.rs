//! Enqueues jobs for producers. `local_policy` is the producer's config, whose routes take
//! precedence over the published policy.

use std::time::Duration;

use crate::model::{JobId, Moment, Name, NewJob, Policy};
use crate::store::backends::get_backend;
use crate::store::commit::commit_transaction;
use crate::store::engine::{Conflict, Store, Transaction, retry_on_deadlock, values};
use crate::store::lifecycle::enqueue::{
    build_fast_path_job, enqueue_jobs_in_queues, has_fast_path, validate_job,
};
use crate::store::tables::jobs::JOBS_TABLE;
use crate::store::types::{Error, FastPathBatch, Receipt, Result};

/// Minimum time spent determining the outcome of a commit whose response was lost.
const COMMIT_VERIFICATION_TIMEOUT: Duration = Duration::from_secs(15);
/// Bounds the total payload size of a fast-path enqueue, excluding its first job.
const MAX_FAST_PATH_BYTES: usize = 1 << 20;

/// Enqueues jobs atomically.
pub struct EnqueueTransaction<'a> {
    transaction: Transaction,
    local_policy: &'a Policy,
    first_inserted_id: Option<JobId>,
}

impl EnqueueTransaction<'_> {
    pub async fn add_jobs(&mut self, jobs: &[NewJob]) -> Result<Vec<Receipt>> {
        let policy = self.transaction.policy.clone();
        let queues = jobs.iter().map(|job| validate_job(job, &policy, self.local_policy));
        let queues: Vec<&Name> = queues.collect::<Result<_>>()?;
        self.insert_jobs(&Vec::from_iter(jobs), &queues).await
    }

    async fn insert_jobs(&mut self, jobs: &[&NewJob], queues: &[&Name]) -> Result<Vec<Receipt>> {
        let receipts = enqueue_jobs_in_queues(&mut self.transaction, jobs, queues).await?;
        let inserted = receipts.iter().find(|receipt| !receipt.deduplicated);
        self.first_inserted_id = self.first_inserted_id.or(inserted.map(|receipt| receipt.id));
        Ok(receipts)
    }

    /// Any error other than [`Error::Uncertain`] means that no job was stored.
    pub async fn commit(mut self) -> Result<()> {
        self.transaction.allows_copy = false;
        let (store, started_at) = (self.transaction.store.clone(), Moment::now());
        let (error, id) = match (commit_transaction(self.transaction).await, self.first_inserted_id)
        {
            (Err(Error::Unconfirmed(error)), Some(id)) => (error, id),
            (result, _) => return result,
        };
        let deadline = Moment::now() + COMMIT_VERIFICATION_TIMEOUT.max(started_at.elapsed());
        loop {
            match is_job_committed(&store, id).await {
                Ok(true) => return Ok(()),
                Ok(false) => return Err(*error),
                Err(_) if Moment::now() > deadline => return Err(Error::Uncertain(error)),
                Err(_) => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        }
    }
}

/// Inserts a placeholder row with `id`, which blocks until the transaction that inserted `id` has
/// ended. The placeholder is rolled back.
async fn is_job_committed(store: &Store, id: JobId) -> Result<bool> {
    let mut transaction = Transaction::begin_write(store).await?;
    let row =
        values![id, 0, 0, 0, None::<i64>, "", "", None::<&str>, "", None::<i64>, None::<&str>];
    transaction.insert_rows(JOBS_TABLE, &[row], Conflict::Keep).await?;
    let sql = "SELECT id FROM @jobs WHERE id = ? AND created_at <> 0";
    Ok(transaction.fetch_optional::<i64>(sql, &values![id]).await?.is_some())
}

pub async fn begin_enqueue<'a>(
    store: &Store,
    local_policy: &'a Policy,
) -> Result<EnqueueTransaction<'a>> {
    let mut transaction = Transaction::begin_write(store).await?;
    transaction.allows_copy = true;
    Ok(EnqueueTransaction { transaction, local_policy, first_inserted_id: None })
}

pub async fn enqueue_job(store: &Store, job: &NewJob, local_policy: &Policy) -> Result<Receipt> {
    enqueue_jobs(store, std::slice::from_ref(job), local_policy).await?.remove(0)
}

/// Enqueues the valid ones of `jobs` in one transaction, and returns one result per job.
pub async fn enqueue_jobs(
    store: &Store,
    jobs: &[NewJob],
    local_policy: &Policy,
) -> Result<Vec<Result<Receipt>>> {
    // The fast path takes one round trip, and stores either all jobs or none.
    let payload_sizes = jobs.iter().skip(1).map(|job| job.payload.as_str().len());
    if has_fast_path(store, jobs.len())
        && payload_sizes.sum::<usize>() < MAX_FAST_PATH_BYTES
        && let policy = store.cached_policy()
        && let jobs = jobs.iter().map(|job| build_fast_path_job(job, &policy, local_policy))
        && let Some(jobs) = jobs.collect::<Option<Vec<_>>>()
        && let batch = (FastPathBatch { policy_version: policy.version, jobs: &jobs, claim: None })
        && let Some((_, ids)) = get_backend(store).enqueue_fast_path(store, &batch).await?
    {
        return Ok(ids
            .into_iter()
            .map(|id| Ok(Receipt { id: JobId(id), deduplicated: false }))
            .collect());
    }
    retry_on_deadlock(|| async {
        let transaction = Transaction::begin_write(store).await?;
        let policy = transaction.policy.clone();
        let mut enqueue = EnqueueTransaction { transaction, local_policy, first_inserted_id: None };
        let results =
            Vec::from_iter(jobs.iter().map(|job| validate_job(job, &policy, local_policy)));
        let (valid_jobs, queues): (Vec<_>, Vec<_>) = (jobs.iter().zip(&results))
            .filter_map(|(job, result)| Some((job, *result.as_ref().ok()?)))
            .unzip();
        let mut receipts = enqueue.insert_jobs(&valid_jobs, &queues).await?.into_iter();
        enqueue.commit().await?;
        let mut take_receipt = || receipts.next().expect("each valid job has a receipt");
        Ok(results.into_iter().map(|result| result.map(|_| take_receipt())).collect())
    })
    .await
}
