//! The validated steps of a workflow.

use std::{num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::{Name, NewJob};

/// The jump target that ends the run, unless a step has this name.
pub(super) const END_STEP: &str = "end";

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", expecting = "`need` is \"all\", \"any\" or a number from 1")]
pub(super) enum Need {
    #[default]
    All,
    Any,
    #[serde(untagged)]
    Count(NonZeroU32),
}

impl Need {
    pub(super) fn get_required_count(self, size: u32) -> u32 {
        match self {
            Self::All => size,
            Self::Any => 1,
            Self::Count(count) => count.get(),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Budgets {
    pub(super) transitions: u64,
    pub(super) items: u32,
    pub(super) state_bytes: u64,
    pub(super) fan_out_bytes: u64,
    pub(super) child_runs: u32,
}

#[derive(Debug, Clone)]
pub(super) struct Step {
    pub(super) name: Option<Name>,
    pub(super) action: Action,
    /// The index of the next step, unless a result jumps. The step count denotes the end.
    pub(super) then: usize,
    pub(super) compensate: Option<Name>,
}

#[derive(Debug, Clone)]
pub(super) enum Action {
    FanOut(FanOutStep),
    WaitForSignal(WaitForSignalStep),
    Sleep(Duration),
    /// Jumps back to `to` while the state key in `condition` has the given truth value.
    Repeat {
        to: usize,
        condition: Option<(String, bool)>,
        max_iterations: Option<u32>,
    },
}

/// A step that runs one branch, a fixed list of them, or one per item of the state key `list_key`.
#[derive(Debug, Clone)]
pub(super) struct FanOutStep {
    pub(super) work: Work,
    pub(super) list_key: Option<String>,
    /// Whether the step has neither `list_key` nor `parallel`, so that its result is not a list.
    pub(super) is_single: bool,
    pub(super) with: Option<Vec<String>>,
    pub(super) need: Need,
    pub(super) into: Option<String>,
}

#[derive(Debug, Clone)]
pub(super) enum Work {
    /// Each branch's job, without a payload, and its compensation handler.
    Jobs(Vec<(NewJob, Option<Name>)>),
    Child {
        workflow: Name,
        detach: bool,
    },
    /// The items are the ids of existing runs to wait for.
    Watch,
}

#[derive(Debug, Clone)]
pub(super) struct WaitForSignalStep {
    pub(super) signals: Vec<Name>,
    pub(super) need: Need,
    pub(super) timeout: Option<Duration>,
    pub(super) on_timeout: Option<usize>,
    pub(super) on_reject: Option<usize>,
}

impl Step {
    /// Returns the index of the jump target `name`.
    pub(super) fn find_index(steps: &[Self], name: &str) -> Option<usize> {
        let named = steps.iter().position(|step| step.name.as_deref() == Some(name));
        named.or((name == END_STEP).then_some(steps.len()))
    }

    pub(super) fn has_compensation(&self) -> bool {
        self.compensate.is_some()
            || matches!(&self.action, Action::FanOut(FanOutStep { work: Work::Jobs(jobs), .. })
                if jobs.iter().any(|(_, compensation)| compensation.is_some()))
    }
}

impl FanOutStep {
    /// Whether the branch results are objects that are merged into the state.
    pub(super) fn is_merging_results(&self) -> bool {
        let is_detached = matches!(self.work, Work::Child { detach: true, .. });
        self.list_key.is_none() && self.into.is_none() && !is_detached
    }

    /// Returns the compensation handler of the single branch `index`.
    pub(super) fn get_compensation(&self, index: u32) -> Option<&Name> {
        if let Work::Jobs(jobs) = &self.work { jobs.get(index as usize)?.1.as_ref() } else { None }
    }

    /// Returns the handler or the workflow that all branches share, or `None` for a `parallel` step.
    pub(super) fn get_common_handler(&self) -> Option<&Name> {
        self.get_handler(0).filter(|_| self.is_single || self.list_key.is_some())
    }

    /// Returns the handler or the workflow of the branch `index`.
    pub(super) fn get_handler(&self, index: u32) -> Option<&Name> {
        match &self.work {
            Work::Jobs(jobs) => {
                jobs.get(index as usize).or(jobs.first()).map(|(job, _)| &job.handler)
            }
            Work::Child { workflow, .. } => Some(workflow),
            Work::Watch => None,
        }
    }
}

impl WaitForSignalStep {
    pub(super) const REJECTED: &str = "rejected";

    pub(super) fn get_required_count(&self) -> u32 {
        self.need.get_required_count(self.signals.len() as u32)
    }

    pub(super) fn can_be_rejected(signals: &[Name]) -> bool {
        let has_signal = |name: &str| signals.iter().any(|signal| **signal == *name);
        has_signal("approval") && !has_signal(Self::REJECTED)
    }

    /// Whether `signal` counts toward this wait, or rejects it.
    pub(super) fn accepts_signal(&self, signal: &Name) -> bool {
        self.signals.contains(signal)
            || **signal == *Self::REJECTED && Self::can_be_rejected(&self.signals)
    }

    /// Whether this wait can consume only one of the two signals.
    pub(super) fn is_exclusive_pair(&self, first: &Name, second: &Name) -> bool {
        let is_decision = |signal: &Name| ["approval", Self::REJECTED].contains(&&**signal);
        first == second
            || is_decision(first) && is_decision(second) && Self::can_be_rejected(&self.signals)
    }
}
