//! The entries of a run's timeline.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Event, JobError, Json, Name, RunId, Timestamp};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "Happening")]
#[derive(strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum TimelineEvent {
    #[default]
    WorkflowStarted,
    WorkflowCompleted,
    WorkflowFailed,
    WorkflowPaused,
    WorkflowResumed,
    WorkflowRetried,
    WorkflowCancelled,
    WorkflowRewound,
    WorkflowForked,
    WorkflowReplayed,
    WorkflowDeadlineExceeded,
    StepStarted,
    StepCompleted,
    /// The step was interrupted, and its completed branches must be compensated.
    StepAbandoned,
    BranchesStarted,
    BranchCompleted,
    BranchFailed,
    SignalReceived,
    CompensationStarted,
    CompensationCompleted,
    CompensationFailed,
}

impl TimelineEvent {
    /// Returns `None` if the event is not logged.
    pub fn to_log_event(self) -> Option<Event> {
        match self {
            Self::WorkflowRetried => Some(Event::WorkflowResumed),
            Self::WorkflowReplayed => Some(Event::WorkflowStarted),
            other => <&str>::from(other).parse().ok(),
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    /// Starts at 1 in each run.
    pub id: u32,
    pub at: Timestamp,
    pub event: TimelineEvent,
    pub step: Option<usize>,
    pub handler: Option<Name>,
    /// The duration of the step or the branch.
    pub seconds: Option<f64>,
    pub error: Option<JobError>,
    /// The index of a branch or an item.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<Name>,
    /// The index of the next step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<usize>,
    /// The run that this run was copied from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<RunId>,
    /// The started branches: the index of each, with the id of its job or run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<(u32, i64)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub runs: Vec<(u32, i64)>,
    /// The new state, a branch's result, or a signal's data.
    #[serde(default, deserialize_with = "deserialize_non_optional")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Json>,
}

/// Deserializes null as `Some`, because a signal's data may be null.
fn deserialize_non_optional<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Json>, D::Error> {
    Json::deserialize(deserializer).map(Some)
}

impl Entry {
    /// The store packs an entry's id, of this many bits, and the run's id into one key.
    pub const ID_BITS: u32 = 28;

    pub(super) fn new(id: u32, at: Timestamp, event: TimelineEvent, step: Option<usize>) -> Self {
        Self { id, at, event, step, ..Self::default() }
    }

    pub(super) fn has_state(&self) -> bool {
        use TimelineEvent::{StepAbandoned, StepCompleted, WorkflowStarted};
        matches!(self.event, WorkflowStarted | StepCompleted | StepAbandoned)
    }
}

/// A reference to the `data` of a timeline entry.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct DataRef {
    pub entry: u32,
    pub bytes: u64,
}

impl DataRef {
    pub(super) fn from_entry(entry: &Entry) -> Self {
        let bytes = entry.data.as_ref().map_or(0, |data| data.as_str().len() as u64);
        Self { entry: entry.id, bytes }
    }
}
