//! The representations of runs and steps in the API and on the command line.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::step::{Action, FanOutStep, Step, Work};
use crate::model::{JobError, Name, RunId, Span, Timestamp, impl_variant_text};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[derive(strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum RunStatus {
    Running,
    Paused,
    WaitingForSignal,
    WaitingForWorkflows,
    Completed,
    Failed,
    Cancelled,
}

impl_variant_text!(RunStatus, "a run's status");

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RunSummary {
    pub id: RunId,
    pub workflow: Name,
    pub status: RunStatus,
    /// Changes when the run is paused, resumed, retried or rewound, when it ends, and when a wait
    /// for signals opens or closes.
    pub revision: u32,
    /// The current step's index, from 0. Equals `step_count` after the run completes.
    pub step: usize,
    pub step_name: Option<String>,
    pub step_count: usize,
    pub version: String,
    pub hash: String,
    pub waiting_for: Option<Wait>,
    pub error: Option<JobError>,
    pub compensated: bool,
    /// Signals that no wait has consumed.
    pub signals: Vec<Name>,
    pub parent: Option<RunId>,
    pub created_at: Timestamp,
    pub deadline: Option<Timestamp>,
    /// When the run had no more branches to stop or compensations to run.
    pub finished_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Wait {
    Signals {
        /// The id that an answer passes as `wait`.
        id: u32,
        signals: Vec<Name>,
        need: u32,
        until: Option<Timestamp>,
    },
    Sleep {
        until: Option<Timestamp>,
    },
    Jobs {
        succeeded: u32,
        failed: u32,
        need: u32,
        total: u32,
    },
    Workflows {
        succeeded: u32,
        failed: u32,
        need: u32,
        total: u32,
    },
    Compensation {
        handler: Name,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct StepView {
    pub name: String,
    /// A description of the step's action.
    pub does: String,
    /// Whether the run has completed the step.
    pub completed: bool,
}

impl Step {
    pub(super) fn to_view(&self) -> StepView {
        let describe_work = |fan_out: &FanOutStep| match &fan_out.work {
            Work::Jobs(jobs) => {
                Vec::from_iter(jobs.iter().map(|(job, _)| &*job.handler)).join(", ")
            }
            Work::Child { workflow, .. } => format!("workflow {workflow}"),
            Work::Watch => "wait for the run".into(),
        };
        let does = match &self.action {
            Action::FanOut(fan_out @ FanOutStep { list_key: Some(key), .. }) => {
                format!("{} for each of {key}", describe_work(fan_out))
            }
            Action::FanOut(fan_out) => describe_work(fan_out),
            Action::WaitForSignal(wait_step) => {
                format!("wait for {}", wait_step.signals.join(", "))
            }
            Action::Sleep(duration) => format!("sleep {}", Span(*duration)),
            Action::Repeat { to, .. } => format!("repeat from step {to}"),
        };
        let name = self.name.as_deref().unwrap_or(&does).to_owned();
        StepView { name, does, completed: false }
    }
}
