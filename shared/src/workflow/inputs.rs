//! Applies each kind of input to a run.

use super::answers::{accept_answer, close_wait, record_completed_wait};
use super::context::TransitionContext;
use super::fan_out::abandon_step;
use super::run::{Compensation, Phase};
use super::state::State;
use super::step::{Action, Work};
use super::timeline::DataRef;
use super::transitions::apply_next_transition;
use super::{Effect, Entry, Input, InputRejection, Plan, Run, RunStatus, TimelineEvent};
use crate::model::{Branch, JobError, Json, RunId, Timestamp};

/// Applies `input` to `run`, and returns the effects that the caller must execute.
pub fn advance_run(
    run: &mut Run,
    plan: &Plan,
    mut input: Input,
    now: Timestamp,
) -> Result<Vec<Effect>, InputRejection> {
    let data = &input.take_read_result();
    let mut context = TransitionContext { run, plan, now, data, effects: Vec::new() };
    let get_operator_state =
        |run: &Run| (run.final_status, run.paused, run.get_open_wait(plan).map(|wait| wait.id));
    let (state_before, wait) = (get_operator_state(context.run), context.run.get_open_wait(plan));
    let answered_by = wait.and_then(|wait| context.run.get_answering_principal(wait));
    let (is_transition, is_rewind) =
        (matches!(input, Input::Proceed(_)), matches!(input, Input::Rewind(..)));
    context.apply_input(input)?;
    // No single input both closes a wait and opens the next.
    if let Some(wait) = wait.filter(|_| context.run.get_open_wait(plan).is_none()) {
        close_wait(&mut context, wait);
        if is_transition {
            record_completed_wait(&mut context, wait, answered_by);
        }
    }
    if is_rewind || get_operator_state(context.run) != state_before {
        context.run.revision = context.run.revision.wrapping_add(1);
    }
    Ok(context.effects)
}

fn reject_stale_input<T>() -> Result<T, InputRejection> {
    Err(InputRejection("is no longer at that step".into()))
}

impl TransitionContext<'_> {
    fn apply_input(&mut self, input: Input) -> Result<(), InputRejection> {
        match input {
            Input::Ended { branch, outcome, seconds } => {
                self.handle_branch_end(branch, outcome, seconds)?
            }
            Input::Signal { name, data, at } => self.buffer_signal(name, data, at, None)?,
            Input::Answer(answer) => accept_answer(self, answer)?,
            Input::IfRevision(expected, _) if expected != self.run.revision => {
                let (status, revision) = (self.run.get_status(self.plan), self.run.revision);
                return Err(InputRejection(format!(
                    "has changed since revision {expected}: it is {status}, at revision {revision}"
                )));
            }
            Input::IfRevision(_, input) => self.apply_input(*input)?,
            Input::Pause => self.pause_run()?,
            Input::Resume => self.resume_run()?,
            Input::Retry(branch) => self.retry_run(branch)?,
            Input::Cancel => self.cancel_run()?,
            Input::Rewind(entry, _) => self.rewind_run(&entry)?,
            Input::Watch(branch) => self.add_watcher(branch),
            Input::Reattach(branch) => self.reattach_child(branch)?,
            Input::CancelChild(branch) => {
                // A completed or compensated run cannot be cancelled, and only reports its outcome.
                let _ = self.cancel_run();
                self.add_watcher(branch);
            }
            Input::Copied { source, is_fork } => self.handle_copy(source, is_fork),
            Input::Proceed(_) => apply_next_transition(self),
        }
        Ok(())
    }

    fn check_not_compensated(&self) -> Result<(), InputRejection> {
        let message = "was compensated, so it cannot go on; start a new run";
        if self.run.compensated { Err(InputRejection(message.into())) } else { Ok(()) }
    }

    fn handle_branch_end(
        &mut self,
        branch: Branch,
        outcome: Result<Option<Json>, JobError>,
        seconds: Option<f64>,
    ) -> Result<(), InputRejection> {
        let (index, plan) = (branch.index, self.plan);
        let (branches, fan_out) = match (&mut self.run.phase, plan.get_fan_out_step(self.run.step))
        {
            (Phase::Compensating { step_execution_id }, _)
                if *step_execution_id == branch.step_execution_id =>
            {
                self.handle_compensation_end(outcome.err(), seconds);
                return Ok(());
            }
            (Phase::FanOut(branches), Some(fan_out))
                if branches.step_execution_id == branch.step_execution_id
                    && branches.active.contains(index) =>
            {
                (branches, fan_out)
            }
            _ => return reject_stale_input(),
        };
        branches.active.remove(index);
        let (was_stopped, is_single) = (branches.stopping.remove(index), fan_out.is_single);
        let outcome = outcome.and_then(|result| {
            let result = result.filter(|result| result.as_str() != "null");
            if !fan_out.is_merging_results() {
                return Ok(result.filter(|_| fan_out.into.is_some()));
            }
            // PHP encodes an empty object as `[]`.
            let Some(result) = result.filter(|result| result.as_str() != "[]") else {
                return Ok(None);
            };
            let Err(error) = State::from_json(&result, "a step's result") else {
                return Ok(Some(result));
            };
            // The job's side effects still need compensation.
            let (step, state) = (Some(self.run.step), self.run.state);
            let step_handler = plan.steps[self.run.step].compensate.as_ref().filter(|_| is_single);
            for handler in fan_out.get_compensation(index).into_iter().chain(step_handler).cloned()
            {
                self.run.compensations.push(Compensation { handler, step, state });
            }
            Err(JobError::new("invalid_result", error))
        });
        let (event, error, data) = match outcome {
            Ok(result) => {
                branches.succeeded += 1;
                branches.bytes += result.as_ref().map_or(0, |result| result.as_str().len() as u64);
                if is_single {
                    branches.result = result;
                    return Ok(());
                }
                (TimelineEvent::BranchCompleted, None, result)
            }
            Err(_) if was_stopped => {
                branches.pending.insert(index);
                return Ok(());
            }
            Err(error) => {
                branches.failed.insert(index);
                (TimelineEvent::BranchFailed, Some(error.to_truncated()), None)
            }
        };
        let (is_met, is_unreachable) = (branches.is_need_met(), branches.is_need_unreachable());
        self.record_event(event, |entry| {
            (entry.index, entry.handler) = (Some(index), fan_out.get_handler(index).cloned());
            (entry.seconds, entry.error, entry.data) = (seconds, error.clone(), data);
        });
        match error {
            _ if is_met => self.stop_branches(),
            Some(mut error) if is_unreachable && self.run.final_status.is_none() => {
                if !is_single {
                    let noun = if fan_out.list_key.is_some() { "item" } else { "branch" };
                    error.message = format!("{noun} {index}: {}", error.message);
                }
                self.fail_run(error);
            }
            _ => {}
        }
        Ok(())
    }

    /// A buried compensation stays in the dead-letter queue, and the remaining ones still run.
    fn handle_compensation_end(&mut self, error: Option<JobError>, seconds: Option<f64>) {
        let Some(Compensation { handler, step, .. }) = self.run.compensations.pop() else { return };
        self.run.phase = Phase::NotStarted;
        let mut event = TimelineEvent::CompensationCompleted;
        if let Some(error) = &error {
            let previous_error =
                self.run.error.take().map_or(String::new(), |error| format!("; after {error}"));
            let message = format!("{handler}: {error}{previous_error}");
            self.run.error = Some(JobError::new("compensation_failed", message).to_truncated());
            event = TimelineEvent::CompensationFailed;
        }
        self.record_event(event, |entry| {
            (entry.step, entry.handler) = (step, Some(handler));
            (entry.seconds, entry.error) = (seconds, error.as_ref().map(JobError::to_truncated));
        });
    }

    fn pause_run(&mut self) -> Result<(), InputRejection> {
        if self.run.final_status.is_some() || self.run.paused {
            return self.reject_for_status("running or waiting");
        }
        self.run.paused = true;
        self.record_event(TimelineEvent::WorkflowPaused, |_| {});
        Ok(())
    }

    fn resume_run(&mut self) -> Result<(), InputRejection> {
        if self.run.get_status(self.plan) != RunStatus::Paused {
            return self.reject_for_status("paused");
        }
        self.run.paused = false;
        self.record_event(TimelineEvent::WorkflowResumed, |_| {});
        Ok(())
    }

    fn retry_run(&mut self, branch: Option<Branch>) -> Result<(), InputRejection> {
        let is_failed = self.run.final_status == Some(RunStatus::Failed);
        if let Some(Branch { step_execution_id, index, .. }) = branch {
            let Phase::FanOut(branches) = &mut self.run.phase else { return reject_stale_input() };
            let is_open = branches.failed.contains(index) || branches.pending.contains(index);
            if branches.step_execution_id != step_execution_id || !is_open {
                return reject_stale_input();
            } else if self.run.final_status.is_none() {
                branches.failed.remove(index);
                branches.pending.insert(index);
                return Ok(());
            }
        }
        self.check_not_compensated()?;
        if !is_failed {
            return self.reject_for_status("failed");
        }
        match (&mut self.run.phase, self.plan.get_action(self.run.step)) {
            (Phase::FanOut(branches), _) if !branches.has_invalid_results => {
                branches.pending.append(&mut branches.failed)
            }
            (Phase::Waiting { .. }, Some(Action::Sleep(_))) => {}
            _ => abandon_step(self),
        }
        self.run.loops.remove(&self.run.step);
        self.record_event(TimelineEvent::WorkflowRetried, |_| {});
        self.reactivate_run();
        Ok(())
    }

    fn rewind_run(&mut self, target: &Entry) -> Result<(), InputRejection> {
        self.check_not_compensated()?;
        self.abort_step();
        abandon_step(self);
        self.record_event(TimelineEvent::WorkflowRewound, |entry| {
            (entry.step, entry.next) = (target.step, target.next)
        });
        let run = &mut *self.run;
        (run.state, run.step) =
            (DataRef::from_entry(target), target.next.unwrap_or(0).min(self.plan.steps.len()));
        (run.phase, run.loops) = (Phase::NotStarted, Default::default());
        (run.step..self.plan.steps.len())
            .for_each(|step| _ = run.completed_steps.remove(step as u32));
        // The later steps were executed, so their compensations stay pending.
        run.compensations.retain(|compensation| compensation.step.is_some());
        self.reactivate_run();
        Ok(())
    }

    /// Clears the run's final status and resets its budgets. Also retries a parent that it failed.
    fn reactivate_run(&mut self) {
        let run = &mut *self.run;
        if run.deadline.is_some_and(|deadline| deadline <= self.now) {
            run.deadline = self.plan.get_definition().deadline.map(|span| self.now + span.0);
        }
        (run.final_status, run.ended_at, run.paused) = (None, None, false);
        (run.transitions, run.children) = (0, 0);
        if run.error.take().is_some_and(|error| error.kind == "max_child_runs") {
            run.origin.iter_mut().for_each(|origin| origin.child_budget = u32::MAX);
        }
        let parent = run.origin.filter(|origin| !origin.detached).map(|origin| origin.branch);
        self.effects
            .extend(parent.map(|branch| Effect::Send(branch.run, Input::Retry(Some(branch)))));
    }

    fn cancel_run(&mut self) -> Result<(), InputRejection> {
        if matches!(self.run.final_status, Some(RunStatus::Completed | RunStatus::Cancelled)) {
            return self.reject_for_status("running, paused, waiting or failed");
        } else if self.run.compensated {
            return Err(InputRejection("has failed, and was compensated already".into()));
        }
        self.record_event(TimelineEvent::WorkflowCancelled, |_| {});
        let run = &mut *self.run;
        (run.final_status, run.ended_at) = (Some(RunStatus::Cancelled), None);
        if let Some(handler) = self.plan.get_definition().on_cancel.clone() {
            run.compensations.insert(0, Compensation { handler, step: None, state: run.state });
        }
        self.abort_step();
        Ok(())
    }

    fn add_watcher(&mut self, branch: Branch) {
        if !self.run.watchers.contains(&branch) {
            self.run.watchers.push(branch);
        }
    }

    fn reattach_child(&mut self, branch: Branch) -> Result<(), InputRejection> {
        let was_compensated =
            self.run.compensated || self.plan.get_definition().on_cancel.is_some();
        match self.run.final_status {
            Some(RunStatus::Cancelled) if was_compensated => return reject_stale_input(),
            // A child that was only stopped resumes from its current step.
            Some(RunStatus::Failed | RunStatus::Cancelled) => {
                self.run.final_status = Some(RunStatus::Failed);
                self.retry_run(None)?;
            }
            _ => {}
        }
        self.add_watcher(branch);
        Ok(())
    }

    /// Children are copied with the run but jobs are not, so active job branches become pending.
    fn handle_copy(&mut self, source: RunId, is_fork: bool) {
        let event =
            if is_fork { TimelineEvent::WorkflowForked } else { TimelineEvent::WorkflowReplayed };
        self.record_event(event, |entry| entry.source = Some(source));
        let run = &mut *self.run;
        run.ended_at = run.ended_at.map(|_| self.now);
        if is_fork {
            // The original run compensates the steps from before the fork.
            run.compensations.clear();
            if let Phase::FanOut(branches) = &mut run.phase {
                branches.inherit_successes();
            }
        }
        let work = self.plan.get_work(run.step);
        match &mut run.phase {
            Phase::FanOut(branches) if !matches!(work, Some(Work::Child { .. })) => {
                branches.pending.append(&mut branches.active);
                branches.stopping = Default::default();
            }
            Phase::Compensating { .. } => run.phase = Phase::NotStarted,
            _ => {}
        }
    }
}
