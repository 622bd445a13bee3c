//! Job and workflow events, as log entries and as webhook bodies.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{JobError, JobId, Name, Outcome, RunId, Timestamp, impl_variant_text};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[derive(strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    Started,
    /// An attempt's output.
    Debug,
    Completed,
    /// An attempt failed, and counted toward `max_attempts`.
    Failed,
    /// The job was requeued without counting an attempt: by an operator, or after an interruption
    /// or a snooze.
    Retried,
    Buried,
    Cancelled,
    /// An operator deleted the job.
    Deleted,
    WorkflowStarted,
    WorkflowCompleted,
    WorkflowFailed,
    WorkflowPaused,
    WorkflowResumed,
    WorkflowCancelled,
    WorkflowRewound,
    WorkflowForked,
    WorkflowDeadlineExceeded,
}

impl_variant_text!(Event, "an event");

impl Event {
    pub fn is_workflow_event(self) -> bool {
        self >= Self::WorkflowStarted
    }

    /// Returns the webhook topic, such as `job.failed` or `workflow.failed`.
    pub fn format_topic(self) -> String {
        match self.as_str().strip_prefix("workflow_") {
            Some(verb) => format!("workflow.{verb}"),
            None => format!("job.{}", self.as_str()),
        }
    }

    /// A cancelled attempt maps to `Started`, because the job's cancellation is logged separately.
    pub fn from_outcome(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Completed => Self::Completed,
            Outcome::Failed | Outcome::Timeout | Outcome::Crashed => Self::Failed,
            Outcome::Interrupted | Outcome::Lost | Outcome::Snoozed => Self::Retried,
            Outcome::Cancelled => Self::Started,
        }
    }
}

/// One line of the log.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
pub struct LogEntry {
    pub at: Timestamp,
    pub event: Event,
    pub job: Option<JobId>,
    pub workflow: Option<RunId>,
    /// For a workflow event, the workflow's name.
    pub handler: Name,
    pub queue: Option<Name>,
    pub attempt: Option<i64>,
    /// The attempt's duration.
    pub seconds: Option<f64>,
    pub error: Option<JobError>,
    pub message: Option<String>,
}

impl LogEntry {
    pub fn new(at: Timestamp, event: Event, handler: Name) -> Self {
        let (job, workflow, queue, attempt, seconds, error, message) = Default::default();
        Self { at, event, job, workflow, handler, queue, attempt, seconds, error, message }
    }

    /// Returns the id of the entry's job or run.
    pub fn get_subject_id(&self) -> i64 {
        self.job.map(|id| id.0).or(self.workflow.map(|id| id.0)).unwrap_or_default()
    }

    /// Slack displays the `text` field and ignores the others.
    pub fn format_webhook_body(&self) -> String {
        let (Self { at, event, handler, queue, attempt, error, .. }, id) =
            (self, self.get_subject_id());
        let verb = match event {
            Event::Buried => "was buried",
            _ => event.as_str().trim_start_matches("workflow_"),
        };
        let (noun, data) = match event.is_workflow_event() {
            true => ("Workflow run", json!({ "id": id, "workflow": handler, "error": error })),
            false => (
                "Job",
                json!({ "id": id, "handler": handler, "queue": queue, "attempt": attempt, "error": error }),
            ),
        };
        let cause =
            error.as_ref().map_or(String::new(), |error| format!(": {:.500}", error.to_string()));
        // Unescaped, these characters would let a job's text mention users or forge a link.
        let text = format!("{noun} {id} ({handler}) {verb}{cause}")
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        json!({ "type": event.format_topic(), "timestamp": at, "text": text, "mrkdwn": false, "data": data }).to_string()
    }
}
