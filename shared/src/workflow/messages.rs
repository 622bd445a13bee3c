//! The inputs and effects of a run, and the timeline reads that it requests.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

use super::{Entry, timeline::DataRef};
use crate::model::{Branch, JobError, Json, Name, NewJob, RunId, Timestamp};

/// The result of a transition. An error fails the run.
pub(super) type StepResult<T = ()> = Result<T, JobError>;

#[derive(Debug, Clone)]
pub enum Input {
    /// A branch's job or run has ended, with a result or an error.
    Ended {
        branch: Branch,
        outcome: Result<Option<Json>, JobError>,
        seconds: Option<f64>,
    },
    /// With `at`, the time of an inbox row, a failed run buffers the signal too, because the sender
    /// cannot receive a rejection.
    Signal {
        name: Name,
        data: Json,
        at: Option<Timestamp>,
    },
    Answer(Answer),
    /// Applies the input only if the run is still at this revision.
    IfRevision(u32, Box<Self>),
    Pause,
    Resume,
    /// The branch is set if the input results from a retry of that branch's job or run.
    Retry(Option<Branch>),
    Cancel,
    /// Rewinds to the entry of a completed step, with the data for
    /// [`Run::build_results_request`](super::Run::build_results_request).
    Rewind(Box<Entry>, ReadResult),
    /// Makes another run's branch wait for this run to end.
    Watch(Branch),
    /// The parent resumes this child, and waits for it to end.
    Reattach(Branch),
    /// The parent cancels this child, and waits for it to end.
    CancelChild(Branch),
    /// The run was created by a fork or a replay.
    Copied {
        source: RunId,
        is_fork: bool,
    },
    /// Applies the next transition, with the data for
    /// [`Run::build_read_request`](super::Run::build_read_request).
    Proceed(ReadResult),
}

impl Input {
    pub(super) fn take_read_result(&mut self) -> ReadResult {
        match self {
            Self::Rewind(_, data) | Self::Proceed(data) => std::mem::take(data),
            Self::IfRevision(_, input) => input.take_read_result(),
            _ => ReadResult::default(),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Answer {
    pub signal: Name,
    pub data: Json,
    /// If `None`, the answer targets the open wait, or the first wait if the run has not reached
    /// one.
    pub wait_id: Option<u32>,
    pub principal: String,
    /// [`Run::entries`](super::Run::entries) when the request first read the run, before it acquired the run's lock.
    pub observed_entry_count: u32,
}

/// The reason that an input changed nothing. The text follows a subject such as "run 7".
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InputRejection(pub String);

#[derive(Debug, Clone)]
pub enum Effect {
    Record(Entry),
    StartBranches(StartBranches),
    /// Requests that these branches' jobs or runs stop. Each still produces an [`Input::Ended`].
    Stop {
        step_execution_id: u32,
        indexes: Vec<u32>,
    },
    Send(RunId, Input),
}

/// Starts branches, and records `entry` with their ids.
#[derive(Debug, Clone)]
pub struct StartBranches {
    pub entry: Entry,
    pub tasks: Vec<(Branch, Task)>,
    /// Whether some branches were started before, in which case their jobs or runs should be
    /// reused.
    pub is_retry: bool,
}

#[derive(Debug, Clone)]
pub enum Task {
    Job(Box<NewJob>),
    /// A detached child's branch ends when the child starts, with the child's id as its result.
    Child {
        workflow: Name,
        state: Json,
        origin: Origin,
    },
}

/// The step that started a child run.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Origin {
    pub branch: Branch,
    pub detached: bool,
    /// The number of runs that the child may start: its share of the parent's budget.
    #[serde(rename = "allowance")]
    pub child_budget: u32,
}

/// The timeline data that the next transition needs.
#[derive(Debug, Clone, Default)]
pub struct ReadRequest {
    pub entries: Vec<u32>,
    /// The range of entries from which to read the results of completed branches.
    pub results: Range<u32>,
    /// The approximate size of the requested data.
    pub bytes: u64,
    /// The maximum number of branches that the transition may start.
    pub max_branches: u64,
}

/// The data that a [`ReadRequest`] specifies.
#[derive(Debug, Clone, Default)]
pub struct ReadResult {
    pub entries: BTreeMap<u32, Json>,
    pub results: BTreeMap<u32, Json>,
}

impl ReadResult {
    pub(super) fn get_data(&self, data_ref: DataRef) -> Result<&Json, JobError> {
        let data = self.entries.get(&data_ref.entry);
        data.ok_or_else(|| build_corruption_error("a timeline entry is missing"))
    }
}

pub(super) fn build_corruption_error(cause: impl Into<String>) -> JobError {
    JobError::new("undecodable", cause)
}
