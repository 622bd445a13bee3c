//! Group commit for single jobs from concurrent callers: jobs that arrive during one commit share
//! the next. Each caller receives its receipt after the job is durable.

use tokio::sync::{mpsc, oneshot};

use super::{Error, Result, dispatch_job};
use crate::model::NewJob;
use crate::store::{self, Receipt, Store};

const MAX_BATCH_SIZE: usize = 1024;

type Request = (NewJob, oneshot::Sender<Result<Receipt>>);

pub struct EnqueueBatcher(mpsc::Sender<Request>);

impl EnqueueBatcher {
    /// The returned future commits the jobs, until the batcher is dropped.
    pub fn new(store: Store) -> (Self, impl Future<Output = ()>) {
        let (sender, mut requests) = mpsc::channel(MAX_BATCH_SIZE);
        let committer = async move {
            let mut group: Vec<Request> = Vec::new();
            while requests.recv_many(&mut group, MAX_BATCH_SIZE).await > 0 {
                let (jobs, replies): (Vec<_>, Vec<_>) = group.drain(..).unzip();
                for (reply, outcome) in replies.into_iter().zip(commit_jobs(&store, jobs).await) {
                    let _ = reply.send(outcome);
                }
            }
        };
        (Self(sender), committer)
    }

    pub async fn dispatch_job(&self, job: NewJob) -> Result<Receipt> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.0.send((job, reply)).await;
        outcome.await.unwrap_or_else(|_| Err(Error::Refused("the server is stopping".into())))
    }
}

async fn commit_jobs(store: &Store, jobs: Vec<NewJob>) -> Vec<Result<Receipt>> {
    let local_policy = store::policy::get_local_policy(store);
    match store::jobs::enqueue_jobs(store, &jobs, &local_policy).await {
        Ok(outcomes) => outcomes.into_iter().map(|outcome| Ok(outcome?)).collect(),
        // Nothing was stored. Retry individually, so that one rejected job does not fail the
        // others.
        Err(store::Error::Query(_)) if jobs.len() > 1 => {
            let mut outcomes: Vec<Result<Receipt>> = Vec::new();
            for job in jobs {
                outcomes.push(match outcomes.last() {
                    Some(Err(Error::Store(cause)))
                        if !matches!(**cause, store::Error::Query(_)) =>
                    {
                        Err(Error::Store(cause.clone()))
                    }
                    _ => dispatch_job(store, &local_policy, job).await,
                });
            }
            outcomes
        }
        Err(error) => vec![Err(error.into()); jobs.len()],
    }
}
