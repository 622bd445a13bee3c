//! One execution of a job: its outcome, error and output.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::{Json, Moment, Name, lossy};

/// Named outputs of a step that are stored outside the run's state.
pub type Artifacts = BTreeMap<Name, Json>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    /// Stored as `superseded` after the job is retried.
    #[serde(alias = "superseded")]
    Completed,
    Failed,
    Timeout,
    Crashed,
    Interrupted,
    Lost,
    Cancelled,
    Snoozed,
}

impl Outcome {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The cause of a failed attempt or of a burial.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
pub struct JobError {
    #[serde(rename = "type", default = "get_default_kind")]
    pub kind: String,
    #[serde(default, deserialize_with = "lossy::deserialize_text")]
    pub message: String,
    #[serde(default, deserialize_with = "lossy::deserialize_optional_text")]
    pub trace: Option<String>,
}

fn get_default_kind() -> String {
    "error".into()
}

impl JobError {
    /// The error type by which a worker reports that this host cannot run the handler. The failure
    /// is not attributed to the job.
    pub const UNKNOWN_HANDLER: &str = "unknown_handler";

    pub fn new(kind: impl Into<String>, message: impl Into<String>) -> Self {
        Self { kind: kind.into(), message: message.into(), trace: None }
    }

    /// Returns `kind` as it is indexed: at most 200 bytes, with no NUL.
    pub fn get_indexed_kind(&self) -> &str {
        self.kind[..self.kind.floor_char_boundary(200)].split('\0').next().unwrap_or_default()
    }

    pub fn count_bytes(&self) -> usize {
        self.kind.len() + self.message.len() + self.trace.as_ref().map_or(0, String::len)
    }

    /// Returns a copy without `trace`, and with `message` truncated to 2,000 bytes.
    pub fn to_truncated(&self) -> Self {
        Self::new(self.get_indexed_kind(), &self.message[..self.message.floor_char_boundary(2000)])
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.message)
    }
}

/// A finished attempt that has not been stored.
#[derive(Debug, Clone)]
pub struct Attempt {
    pub outcome: Outcome,
    pub started: Moment,
    pub finished: Moment,
    /// Boxed to keep the struct cheap to move: most attempts have no details.
    pub details: Option<Box<AttemptDetails>>,
}

#[derive(Debug, Clone, Default)]
pub struct AttemptDetails {
    pub result: Option<Json>,
    pub error: Option<JobError>,
    pub output: Option<String>,
    pub artifacts: Artifacts,
}
