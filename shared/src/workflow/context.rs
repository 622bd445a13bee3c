//! The changes to a run that inputs and transitions have in common.

use std::fmt::Display;

use super::messages::{StepResult, build_corruption_error};
use super::run::{BufferedSignal, Compensation, Phase};
use super::state::State;
use super::step::{Action, FanOutStep, Step, Work};
use super::timeline::DataRef;
use super::{Effect, Entry, InputRejection, Plan, ReadResult, Run, RunStatus, TimelineEvent};
use crate::model::{JobError, Json, Name, Timestamp};

const MAX_BUFFERED_SIGNALS: usize = 1000;

pub(super) struct TransitionContext<'a> {
    pub(super) run: &'a mut Run,
    pub(super) plan: &'a Plan,
    pub(super) now: Timestamp,
    /// The timeline data that came with the input.
    pub(super) data: &'a ReadResult,
    pub(super) effects: Vec<Effect>,
}

pub(super) fn build_budget_error(name: &str, usage: String, limit: impl Display) -> JobError {
    JobError::new(name, format!("{usage}, which is over the workflow's `{name}` of {limit}"))
}

impl<'a> TransitionContext<'a> {
    pub(super) fn get_state_json(&self) -> StepResult<&'a Json> {
        self.data.get_data(self.run.state)
    }

    pub(super) fn get_state(&self) -> StepResult<State<'a>> {
        State::from_json(self.get_state_json()?, "the state").map_err(build_corruption_error)
    }

    /// Allocates the run's next timeline entry, for the current step.
    pub(super) fn create_entry(&mut self, event: TimelineEvent) -> Entry {
        self.run.entries += 1;
        let step = (self.run.step < self.plan.steps.len()).then_some(self.run.step);
        Entry::new(self.run.entries, self.now, event, step)
    }

    pub(super) fn record_event(
        &mut self,
        event: TimelineEvent,
        set_fields: impl FnOnce(&mut Entry),
    ) -> DataRef {
        let mut entry = self.create_entry(event);
        set_fields(&mut entry);
        let data_ref = DataRef::from_entry(&entry);
        self.effects.push(Effect::Record(entry));
        data_ref
    }

    pub(super) fn reject_for_status<T>(&self, status: &str) -> Result<T, InputRejection> {
        Err(InputRejection(format!("is {}, and must be {status}", self.run.get_status(self.plan))))
    }

    pub(super) fn fail_run(&mut self, error: JobError) {
        let error = error.to_truncated();
        self.record_event(TimelineEvent::WorkflowFailed, |entry| entry.error = Some(error.clone()));
        (self.run.final_status, self.run.error) = (Some(RunStatus::Failed), Some(error));
        if self.plan.get_definition().compensate_on_failure == Some(true) {
            self.abort_step()
        } else {
            self.stop_branches()
        }
    }

    /// Stops the step permanently. Failed children are stopped too, because they have their own
    /// compensations and must not be retried.
    pub(super) fn abort_step(&mut self) {
        if let Phase::FanOut(branches) = &mut self.run.phase
            && let Some(Work::Child { detach: false, .. }) = self.plan.get_work(self.run.step)
        {
            branches.active.append(&mut branches.failed);
        }
        self.stop_branches();
    }

    /// Requests that every active branch stop.
    pub(super) fn stop_branches(&mut self) {
        let work = self.plan.get_work(self.run.step);
        let (step_execution_id, indexes) = match &mut self.run.phase {
            Phase::FanOut(branches) if !matches!(work, Some(Work::Watch)) => {
                let stopping = std::mem::replace(&mut branches.stopping, branches.active.clone());
                let indexes = branches.active.iter().filter(|index| !stopping.contains(*index));
                (branches.step_execution_id, indexes.collect())
            }
            Phase::Compensating { step_execution_id } => (*step_execution_id, vec![0]),
            _ => return,
        };
        self.effects
            .extend((!indexes.is_empty()).then_some(Effect::Stop { step_execution_id, indexes }));
    }

    pub(super) fn buffer_signal(
        &mut self,
        signal: Name,
        data: Json,
        at: Option<Timestamp>,
        answered_by: Option<String>,
    ) -> Result<(), InputRejection> {
        let is_retryable =
            self.run.final_status == Some(RunStatus::Failed) && !self.run.compensated;
        if self.run.final_status.is_some() && !(at.is_some() && is_retryable) {
            return self.reject_for_status("running, paused or waiting");
        } else if self.run.buffered_signals.len() >= MAX_BUFFERED_SIGNALS
            && !self.is_awaiting_signal(&signal)
        {
            let message =
                format!("holds {MAX_BUFFERED_SIGNALS} unconsumed signals, which is the limit");
            return Err(InputRejection(message));
        }
        let data = self.record_event(TimelineEvent::SignalReceived, |entry| {
            (entry.signal, entry.data) = (Some(signal.clone()), Some(data));
        });
        let at = at.unwrap_or(self.now);
        self.run.buffered_signals.push(BufferedSignal { signal, at, data, answered_by });
        Ok(())
    }

    /// Whether the current step accepts `signal`, and none of that name is buffered.
    fn is_awaiting_signal(&self, signal: &Name) -> bool {
        let wait_step = self.plan.get_wait_step(self.run.step);
        wait_step.is_some_and(|wait_step| wait_step.accepts_signal(signal))
            && self.run.buffered_signals.iter().all(|buffered| buffered.signal != *signal)
    }

    pub(super) fn check_state_size(&self, bytes: u64) -> StepResult {
        let limit = self.plan.budgets.state_bytes;
        if bytes > limit {
            let usage = format!("the state takes {bytes} bytes");
            return Err(build_budget_error("max_state_bytes", usage, limit));
        }
        Ok(())
    }

    pub(super) fn serialize_state(&self, state: &State) -> StepResult<Json> {
        let build_error = |error: &dyn Display| {
            JobError::new("invalid_result", format!("the state is refused: {error}"))
        };
        let text = serde_json::value::to_raw_value(state).map_err(|error| build_error(&error))?;
        self.check_state_size(text.get().len() as u64)?;
        text.try_into().map_err(|error| build_error(&error))
    }

    /// Completes the current step with `state`. Registers its compensations, unless it is a wait or
    /// a repeat that jumps.
    pub(super) fn complete_step(&mut self, state: Json, jump: Option<usize>) -> StepResult {
        let plan = self.plan;
        let step = plan.steps.get(self.run.step);
        let step = step.ok_or_else(|| build_corruption_error("the step index is out of range"))?;
        let started_at = match &self.run.phase {
            Phase::FanOut(branches) => branches.started_at,
            Phase::Waiting { started_at, .. } => *started_at,
            _ => self.now,
        };
        let next = jump.unwrap_or(step.then);
        let seconds = self.now.duration_since(started_at).as_secs_f64();
        let handler = plan.get_fan_out_step(self.run.step).and_then(FanOutStep::get_common_handler);
        self.run.state = self.record_event(TimelineEvent::StepCompleted, |entry| {
            entry.handler = handler.cloned();
            (entry.next, entry.seconds, entry.data) = (Some(next), Some(seconds), Some(state));
        });
        if jump.is_none() || matches!(step.action, Action::FanOut(_)) {
            self.register_compensations(step, self.run.state);
        }
        self.run.completed_steps.insert(self.run.step as u32);
        (self.run.step, self.run.phase) = (next, Phase::NotStarted);
        Ok(())
    }

    /// Registers the compensations of the successful branches, and then that of `step`.
    pub(super) fn register_compensations(&mut self, step: &Step, state: DataRef) {
        let mut handlers: Vec<&Name> = Vec::new();
        if let (Phase::FanOut(branches), Action::FanOut(fan_out)) = (&self.run.phase, &step.action)
            && let Work::Jobs(jobs) = &fan_out.work
        {
            let succeeded = (0..).zip(jobs).filter(|(index, _)| branches.has_succeeded(*index));
            handlers.extend(succeeded.filter_map(|(_, (_, compensation))| compensation.as_ref()));
        }
        for handler in handlers.into_iter().chain(&step.compensate).cloned() {
            self.run.compensations.push(Compensation { handler, step: Some(self.run.step), state });
        }
    }
}
