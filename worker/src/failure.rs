//! The error type of handlers.

use std::{any::Any, fmt::Display, time::Duration};

use shiftboss_shared::model::{JobError, Span};
use shiftboss_shared::protocol::{Kind, Message, Seq};

use crate::channel::build_message;

/// The maximum delay that the supervisor accepts. Longer delays are clamped to it.
const MAX_DELAY: Duration = Duration::from_hours(100 * 365 * 24);

const PANIC_ERROR_TYPE: &str = "panic";

/// A handler's failure or snooze. `?` converts any error, with its type name as the error type.
#[derive(Debug)]
pub struct Failure(FailureKind);

#[derive(Debug)]
enum FailureKind {
    Fail { error: Box<JobError>, retry: bool, retry_in: Option<Duration> },
    Snooze(Duration),
}

impl Failure {
    /// Creates a failure that is retried according to the handler's settings.
    pub fn new(kind: impl Into<String>, message: impl Display) -> Self {
        Self::from_job_error(JobError::new(kind, message.to_string()))
    }

    pub(crate) fn from_job_error(error: JobError) -> Self {
        Self(FailureKind::Fail { error: error.into(), retry: true, retry_in: None })
    }

    /// Runs the job again after `delay`. The attempt does not count toward `max_attempts`.
    pub fn snooze(delay: Duration) -> Self {
        Self(FailureKind::Snooze(delay.min(MAX_DELAY)))
    }

    /// Buries the job without a retry.
    pub fn permanent(mut self) -> Self {
        if let FailureKind::Fail { retry, .. } = &mut self.0 {
            *retry = false;
        }
        self
    }

    /// Retries after `delay` instead of the backoff.
    pub fn retry_in(mut self, delay: Duration) -> Self {
        if let FailureKind::Fail { retry_in, .. } = &mut self.0 {
            *retry_in = Some(delay.min(MAX_DELAY));
        }
        self
    }

    /// Returns the error, or `None` for a snooze.
    pub fn error(&self) -> Option<&JobError> {
        if let FailureKind::Fail { error, .. } = &self.0 { Some(error) } else { None }
    }

    pub(crate) fn from_panic(panic: &(dyn Any + Send)) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Self::new(PANIC_ERROR_TYPE, text.unwrap_or("the handler panicked"))
    }

    pub(crate) fn is_panic(&self) -> bool {
        self.error().is_some_and(|error| error.kind == PANIC_ERROR_TYPE)
    }

    pub(crate) fn into_message(self, seq: Seq) -> Message<'static> {
        match self.0 {
            FailureKind::Snooze(delay) => {
                Message { seconds: Some(Span(delay)), ..build_message(Kind::Snooze, seq) }
            }
            FailureKind::Fail { error, retry, retry_in } => Message {
                error: Some(error),
                retry: Some(retry),
                retry_in: retry_in.map(Span),
                ..build_message(Kind::Fail, seq)
            },
        }
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        let causes = std::iter::successors(error.source(), |cause| cause.source());
        let trace: Vec<String> = causes.map(|cause| format!("caused by: {cause}")).collect();
        let trace = (!trace.is_empty()).then(|| trace.join("\n"));
        let error = JobError::new(std::any::type_name::<E>(), error.to_string());
        Self::from_job_error(JobError { trace, ..error })
    }
}
