//! Inputs and results of the functions that enqueue, move and select jobs.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Job, JobId, LimitBinding, Name, Policy, Status, Timestamp};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Receipt {
    pub id: JobId,
    /// Whether an existing job owns the idempotency key or unique key. If so, `id` is that job's.
    pub deduplicated: bool,
}

/// A job that is due immediately, and has no key, expiry or limit.
pub(crate) struct FastPathJob<'a> {
    pub(crate) queue: &'a str,
    pub(crate) is_queue_explicit: bool,
    pub(crate) priority: i64,
    pub(crate) handler: &'a str,
    pub(crate) settings: Option<String>,
    pub(crate) payload: &'a str,
    /// The id and version of the inbox row that the job replaces.
    pub(crate) inbox_row: Option<(i64, &'a str)>,
}

/// The values that determine a job's row in `waiting`, `ready` or `held`.
pub(crate) struct Placement<'a> {
    pub(crate) id: JobId,
    pub(crate) queue: &'a Name,
    /// The negated priority. The lowest rank is claimed first.
    pub(crate) priority_rank: i64,
    pub(crate) is_retry: bool,
    pub(crate) due_at: Timestamp,
    /// The due time of the first attempt, which orders the jobs under an ordered limit.
    pub(crate) first_due_at: Timestamp,
    pub(crate) binding: Option<LimitBinding<'a>>,
}

impl<'a> Placement<'a> {
    pub(crate) fn new(job: &'a Job, policy: &'a Policy, due_at: Timestamp) -> Self {
        Self {
            id: job.id,
            queue: &job.queue,
            priority_rank: -i64::from(job.priority),
            is_retry: job.retry_state.counted_attempts > 0,
            due_at,
            first_due_at: job.due_at,
            binding: job.find_limit_binding(policy),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JobMutation {
    Retry,
    Delete,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct JobFilter {
    pub queue: Option<Name>,
    pub handler: Option<Name>,
    pub status: Option<Status>,
    pub schedule: Option<Name>,
    /// Applies only to buried jobs.
    pub error_type: Option<String>,
    /// Inclusive lower bound on `finished_at` for buried and cancelled jobs, else on `created_at`.
    pub from: Option<Timestamp>,
    /// Exclusive upper bound on the same time.
    pub to: Option<Timestamp>,
    /// Exclusive upper bound on the job id.
    pub before: Option<JobId>,
}

/// Formats the filter as the `selector` of an audit record.
impl fmt::Display for JobFilter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = [
            self.queue.as_ref().map(|queue| format!("queue={queue}")),
            self.status.map(|status| format!("status={}", status.as_str())),
            self.handler.as_ref().map(|handler| format!("handler={handler}")),
            self.error_type.as_ref().map(|error_type| format!("error_type={error_type}")),
            self.from.map(|from| format!("from={from}")),
            self.to.map(|to| format!("to={to}")),
        ];
        formatter.write_str(&Vec::from_iter(terms.into_iter().flatten()).join(" "))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Recovered")]
pub struct RecoveryResult {
    pub requeued: usize,
    pub buried: usize,
}
