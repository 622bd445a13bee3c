//! The transitions that a run makes without external input, one at a time.

use super::context::{TransitionContext, build_budget_error};
use super::fan_out::{
    MAX_ACTIVE_JOBS, abandon_step, fail_oversized_results, join_branches, start_branches,
    start_fan_out,
};
use super::messages::StepResult;
use super::run::{Compensation, Phase};
use super::step::{Action, Step, WaitForSignalStep, Work};
use super::{Effect, Input, Plan, ReadRequest, Run, RunStatus, StartBranches, Task, TimelineEvent};
use crate::model::{Branch, JobError, NewJob, Span, Timestamp};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Transition {
    Expire,
    EnterStep,
    StartBranches,
    Join,
    Overflow,
    /// Consumes the buffered signals at these indexes.
    ConsumeSignals(Vec<usize>),
    Reject(usize),
    Timeout,
    /// Records the results of an interrupted step, so that they can be compensated.
    Abandon,
    Compensate,
    Finish,
}

impl Run {
    fn find_next_transition(&self, plan: &Plan, now: Timestamp) -> Option<Transition> {
        let step = plan.steps.get(self.step);
        let keeps_results =
            plan.get_fan_out_step(self.step).is_some_and(|fan_out| fan_out.into.is_some());
        match &self.phase {
            _ if self.final_status.is_some() => self.find_final_transition(plan),
            _ if self.deadline.is_some_and(|deadline| deadline <= now) => Some(Transition::Expire),
            Phase::FanOut(branches)
                if keeps_results && branches.bytes > plan.budgets.state_bytes =>
            {
                Some(Transition::Overflow)
            }
            // A branch that is being stopped may still succeed, and must then be compensated too.
            Phase::FanOut(branches) if branches.is_need_met() => (branches.active.is_empty()
                || !step.is_some_and(Step::has_compensation))
            .then_some(Transition::Join),
            _ if self.paused => None,
            Phase::NotStarted | Phase::Compensating { .. } => Some(Transition::EnterStep),
            Phase::FanOut(branches) => {
                let is_bounded = matches!(plan.get_work(self.step)?, Work::Jobs(_));
                let has_capacity = !is_bounded || branches.active.len() <= MAX_ACTIVE_JOBS / 2;
                (has_capacity && !branches.pending.is_empty()).then_some(Transition::StartBranches)
            }
            Phase::Waiting { until, .. } => match &step?.action {
                Action::WaitForSignal(wait_step)
                    if let Some(transition) = self.match_signals(wait_step, *until) =>
                {
                    Some(transition)
                }
                _ => until.filter(|until| *until <= now).map(|_| Transition::Timeout),
            },
        }
    }

    /// Matches the buffered signals against a wait in arrival order, ignoring those sent after
    /// `until`.
    pub(super) fn match_signals(
        &self,
        wait_step: &WaitForSignalStep,
        until: Option<Timestamp>,
    ) -> Option<Transition> {
        let mut indexes = Vec::<usize>::new();
        for (index, buffered) in self.buffered_signals.iter().enumerate() {
            let is_same =
                |earlier: &usize| self.buffered_signals[*earlier].signal == buffered.signal;
            if until.is_some_and(|until| until < buffered.at) {
                continue;
            } else if *buffered.signal == *WaitForSignalStep::REJECTED
                && WaitForSignalStep::can_be_rejected(&wait_step.signals)
            {
                return Some(Transition::Reject(index));
            } else if !indexes.iter().any(is_same) && wait_step.signals.contains(&buffered.signal) {
                indexes.push(index);
            }
            if indexes.len() == wait_step.get_required_count() as usize {
                return Some(Transition::ConsumeSignals(indexes));
            }
        }
        None
    }

    fn find_final_transition(&self, plan: &Plan) -> Option<Transition> {
        let must_compensate = self.final_status == Some(RunStatus::Cancelled)
            || self.final_status == Some(RunStatus::Failed)
                && plan.get_definition().compensate_on_failure == Some(true);
        let is_watch_step = matches!(plan.get_work(self.step), Some(Work::Watch));
        let has_compensation = plan.steps.get(self.step).is_some_and(Step::has_compensation);
        match &self.phase {
            _ if self.ended_at.is_some() => {
                (!self.watchers.is_empty()).then_some(Transition::Finish)
            }
            Phase::Compensating { .. } => None,
            Phase::FanOut(branches) if !branches.active.is_empty() && !is_watch_step => None,
            Phase::FanOut(branches)
                if must_compensate && has_compensation && branches.has_any_success() =>
            {
                Some(Transition::Abandon)
            }
            _ if must_compensate && !self.compensations.is_empty() => Some(Transition::Compensate),
            _ => Some(Transition::Finish),
        }
    }

    /// Returns `None` if no transition is due.
    pub fn build_read_request(&self, plan: &Plan, now: Timestamp) -> Option<ReadRequest> {
        let (mut data_refs, mut request) = (vec![self.state], ReadRequest::default());
        match self.find_next_transition(plan, now)? {
            Transition::Expire | Transition::Overflow => data_refs.clear(),
            Transition::Finish if self.watchers.is_empty() => data_refs.clear(),
            Transition::Compensate => {
                data_refs =
                    Vec::from_iter(self.compensations.last().map(|compensation| compensation.state))
            }
            Transition::ConsumeSignals(indexes) => {
                data_refs.extend(indexes.iter().map(|index| self.buffered_signals[*index].data))
            }
            Transition::Reject(index) => data_refs.push(self.buffered_signals[index].data),
            Transition::Join | Transition::Abandon => return Some(self.build_results_request()),
            Transition::EnterStep | Transition::StartBranches
                if let Some(fan_out) = plan.get_fan_out_step(self.step) =>
            {
                let items = (self.state.bytes / 2).min(MAX_ACTIVE_JOBS.into());
                request.max_branches = if fan_out.list_key.is_some() { items } else { 1 };
            }
            _ => {}
        }
        request.bytes += data_refs.iter().map(|data_ref| data_ref.bytes).sum::<u64>();
        request.entries = data_refs.iter().map(|data_ref| data_ref.entry).collect();
        Some(request)
    }

    /// Requests the state, and the results of the current step so far.
    pub fn build_results_request(&self) -> ReadRequest {
        let (results, bytes) = match &self.phase {
            Phase::FanOut(branches) if branches.bytes > 0 && branches.result.is_none() => {
                (branches.step_execution_id..self.entries + 1, branches.bytes)
            }
            _ => (0..0, 0),
        };
        let (entries, bytes) = (vec![self.state.entry], bytes + self.state.bytes);
        ReadRequest { entries, results, bytes, max_branches: 0 }
    }

    /// Returns the time of the next transition, assuming no further input.
    pub fn get_wake_time(&self, plan: &Plan, now: Timestamp) -> Option<Timestamp> {
        match &self.phase {
            _ if self.find_next_transition(plan, now).is_some() => Some(now),
            _ if self.final_status.is_some() => None,
            Phase::Waiting { until, .. } if !self.paused => {
                until.iter().chain(&self.deadline).min().copied()
            }
            _ => self.deadline,
        }
    }
}

pub(super) fn apply_next_transition(context: &mut TransitionContext) {
    let outcome = match context.run.find_next_transition(context.plan, context.now) {
        None => Ok(()),
        Some(Transition::Expire) => Err(expire_run(context)),
        Some(Transition::EnterStep) => enter_step(context),
        Some(Transition::StartBranches) => start_branches(context, TimelineEvent::BranchesStarted),
        Some(Transition::Join) => join_branches(context),
        Some(Transition::Overflow) => Err(fail_oversized_results(context)),
        Some(Transition::ConsumeSignals(indexes)) => consume_signals(context, &indexes, false),
        Some(Transition::Reject(index)) => consume_signals(context, &[index], true),
        Some(Transition::Timeout) => handle_timeout(context),
        Some(Transition::Abandon) => {
            context.run.compensated = true;
            return abandon_step(context);
        }
        Some(Transition::Compensate) => return start_compensation(context),
        Some(Transition::Finish) => return finish_run(context),
    };
    outcome.unwrap_or_else(|error| context.fail_run(error));
}

fn expire_run(context: &mut TransitionContext) -> JobError {
    context.record_event(TimelineEvent::WorkflowDeadlineExceeded, |_| {});
    let duration = context.plan.get_definition().deadline.unwrap_or_default();
    JobError::new("deadline_exceeded", format!("it ran past its `deadline` of {duration}"))
}

fn enter_step(context: &mut TransitionContext) -> StepResult {
    let (plan, limit) = (context.plan, context.plan.budgets.transitions);
    let Some(step) = plan.steps.get(context.run.step) else {
        context.record_event(TimelineEvent::WorkflowCompleted, |_| {});
        context.run.final_status = Some(RunStatus::Completed);
        return Ok(());
    };
    context.check_state_size(context.run.state.bytes)?;
    context.run.transitions += 1;
    if context.run.transitions > limit || context.run.entries >> (super::Entry::ID_BITS - 1) > 0 {
        let usage = format!("it has taken {} steps", context.run.transitions);
        return Err(build_budget_error("max_transitions", usage, limit));
    }
    let until = match &step.action {
        Action::FanOut(fan_out) => return start_fan_out(context, fan_out),
        Action::Repeat { to, condition, max_iterations } => {
            let next =
                evaluate_repeat(context, condition.as_ref(), *max_iterations)?.then_some(*to);
            return context.complete_step(context.get_state_json()?.clone(), next);
        }
        Action::WaitForSignal(wait_step) => {
            wait_step.timeout.map(|duration| context.now + duration)
        }
        Action::Sleep(duration) => Some(context.now + *duration),
    };
    let id = Some(context.record_event(TimelineEvent::StepStarted, |_| {}).entry);
    context.run.phase = Phase::Waiting { started_at: context.now, until, id };
    Ok(())
}

fn evaluate_repeat(
    context: &mut TransitionContext,
    condition: Option<&(String, bool)>,
    max_iterations: Option<u32>,
) -> StepResult<bool> {
    let (state, step) = (context.get_state()?, context.run.step);
    let iteration_count = context.run.loops.remove(&step).unwrap_or(0);
    let is_exhausted =
        max_iterations.is_some_and(|max_iterations| iteration_count >= max_iterations);
    match condition {
        Some((key, repeat_value)) if state.is_true(key) != *repeat_value => Ok(false),
        Some((key, repeat_value)) if is_exhausted => {
            let message = format!(
                "{key:?} is still {repeat_value} after `max_iterations` of {iteration_count}"
            );
            Err(JobError::new("max_iterations", message))
        }
        None if is_exhausted => Ok(false),
        _ => Ok(context.run.loops.insert(step, iteration_count + 1).is_none()),
    }
}

/// Consumes the signals even if the step then fails, so that a retry waits for new ones.
fn consume_signals(
    context: &mut TransitionContext,
    indexes: &[usize],
    is_rejection: bool,
) -> StepResult {
    let signals: Vec<_> =
        indexes.iter().rev().map(|index| context.run.buffered_signals.remove(*index)).collect();
    let mut state = context.get_state()?;
    for buffered in signals.iter().rev() {
        state.0.insert(buffered.signal.to_string(), context.data.get_data(buffered.data)?.as_raw());
    }
    let wait_step = context.plan.get_wait_step(context.run.step);
    let jump = wait_step.and_then(|wait_step| wait_step.on_reject).filter(|_| is_rejection);
    if is_rejection && jump.is_none() {
        let data = state.0.get(WaitForSignalStep::REJECTED).map_or("", |data| data.get());
        return Err(JobError::new("rejected", format!("the approval was rejected: {data}")));
    }
    context.complete_step(context.serialize_state(&state)?, jump)
}

fn handle_timeout(context: &mut TransitionContext) -> StepResult {
    let jump = match context.plan.get_wait_step(context.run.step) {
        Some(WaitForSignalStep { on_timeout: None, signals, timeout, .. }) => {
            let (signals, duration) = (signals.join(", "), Span(timeout.unwrap_or_default()));
            let message = format!("the wait for {signals} passed its `timeout` of {duration}");
            return Err(JobError::new("timeout", message));
        }
        wait_step => wait_step.and_then(|wait_step| wait_step.on_timeout),
    };
    context.complete_step(context.get_state_json()?.clone(), jump)
}

fn start_compensation(context: &mut TransitionContext) {
    let Some(compensation) = context.run.compensations.last() else { return };
    let Compensation { handler, step, state } = compensation.clone();
    let mut entry = context.create_entry(TimelineEvent::CompensationStarted);
    (entry.step, entry.handler) = (step, Some(handler.clone()));
    let (run, step_execution_id) = (context.run.id, entry.id);
    let branch = Branch { run, step_execution_id, index: 0, is_compensation: true };
    let job = NewJob::new(handler, context.data.get_data(state).cloned().unwrap_or_default());
    context.run.phase = Phase::Compensating { step_execution_id };
    context.run.compensated |= step.is_some();
    let tasks = vec![(branch, Task::Job(job.into()))];
    context.effects.push(Effect::StartBranches(StartBranches { entry, tasks, is_retry: false }));
}

fn finish_run(context: &mut TransitionContext) {
    let run = &mut *context.run;
    let seconds =
        Some(run.ended_at.get_or_insert(context.now).duration_since(run.created_at).as_secs_f64());
    for branch in std::mem::take(&mut run.watchers) {
        let (id, name) = (run.id, context.plan.get_name());
        let outcome = match (run.final_status, &run.error) {
            (Some(RunStatus::Completed), _) => context.data.get_data(run.state).cloned().map(Some),
            (Some(RunStatus::Failed), Some(JobError { kind, message, .. })) => {
                Err(JobError::new(kind, format!("run {id} ({name}) failed: {message}")))
            }
            _ => Err(JobError::new("cancelled", format!("run {id} ({name}) was cancelled"))),
        };
        context.effects.push(Effect::Send(branch.run, Input::Ended { branch, outcome, seconds }));
    }
}
