//! Jobs and attempts as the CLI and the API report them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{
    InstanceId, JobError, JobId, JobOverrides, Json, Name, Outcome, RunId, Status, Timestamp,
};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct JobRecord {
    pub id: JobId,
    pub handler: Name,
    pub queue: Name,
    pub status: Status,
    pub priority: i64,
    /// The schedule that enqueued the job.
    pub schedule: Option<String>,
    /// The limit under which the job is queued.
    pub limit: Option<Name>,
    /// The workflow run in which the job is a step.
    pub workflow: Option<RunId>,
    pub attempt_count: i64,
    /// Attempts that count toward `max_attempts`.
    pub attempts_spent: u32,
    /// The number of times that an operator has retried the job.
    pub redrives: u32,
    pub created_at: Timestamp,
    /// The due time of a delayed job.
    pub due_at: Option<Timestamp>,
    pub expires_at: Option<Timestamp>,
    pub finished_at: Option<Timestamp>,
    /// The error that buried the job, or else the error of its last attempt.
    pub error: Option<JobError>,
    pub settings: Option<JobOverrides>,
    /// Empty if the request has `paged` and they exceed 4 MiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempts: Option<Vec<AttemptRecord>>,
}

impl JobRecord {
    /// Whether `attempts` is empty because of its size, and must be read in pages.
    pub fn has_omitted_attempts(&self) -> bool {
        self.attempt_count > 0 && self.attempts.as_ref().is_some_and(Vec::is_empty)
    }
}

/// A job record with its payload, result and progress, which may be large.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "WholeJob")]
pub struct JobDetails {
    #[serde(flatten)]
    pub record: JobRecord,
    pub payload: Json,
    pub result: Option<Json>,
    pub progress: Option<Json>,
}

impl std::ops::Deref for JobDetails {
    type Target = JobRecord;

    fn deref(&self) -> &JobRecord {
        &self.record
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AttemptRecord {
    pub number: i64,
    pub outcome: Outcome,
    pub instance: InstanceId,
    pub started_at: Timestamp,
    pub finished_at: Timestamp,
    pub error: Option<JobError>,
    pub output: Option<String>,
}

/// An inbox row that has not been admitted, with the fields of a job record.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct InboxRecord {
    pub id: String,
    pub handler: Name,
    pub queue: Name,
    pub status: Status,
    pub created_at: Timestamp,
    pub payload: Json,
    pub(crate) result: (),
    pub(crate) attempts: Vec<()>,
    /// The validation error with which the job will be buried.
    pub error: Option<JobError>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Cause")]
pub struct BurialCause {
    pub queue: Name,
    pub handler: Name,
    pub error_type: String,
    pub jobs: i64,
}
