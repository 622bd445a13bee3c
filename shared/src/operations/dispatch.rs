//! Enqueues one job or many.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::Result;
use crate::model::{Invalid, NewJob, Policy};
use crate::store::{self, Receipt, Store};

/// A chunk of a bulk dispatch ends when it reaches either limit.
const MAX_CHUNK_JOBS: usize = 8192;
const MAX_CHUNK_BYTES: usize = 4 << 20;

/// The routes of `local_policy`, the caller's config, take precedence over published ones.
pub async fn dispatch_job(store: &Store, local_policy: &Policy, job: NewJob) -> Result<Receipt> {
    Ok(store::jobs::enqueue_job(store, &job, local_policy).await?)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Dispatched {
    pub added: usize,
    /// The number of jobs whose idempotency keys already existed.
    pub skipped: usize,
}

/// Enqueues `jobs` atomically.
pub async fn dispatch_jobs(
    store: &Store,
    local_policy: &Policy,
    jobs: &[NewJob],
) -> Result<Vec<Receipt>> {
    let receipts = store::retry_on_deadlock(|| async {
        let mut batch = store::jobs::begin_enqueue(store, local_policy).await?;
        let mut receipts = Vec::new();
        for chunk in jobs.chunks(MAX_CHUNK_JOBS) {
            receipts.extend(batch.add_jobs(chunk).await?);
        }
        batch.commit().await.map(|()| receipts)
    });
    Ok(receipts.await?)
}

/// Enqueues jobs atomically, in bounded memory. `open_jobs` returns an iterator from the first job,
/// and is called again after a deadlock. The iterator must not block for long, because a
/// transaction is open while it is read.
pub async fn dispatch_job_stream<Jobs>(
    store: &Store,
    local_policy: &Policy,
    open_jobs: impl Fn() -> Jobs,
) -> Result<Dispatched>
where
    Jobs: Iterator<Item = Result<NewJob, Invalid>> + Send + 'static,
{
    let total = store::retry_on_deadlock(|| async {
        let (mut chunks, mut total) = (prefetch_chunks(open_jobs()), Dispatched::default());
        let mut batch = store::jobs::begin_enqueue(store, local_policy).await?;
        while let Some(chunk) = chunks.recv().await.expect("the reader has not panicked")? {
            let skipped =
                batch.add_jobs(&chunk).await?.iter().filter(|receipt| receipt.deduplicated).count();
            total.skipped += skipped;
            total.added += chunk.len() - skipped;
        }
        batch.commit().await.map(|()| total)
    });
    Ok(total.await?)
}

/// Reads the next chunk while the database stores the previous one. `None` marks the end.
fn prefetch_chunks(
    mut jobs: impl Iterator<Item = Result<NewJob, Invalid>> + Send + 'static,
) -> mpsc::Receiver<Result<Option<Vec<NewJob>>, Invalid>> {
    let (sender, chunks) = mpsc::channel(1);
    let mut read_chunk = move || {
        let (mut chunk, mut bytes) = (Vec::new(), 0);
        while chunk.len() < MAX_CHUNK_JOBS
            && bytes < MAX_CHUNK_BYTES
            && let Some(job) = jobs.next().transpose()?
        {
            bytes += job.payload.as_str().len();
            chunk.push(job);
        }
        Ok(Some(chunk).filter(|chunk| !chunk.is_empty()))
    };
    std::thread::spawn(move || while sender.blocking_send(read_chunk()).is_ok() {});
    chunks
}
