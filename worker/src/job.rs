//! The handler's view of its job: metadata, logging, progress, artifacts and follow-up jobs.

use std::{fmt::Display, io, sync::Arc};

use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::value::{RawValue, to_raw_value};
use shiftboss_shared::model::{Artifacts, JobId, Json, NewJob, RunId};
use shiftboss_shared::protocol::{Kind, Message, Seq, SupervisorMessage};

use crate::channel::{EncodedResult, ResponseSender, build_done_message, build_message};
use crate::failure::Failure;

pub(crate) type Outcome = Result<EncodedResult, Failure>;

/// The job that a handler is running. Clones share the same state.
#[derive(Clone)]
pub struct Job(Arc<JobInner>);

struct JobInner {
    seq: Seq,
    id: JobId,
    attempt: u32,
    queue: String,
    workflow: Option<RunId>,
    /// `None` in a unit test.
    responses: Option<ResponseSender>,
    state: Mutex<JobState>,
}

#[derive(Default)]
struct JobState {
    progress: Option<Box<RawValue>>,
    follow_ups: Vec<NewJob>,
    artifacts: Artifacts,
    logs: Vec<String>,
}

impl Job {
    pub(crate) fn new(request: &SupervisorMessage, responses: &ResponseSender) -> Self {
        let progress = request.progress.map(RawValue::to_owned);
        Self(Arc::new(JobInner {
            seq: request.seq,
            id: request.id.unwrap_or(JobId(0)),
            attempt: request.attempt,
            queue: request.queue.to_string(),
            workflow: request.workflow,
            responses: Some(responses.clone()),
            state: JobState { progress, ..JobState::default() }.into(),
        }))
    }

    /// Creates a job for calling a handler in a unit test, without a supervisor.
    ///
    /// ```
    /// use shiftboss_worker::{Failure, Job, NewJob};
    ///
    /// fn send_welcome(job: &Job, address: String) -> Result<(), Failure> {
    ///     job.log("welcoming");
    ///     job.dispatch(NewJob::of("send_mail", &address)?);
    ///     Ok(())
    /// }
    ///
    /// let job = Job::for_test(1);
    /// assert!(send_welcome(&job, "a@example.com".into()).is_ok());
    /// assert_eq!(job.logged(), ["welcoming"]);
    /// assert_eq!(&*job.dispatched()[0].handler, "send_mail");
    /// ```
    pub fn for_test(attempt: u32) -> Self {
        let (id, queue, state) = (JobId(1), "default".into(), Mutex::default());
        let inner = JobInner { seq: 1, id, attempt, queue, workflow: None, responses: None, state };
        Self(inner.into())
    }

    pub fn id(&self) -> JobId {
        self.0.id
    }

    /// Returns the attempt number, which starts at 1 and includes interrupted attempts.
    pub fn attempt(&self) -> u32 {
        self.0.attempt
    }

    pub fn queue(&self) -> &str {
        &self.0.queue
    }

    /// Returns the workflow run of which the job is a step.
    pub fn workflow(&self) -> Option<RunId> {
        self.0.workflow
    }

    /// Stores `content` under `key` in the job's workflow run if, and only if, the job completes.
    pub fn save_artifact(&self, key: &str, content: &impl Serialize) -> Result<(), Failure> {
        self.0.state.lock().artifacts.insert(key.parse()?, Json::from_value(content)?);
        Ok(())
    }

    /// Returns the artifacts that will be stored if the job completes.
    pub fn artifacts(&self) -> Artifacts {
        self.0.state.lock().artifacts.clone()
    }

    /// Appends `line` to the stored output of this attempt.
    pub fn log(&self, line: impl Display) {
        let line = line.to_string();
        match &self.0.responses {
            // If the supervisor has exited, sending the result also fails and ends the worker.
            Some(responses) => {
                let message =
                    Message { message: Some(line), ..build_message(Kind::Log, self.0.seq) };
                let _ = responses.send_message(&message);
            }
            None => self.0.state.lock().logs.push(line),
        }
    }

    /// Returns the lines that were logged to a job from [`Job::for_test`].
    pub fn logged(&self) -> Vec<String> {
        self.0.state.lock().logs.clone()
    }

    /// Stores `data` as the job's progress. `inspect` shows it, and a retry can resume from it.
    pub fn report_progress(&self, data: &impl Serialize) -> Result<(), Failure> {
        let data = Json::from_value(data)?;
        let message =
            Message { data: Some(data.as_raw()), ..build_message(Kind::Progress, self.0.seq) };
        self.0.responses.iter().try_for_each(|responses| responses.send_message(&message))?;
        self.0.state.lock().progress = Some(data.as_raw().to_owned());
        Ok(())
    }

    /// Returns the progress that this attempt or an earlier one last reported.
    pub fn progress<T: DeserializeOwned>(&self) -> Result<Option<T>, Failure> {
        let state = self.0.state.lock();
        Ok(state.progress.as_ref().map(|data| serde_json::from_str(data.get())).transpose()?)
    }

    /// Enqueues another job if, and only if, this one completes.
    pub fn dispatch(&self, job: NewJob) {
        self.0.state.lock().follow_ups.push(job);
    }

    /// Returns the jobs that will be enqueued if this job completes.
    pub fn dispatched(&self) -> Vec<NewJob> {
        self.0.state.lock().follow_ups.clone()
    }

    pub(crate) fn send_outcome(&self, outcome: Outcome) -> io::Result<()> {
        let Some(responses) = &self.0.responses else { return Ok(()) };
        let result = match outcome {
            Ok(result) => result,
            Err(failure) => {
                if failure.is_panic() {
                    // The panic has poisoned any mutex that the handler held.
                    responses.request_retirement()?;
                }
                return responses.send_message(&failure.into_message(self.0.seq));
            }
        };
        let JobState { follow_ups, artifacts, .. } = std::mem::take(&mut *self.0.state.lock());
        let follow_ups = (!follow_ups.is_empty()).then(|| to_raw_value(&follow_ups)).transpose()?;
        let artifacts = (!artifacts.is_empty()).then(|| to_raw_value(&artifacts)).transpose()?;
        let (dispatch, artifacts) = (follow_ups.as_deref(), artifacts.as_deref());
        let message = build_done_message(self.0.seq, &result);
        responses.send_message(&Message { dispatch, artifacts, ..message })
    }
}
