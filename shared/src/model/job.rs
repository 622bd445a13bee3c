//! Claimed jobs, their status, and the overrides and retry state that are stored with them.

use std::{borrow::Cow, num::NonZeroU32, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    Branch, ClaimNumber, JobId, Json, Name, Permit, Settings, Timestamp, impl_variant_text,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[derive(strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    Pending,
    Processing,
    Failed,
    Completed,
    Buried,
    Cancelled,
}

impl_variant_text!(Status, "a status");

impl Status {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Completed | Self::Buried | Self::Cancelled)
    }
}

/// The settings that a job overrides, and its keys.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "store", derive(schemars::JsonSchema), schemars(rename = "Own"))]
pub struct JobOverrides {
    #[serde(flatten)]
    pub settings: Settings,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unique_key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hook_for: Option<JobId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workflow: Option<Branch>,
    /// The stored settings could not be decoded, so every field except `workflow` is unknown.
    #[serde(skip)]
    pub is_corrupt: bool,
}

/// A claimed job.
#[derive(Debug, Clone)]
pub struct Job {
    pub id: JobId,
    pub claim: ClaimNumber,
    pub claimed_at: Timestamp,
    /// The job's first due time.
    pub due_at: Timestamp,
    pub handler: Name,
    pub queue: Name,
    pub priority: i16,
    pub payload: Json,
    pub retry_state: RetryState,
    /// Set only while the job has never started.
    pub expires_at: Option<Timestamp>,
    pub overrides: Option<Box<JobOverrides>>,
    pub progress: Option<Json>,
    pub permit: Option<Arc<Permit>>,
    /// The size of the data that [`Job::to_unloaded`] omitted. If it is nonzero, `payload` and
    /// `progress` are placeholders, and the job must be claimed again before it can start.
    pub unloaded_bytes: usize,
}

impl Job {
    /// Returns the number of the next or running attempt, starting at 1.
    pub fn get_attempt_number(&self) -> u32 {
        self.retry_state.attempts + 1
    }

    pub fn resolve_settings<'a>(&self, handler_settings: &'a Settings) -> Cow<'a, Settings> {
        self.overrides.as_ref().map_or(Cow::Borrowed(handler_settings), |overrides| {
            Cow::Owned(overrides.settings.with_fallback(handler_settings))
        })
    }

    /// Returns `None` unless the job belongs to a workflow run.
    pub fn get_branch(&self) -> Option<Branch> {
        self.overrides.as_ref()?.workflow
    }

    pub fn get_unique_key(&self) -> Option<&str> {
        self.overrides.as_ref()?.unique_key.as_deref()
    }

    /// Returns the marker that must be stored before this job starts, if one is required.
    ///
    /// With `has_short_jobs`, the commit would dominate the job's run time. A job that was lost only
    /// once then starts without a marker, and a second loss sets `requires_marker`.
    pub fn get_start_marker(
        &self,
        handler_settings: &Settings,
        has_short_jobs: bool,
    ) -> Option<StartMarker> {
        let RetryState { recoveries, requires_marker, .. } = self.retry_state;
        if handler_settings.is_at_most_once() {
            Some(StartMarker::AtMostOnce)
        } else {
            let is_required = requires_marker || recoveries > u32::from(has_short_jobs);
            is_required.then_some(StartMarker::Recovered)
        }
    }

    /// Approximates both the job's memory use and the length of its protocol message.
    pub fn estimate_bytes(&self) -> usize {
        128 + self.handler.len() + self.queue.len() + self.count_data_bytes()
    }

    fn count_data_bytes(&self) -> usize {
        let progress = self.progress.as_ref().map_or(0, |progress| progress.as_str().len());
        self.payload.as_str().len() + progress
    }

    /// Returns a copy without `payload` and `progress`, which no settlement needs.
    pub fn to_unloaded(&self) -> Self {
        Self {
            handler: self.handler.clone(),
            queue: self.queue.clone(),
            payload: Json::default(),
            overrides: self.overrides.clone(),
            progress: None,
            permit: self.permit.clone(),
            unloaded_bytes: self.count_data_bytes(),
            ..*self
        }
    }
}

/// Attempt counters and retry flags, stored as JSON in `jobs.tally`. The column stays NULL if the
/// first attempt completes without a start marker.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RetryState {
    /// The number of recorded attempts, of any outcome.
    pub attempts: u32,
    /// Attempts that count toward `max_attempts`.
    #[serde(rename = "spent")]
    pub counted_attempts: u32,
    /// The first loss of the job's supervisor, plus each later loss with a start marker.
    pub recoveries: u32,
    /// The job was lost more than once, so it never starts without a start marker.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub requires_marker: bool,
    /// The number of retries by an operator.
    pub redrives: u32,
    /// A worker died while the job may have been running. The job reruns alone in a worker, so that
    /// a second crash can be attributed to it.
    #[serde(rename = "alone")]
    pub requires_isolation: bool,
    /// A worker died while running this job among others. The job reruns in an isolation worker
    /// with at most this many jobs, so each further crash halves the suspects.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cohort_size: Option<NonZeroU32>,
    #[serde(rename = "begun")]
    pub start_marker: Option<StartMarker>,
    /// When the job was first deferred because a pool lacked its handler.
    #[serde(rename = "put_off_at")]
    pub deferred_at: Option<Timestamp>,
}

impl RetryState {
    /// Returns the maximum number of jobs in this job's worker, itself included, if the job is
    /// suspected of crashing workers.
    pub fn get_isolation_limit(&self) -> Option<usize> {
        let cohort_size = self.cohort_size.map(|size| size.get() as usize);
        if self.requires_isolation { Some(1) } else { cohort_size }
    }
}

/// Stored before a job starts if recovery must distinguish a started job from a claimed one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartMarker {
    AtMostOnce,
    Recovered,
}
