//! A worker with asynchronous handlers, whose jobs run concurrently.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;
use std::pin::Pin;
use std::process::ExitCode;

use serde::{Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use shiftboss_shared::model::Settings;
use shiftboss_shared::protocol::{CONCURRENCY_VARIABLE, Ready, SupervisorMessage, VERSION};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;
use tokio::task::JoinSet;

use crate::channel::{self, Channel, Error};
use crate::failure::Failure;
use crate::job::{Job, Outcome};
use crate::worker::{
    build_unknown_handler_error, catch_panic, decode_payload, encode_result, list_settings,
};

const DEFAULT_SLOTS: NonZeroUsize = NonZeroUsize::new(100).expect("100 is not zero");

type JobFuture = Pin<Box<dyn Future<Output = Outcome> + Send>>;
type Handler = Box<dyn Fn(Job, Option<&RawValue>) -> JobFuture + Send + Sync>;

/// Runs jobs concurrently, each as a task of the caller's runtime. The task of a job that times out
/// or is cancelled is aborted.
///
/// ```no_run
/// use shiftboss_worker::{AsyncWorker, Failure, Job};
///
/// async fn sleep_seconds(_job: Job, seconds: u64) -> Result<(), Failure> {
///     tokio::time::sleep(std::time::Duration::from_secs(seconds)).await;
///     Ok(())
/// }
///
/// #[tokio::main(flavor = "current_thread")]
/// async fn main() -> std::process::ExitCode {
///     AsyncWorker::new().handler("sleep", sleep_seconds).run().await
/// }
/// ```
#[derive(Default)]
pub struct AsyncWorker {
    handlers: BTreeMap<String, (Settings, Handler)>,
    slots: Option<NonZeroUsize>,
}

impl AsyncWorker {
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the maximum number of concurrent jobs. The default is the pool's `concurrency`, or 100.
    pub fn slots(self, slots: NonZeroUsize) -> Self {
        Self { slots: Some(slots), ..self }
    }

    /// See [`Worker::handler`](crate::Worker::handler).
    pub fn handler<P: DeserializeOwned, R: Serialize, F>(
        self,
        name: &str,
        handler: impl Fn(Job, P) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        self.handler_with(name, Settings::default(), handler)
    }

    /// See [`Worker::handler_with`](crate::Worker::handler_with).
    pub fn handler_with<P: DeserializeOwned, R: Serialize, F>(
        mut self,
        name: &str,
        settings: Settings,
        handler: impl Fn(Job, P) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<R, Failure>> + Send + 'static,
    {
        let start_job = move |job, payload: Option<&RawValue>| -> JobFuture {
            // A handler can panic before it returns its future, outside the job's task.
            let future =
                catch_panic(|| decode_payload(payload).map(|payload| handler(job, payload)));
            Box::pin(async move { future??.await.map(encode_result) })
        };
        self.handlers.insert(name.into(), (settings, Box::new(start_job)));
        self
    }

    /// Runs jobs until the supervisor closes the worker's input. Return the result from `main`.
    pub async fn run(self) -> ExitCode {
        channel::to_exit_code(self.serve_jobs().await)
    }

    async fn serve_jobs(self) -> Result<(), Error> {
        let Channel { jobs, responses } = Channel::open_channel()?;
        let concurrency = std::env::var(CONCURRENCY_VARIABLE).unwrap_or_default().parse().ok();
        let slots = self.slots.or(concurrency).or(Some(DEFAULT_SLOTS));
        let handlers = Some(list_settings(&self.handlers)?);
        responses.send_ready(Ready { protocol: VERSION, handlers, clock: None, slots })?;

        let jobs = pipe::Receiver::from_file(jobs.into_inner())?;
        let mut lines = BufReader::with_capacity(64 << 10, jobs).lines();
        let (mut tasks, mut running) = (JoinSet::new(), HashMap::new());
        loop {
            tokio::select! {
                Some(joined) = tasks.join_next_with_id() => {
                    let (task, outcome) = joined.unwrap_or_else(|error| (error.id(), Err(match error.try_into_panic() {
                        Ok(panic) => Failure::from_panic(&*panic),
                        Err(_) => Failure::new("cancelled", "the job's task was aborted"),
                    })));
                    running.remove(&task).map_or(Ok(()), |(_, job, _): (_, Job, _)| job.send_outcome(outcome))?;
                }
                line = lines.next_line() => {
                    let Some(line) = line? else { return Ok(()) };
                    let request: SupervisorMessage = serde_json::from_str(&line)?;
                    if request.kind == "job" {
                        let job = Job::new(&request, &responses);
                        let task = tasks.spawn(self.start_job(&request, job.clone()));
                        running.insert(task.id(), (request.seq, job, task));
                    } else if request.kind == "cancel" {
                        running.values().filter(|(seq, ..)| *seq == request.seq).for_each(|(.., task)| task.abort());
                    }
                }
            }
        }
    }

    fn start_job(&self, request: &SupervisorMessage, job: Job) -> JobFuture {
        match self.handlers.get(&*request.handler) {
            Some((_, handler)) => handler(job, request.payload),
            None => Box::pin(async { Err(build_unknown_handler_error()) }),
        }
    }
}
