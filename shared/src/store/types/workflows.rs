//! Requests to start a workflow run, its artifacts, and a transaction's pending changes to runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use crate::model::{Artifacts, Invalid, Job, JobError, Json, Name, RunId, Settlement, Timestamp};
use crate::workflow::{Entry, Input, Plan, Run, StartBranches};

/// The `held_for` value of an inbox row whose workflow is not published. It is not a valid queue name.
pub(crate) const PARKED_QUEUE: &str = ",";
/// The retention period of a held row, so that a rolling deploy loses none.
pub(crate) const MAX_PARKED_DURATION: Duration = Duration::from_hours(24);

pub struct NewRun {
    pub plan: Arc<Plan>,
    pub payload: Json,
    pub idempotency_key: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct RunReceipt {
    pub id: RunId,
    /// The idempotency key already existed, and `id` is the run that owns it.
    pub deduplicated: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[schemars(rename = "Kind")]
pub enum ArtifactKind {
    Json,
    Text,
    Base64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Artifact {
    pub key: Name,
    pub kind: ArtifactKind,
    pub bytes: i64,
    pub stored_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Box<RawValue>>,
}

impl Artifact {
    pub fn into_content(self) -> Option<ArtifactContent> {
        Some(ArtifactContent { kind: self.kind, json: self.content? })
    }
}

#[derive(Debug, Clone)]
pub struct ArtifactContent {
    pub(crate) kind: ArtifactKind,
    /// A JSON string if `kind` is `Text` or `Base64`.
    pub(crate) json: Box<RawValue>,
}

impl From<Json> for ArtifactContent {
    fn from(json: Json) -> Self {
        let is_text = serde_json::from_str::<String>(json.as_str()).is_ok();
        let kind = if is_text { ArtifactKind::Text } else { ArtifactKind::Json };
        Self { kind, json: json.as_raw().to_owned() }
    }
}

impl ArtifactContent {
    pub const MAX_BYTES: usize = Json::MAX_BYTES;

    pub fn from_file_bytes(bytes: &[u8]) -> Result<Self, Invalid> {
        let (kind, text) = match str::from_utf8(bytes) {
            _ if bytes.len() > Self::MAX_BYTES => {
                return Err(Invalid("an artifact is over the limit of 8 MiB".into()));
            }
            // JSON would escape each control character as six bytes.
            Ok(text) if !text.contains(|char: char| char < ' ' && !char.is_whitespace()) => {
                (ArtifactKind::Text, text.into())
            }
            _ => (ArtifactKind::Base64, BASE64_STANDARD.encode(bytes)),
        };
        Ok(Self { kind, json: to_raw_value(&text).expect("a string serializes to JSON") })
    }

    /// Decodes the content to its original bytes.
    pub fn to_bytes(&self) -> Vec<u8> {
        let parse_text = || serde_json::from_str::<String>(self.json.get()).unwrap_or_default();
        match self.kind {
            ArtifactKind::Json => self.json.get().into(),
            ArtifactKind::Text => parse_text().into(),
            ArtifactKind::Base64 => BASE64_STANDARD.decode(parse_text()).unwrap_or_default(),
        }
    }
}

#[derive(Default)]
pub(crate) struct WorkflowChanges {
    /// The value is `None` if the run is missing or corrupt.
    pub(crate) locked_runs: BTreeMap<RunId, Option<(Run, Arc<Plan>)>>,
    pub(crate) pending_inputs: Vec<(RunId, Input, Artifacts)>,
    pub(crate) pending_starts: Vec<(RunId, StartBranches)>,
    /// Each item has a run id, a step execution id, and the indexes of the branches to stop.
    pub(crate) pending_stops: Vec<(RunId, u32, Vec<u32>)>,
    /// Runs that may have a transition to apply.
    pub(crate) runnable_runs: BTreeSet<RunId>,
    /// Runs whose rows must be written.
    pub(crate) modified_runs: BTreeSet<RunId>,
    /// Unwritten timeline entries, by primary key.
    pub(crate) new_entries: BTreeMap<i64, Entry>,
    pub(crate) stored_plan_hashes: BTreeSet<String>,
    /// The approximate number of bytes that transitions have read and produced.
    pub(crate) processed_bytes: u64,
    /// The creation time of the oldest inbox row that may be a signal. A later signal timeout is
    /// postponed until that row is processed.
    pub(crate) signal_watermark: Option<Timestamp>,
}

impl WorkflowChanges {
    pub(crate) fn is_empty(&self) -> bool {
        self.pending_inputs.is_empty() && self.modified_runs.is_empty()
    }

    pub(crate) fn has_pending_effects(&self) -> bool {
        self.pending_starts.len() + self.pending_stops.len() + self.pending_inputs.len() > 0
    }

    pub(crate) fn get_locked_run(&self, run_id: RunId) -> Option<&(Run, Arc<Plan>)> {
        self.locked_runs.get(&run_id)?.as_ref()
    }

    pub(crate) fn push_input(&mut self, run_id: RunId, input: Input) {
        self.pending_inputs.push((run_id, input, Artifacts::new()));
    }

    /// Queues a failed branch result for the run of `job`, if `job` is a workflow step.
    pub(crate) fn record_job_failure(&mut self, job: &Job, build_error: impl FnOnce() -> JobError) {
        if let Some(branch) = job.get_branch() {
            let outcome = Err(build_error());
            self.push_input(branch.run, Input::Ended { branch, outcome, seconds: None });
        }
    }

    /// Queues the attempt's result for the job's run, if the job is a workflow step.
    pub(crate) fn record_job_completion(&mut self, settlement: &Settlement) {
        let Some(branch) = settlement.job.get_branch() else { return };
        let Some(attempt) = &settlement.attempt else { return };
        let details = settlement.get_details();
        // A completed job has an error if its result is unusable, which fails the step.
        let outcome = match details.and_then(|details| details.error.as_ref()) {
            Some(error) => Err(error.to_truncated()),
            None => Ok(details.and_then(|details| details.result.clone())),
        };
        let artifacts = details.map(|details| details.artifacts.clone()).unwrap_or_default();
        let seconds = Some(attempt.finished.duration_since(attempt.started).as_secs_f64());
        let input = Input::Ended { branch, outcome, seconds };
        self.pending_inputs.push((branch.run, input, artifacts));
    }
}
