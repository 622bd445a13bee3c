//! The stored record of a workflow run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::fan_out_state::{FanOutState, Indexes};
use super::state::State;
use super::step::{Action, WaitForSignalStep, Work};
use super::timeline::DataRef;
use super::{Effect, Entry, Origin, Plan, RunStatus, RunSummary, StepView, TimelineEvent, Wait};
use crate::model::{Branch, Invalid, JobError, Json, Name, RunId, Timestamp};

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Run {
    pub id: RunId,
    /// The hash of the run's plan.
    pub hash: String,
    pub origin: Option<Origin>,
    pub(super) created_at: Timestamp,
    /// When the run had no more branches to stop or compensations to run.
    pub ended_at: Option<Timestamp>,
    pub(super) deadline: Option<Timestamp>,
    pub(super) step: usize,
    pub(super) phase: Phase,
    /// The indexes of the completed steps, for display.
    #[serde(rename = "passed")]
    pub(super) completed_steps: Indexes,
    pub(super) paused: bool,
    /// Completed, failed or cancelled.
    #[serde(rename = "fate")]
    pub(super) final_status: Option<RunStatus>,
    pub(super) error: Option<JobError>,
    /// The number of timeline entries, which is also the id of the last one.
    pub entries: u32,
    pub state: DataRef,
    pub(super) transitions: u64,
    pub(super) children: u32,
    /// The number of consecutive iterations of each `repeat` step.
    pub(super) loops: BTreeMap<usize, u32>,
    /// Signals that no wait has consumed, oldest first.
    #[serde(rename = "mailbox")]
    pub(super) buffered_signals: Vec<BufferedSignal>,
    /// The pending compensations, oldest first.
    #[serde(rename = "undo")]
    pub(super) compensations: Vec<Compensation>,
    pub(super) compensated: bool,
    /// The branches of other runs that wait for this run to end.
    pub(super) watchers: Vec<Branch>,
    // An export's checksum covers the serialized run, so the fields below are omitted when unset.
    /// See [`RunSummary::revision`](super::RunSummary::revision).
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) revision: u32,
    /// Whether a wait has ended, for any reason.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) has_waited: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) previous_wait: Option<CompletedWait>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Phase {
    #[default]
    #[serde(rename = "ahead")]
    NotStarted,
    #[serde(rename = "fanning")]
    FanOut(Box<FanOutState>),
    /// Waiting for signals, or for a sleep to end.
    Waiting {
        #[serde(rename = "began")]
        started_at: Timestamp,
        until: Option<Timestamp>,
        /// The id of the step's `step_started` entry.
        #[serde(skip_serializing_if = "Option::is_none")]
        id: Option<u32>,
    },
    /// The last of [`Run::compensations`] is running.
    #[serde(rename = "undoing")]
    Compensating {
        #[serde(rename = "ticket")]
        step_execution_id: u32,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct BufferedSignal {
    pub(super) signal: Name,
    pub(super) at: Timestamp,
    pub(super) data: DataRef,
    /// The principal, if the signal is an [`Answer`](super::Answer).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) answered_by: Option<String>,
}

/// A pending compensation of `step`, or the workflow's `on_cancel` if `step` is `None`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Compensation {
    pub(super) handler: Name,
    pub(super) step: Option<usize>,
    pub(super) state: DataRef,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct OpenWait<'a> {
    pub(super) id: u32,
    pub(super) step: usize,
    pub(super) wait_step: &'a WaitForSignalStep,
    pub(super) started_at: Timestamp,
    pub(super) timeout_at: Option<Timestamp>,
}

/// The latest wait that was ended by a signal, an answer or a timeout.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct CompletedWait {
    pub(super) id: u32,
    pub(super) step: usize,
    pub(super) completed_at: Timestamp,
    /// [`Run::entries`] after it completed.
    pub(super) entry_count: u32,
    pub(super) answered_by: Option<String>,
}

impl Run {
    /// Checks that `payload` is a valid initial state.
    pub fn validate_payload(payload: &Json) -> Result<(), Invalid> {
        State::from_json(payload, "a workflow's payload").map(drop).map_err(Invalid)
    }

    pub fn start_run(
        id: RunId,
        plan: &Plan,
        state: Json,
        origin: Option<Origin>,
        now: Timestamp,
    ) -> (Self, Effect) {
        let entry =
            Entry { data: Some(state), ..Entry::new(1, now, TimelineEvent::WorkflowStarted, None) };
        let parent = origin.filter(|origin| !origin.detached).map(|origin| origin.branch);
        let run = Self {
            id,
            hash: plan.hash().into(),
            origin,
            created_at: now,
            deadline: plan.get_definition().deadline.map(|span| now + span.0),
            entries: 1,
            state: DataRef::from_entry(&entry),
            watchers: Vec::from_iter(parent),
            ..Self::default()
        };
        (run, Effect::Record(entry))
    }

    pub fn get_status(&self, plan: &Plan) -> RunStatus {
        match (&self.phase, plan.get_action(self.step)) {
            _ if let Some(final_status) = self.final_status => final_status,
            _ if self.paused => RunStatus::Paused,
            (Phase::Waiting { .. }, Some(Action::WaitForSignal(_))) => RunStatus::WaitingForSignal,
            (Phase::FanOut(_), Some(Action::FanOut(fan_out)))
                if matches!(fan_out.work, Work::Watch | Work::Child { detach: false, .. }) =>
            {
                RunStatus::WaitingForWorkflows
            }
            _ => RunStatus::Running,
        }
    }

    /// Whether an imported run is consistent with its `plan` and its timeline `entries`.
    pub fn is_consistent(&self, plan: &Plan, entries: &[Entry]) -> bool {
        let is_phase_valid = match (&self.phase, plan.get_action(self.step)) {
            (Phase::NotStarted, _) => self.step <= plan.steps.len(),
            (Phase::FanOut(branches), Some(Action::FanOut(_))) => branches.is_consistent(),
            (Phase::Waiting { .. }, Some(Action::WaitForSignal(_) | Action::Sleep(_))) => true,
            (Phase::Compensating { .. }, _) => {
                self.final_status.is_some() && !self.compensations.is_empty()
            }
            _ => false,
        };
        is_phase_valid
            && self.hash == plan.hash()
            && entries.iter().map(|entry| entry.id).eq(1..=self.entries)
            && entries.iter().any(|entry| entry.id == self.state.entry && entry.data.is_some())
    }

    /// Lists the ids of the runs that `state` references.
    pub fn list_referenced_runs(plan: &Plan, state: &Json) -> Vec<RunId> {
        let Ok(state) = State::from_json(state, "") else { return Vec::new() };
        let keys = plan.list_run_id_keys();
        keys.into_iter().flat_map(|key| state.get_run_ids(key).unwrap_or_default()).collect()
    }

    /// Makes a copied run reference the copies of other runs, and no job. `get_copy_id` returns
    /// `None` for a run that was not copied; with `is_strict`, that id becomes null in the state.
    /// `root_plan` is the plan of the topmost copied ancestor.
    pub fn remap_run_ids(
        &mut self,
        (plan, root_plan): (&Plan, &Plan),
        entries: &mut [Entry],
        get_copy_id: impl Fn(RunId) -> Option<RunId>,
        is_strict: bool,
    ) {
        let remap_branch =
            |branch: Branch| Some(Branch { run: get_copy_id(branch.run)?, ..branch });
        self.id = get_copy_id(self.id).unwrap_or(self.id);
        self.origin = self
            .origin
            .and_then(|origin| Some(Origin { branch: remap_branch(origin.branch)?, ..origin }));
        self.watchers = self.watchers.iter().copied().filter_map(remap_branch).collect();
        let remap_json = |text: &str| {
            let remap_id = |id| get_copy_id(id).or((!is_strict).then_some(id));
            let remap_list =
                |ids: Vec<RunId>| Json::from_value(&Vec::from_iter(ids.into_iter().map(remap_id)));
            let remap_single =
                || serde_json::from_str(text).map(|id| Json::from_value(&remap_id(id)));
            serde_json::from_str(text).map(remap_list).or_else(|_| remap_single()).ok()?.ok()
        };
        let is_detached =
            |step| matches!(plan.get_work(step), Some(Work::Child { detach: true, .. }));
        let keys = root_plan.list_run_id_keys();
        for entry in entries {
            entry.jobs.clear();
            entry.runs.retain_mut(|(_, id)| {
                get_copy_id(RunId(*id)).map(|copy_id| *id = copy_id.0).is_some()
            });
            let Some(data) = &entry.data else { continue };
            let new_data = if entry.has_state() && !keys.is_empty() {
                State::from_json(data, "").ok().and_then(|state| {
                    let value = |key| Some((key, remap_json(state.0.get(key)?.get())?));
                    let values: Vec<_> = keys.iter().copied().filter_map(value).collect();
                    let mut state = state.clone();
                    state.0.extend(values.iter().map(|(key, ids)| (key.to_string(), ids.as_raw())));
                    Json::from_value(&state).ok()
                })
            } else if entry.event == TimelineEvent::BranchCompleted
                && entry.step.is_some_and(is_detached)
            {
                remap_json(data.as_str())
            } else {
                None
            };
            entry.data = new_data.or(entry.data.take());
        }
    }

    /// A wait's id is that of its `step_started` entry. A wait that was stored without one uses the
    /// id of the state's entry, which is constant during the wait and is never another wait's id.
    pub(super) fn resolve_wait_id(&self, stored_id: Option<u32>) -> u32 {
        stored_id.unwrap_or(self.state.entry)
    }

    pub(super) fn get_open_wait<'a>(&self, plan: &'a Plan) -> Option<OpenWait<'a>> {
        let (&Phase::Waiting { started_at, until, id }, None) = (&self.phase, self.final_status)
        else {
            return None;
        };
        Some(OpenWait {
            id: self.resolve_wait_id(id),
            step: self.step,
            wait_step: plan.get_wait_step(self.step)?,
            started_at,
            timeout_at: until,
        })
    }

    /// The principal of the latest buffered answer to `wait`.
    pub(super) fn get_answering_principal(&self, wait: OpenWait) -> Option<String> {
        let buffered = self.buffered_signals.iter().rev();
        let mut accepted =
            buffered.filter(|buffered| wait.wait_step.accepts_signal(&buffered.signal));
        accepted.find_map(|buffered| buffered.answered_by.clone())
    }

    fn describe_wait(&self, plan: &Plan) -> Option<Wait> {
        Some(match (&self.phase, plan.get_action(self.step)) {
            _ if self.ended_at.is_some() => return None,
            (Phase::Compensating { .. }, _) => {
                Wait::Compensation { handler: self.compensations.last()?.handler.clone() }
            }
            (&Phase::Waiting { until, id, .. }, Some(Action::WaitForSignal(wait_step))) => {
                let (id, need) = (self.resolve_wait_id(id), wait_step.get_required_count());
                Wait::Signals { id, signals: wait_step.signals.clone(), need, until }
            }
            (&Phase::Waiting { until, .. }, _) => Wait::Sleep { until },
            (Phase::FanOut(branches), Some(Action::FanOut(fan_out))) => {
                let (succeeded, failed, need, total) =
                    (branches.succeeded, branches.failed.len(), branches.need, branches.size);
                match fan_out.work {
                    Work::Jobs(_) => Wait::Jobs { succeeded, failed, need, total },
                    _ => Wait::Workflows { succeeded, failed, need, total },
                }
            }
            _ => return None,
        })
    }

    pub fn list_step_views(&self, plan: &Plan) -> Vec<StepView> {
        let views = (0..).zip(plan.list_step_views());
        views
            .map(|(step, view)| StepView { completed: self.completed_steps.contains(step), ..view })
            .collect()
    }

    pub fn build_summary(&self, plan: &Plan) -> RunSummary {
        RunSummary {
            id: self.id,
            workflow: plan.get_name().clone(),
            status: self.get_status(plan),
            revision: self.revision,
            step: self.step,
            step_name: plan.steps.get(self.step).map(|step| step.to_view().name),
            step_count: plan.steps.len(),
            version: plan.get_version(),
            hash: self.hash.clone(),
            waiting_for: self.describe_wait(plan),
            error: self.error.clone(),
            compensated: self.compensated,
            signals: self.buffered_signals.iter().map(|buffered| buffered.signal.clone()).collect(),
            parent: self.origin.map(|origin| origin.branch.run),
            created_at: self.created_at,
            deadline: self.deadline,
            finished_at: self.ended_at,
        }
    }
}
