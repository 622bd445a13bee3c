//! Answers: approvals, rejections and inputs. A plain signal is buffered until any wait consumes
//! it, but an answer is bound to one wait, and is discarded if that wait ends without it.
//!
//! A wait is one execution of a `wait_for` step, so a loop, a retry or a rewind creates a new one.

use std::time::Duration;

use super::context::TransitionContext;
use super::run::{CompletedWait, OpenWait};
use super::step::WaitForSignalStep;
use super::{Answer, InputRejection};
use crate::model::{Name, Span};

/// The period after a wait completes in which an answer without a wait id may be intended for it.
const AMBIGUITY_PERIOD: Duration = Duration::from_secs(10);

pub(super) fn accept_answer(
    context: &mut TransitionContext,
    answer: Answer,
) -> Result<(), InputRejection> {
    if context.run.final_status.is_some() {
        return context.reject_for_status("running, paused or waiting");
    }
    let wait_step = match (context.run.get_open_wait(context.plan), answer.wait_id) {
        (Some(wait), id) if id.is_none_or(|id| id == wait.id) => {
            check_open_wait(context, wait, &answer)?;
            wait.wait_step
        }
        (wait, Some(id)) => {
            let current = wait.map_or("it has no open wait".into(), |wait| {
                format!("its open wait is {}, at step {}", wait.id, wait.step)
            });
            return Err(InputRejection(format!("is not at wait {id}: {current}")));
        }
        (_, None) => find_first_wait(context, &answer.signal)?,
    };
    check_no_buffered_answer(context, wait_step, &answer.signal)?;
    context.buffer_signal(answer.signal, answer.data, None, Some(answer.principal))
}

fn check_open_wait(
    context: &TransitionContext,
    wait: OpenWait,
    answer: &Answer,
) -> Result<(), InputRejection> {
    let (OpenWait { id, step, wait_step, .. }, signal) = (wait, &answer.signal);
    if !wait_step.accepts_signal(signal) {
        let expected = wait_step.signals.join(", ");
        let message = format!("is at wait {id}, which expects {expected}, not {signal}");
        return Err(InputRejection(message));
    } else if wait.timeout_at.is_some_and(|timeout_at| timeout_at < context.now) {
        return Err(InputRejection(format!("is at wait {id}, whose `timeout` has passed")));
    } else if let Some(previous) = &context.run.previous_wait
        && is_ambiguous(context, answer, wait, previous)
    {
        let age = Span(context.now.duration_since(previous.completed_at));
        return Err(InputRejection(format!(
            "completed wait {} {age} ago, and this answer may be intended for it; \
             to answer the next wait, at step {step}, add --wait {id}",
            previous.id
        )));
    }
    Ok(())
}

/// Whether `answer` may be a duplicate or a late answer to `previous`. Between adjacent waits
/// there is no interval in which it would be rejected for the lack of an open wait, and a short
/// job between two waits does not protect against a second operator either.
fn is_ambiguous(
    context: &TransitionContext,
    answer: &Answer,
    wait: OpenWait,
    previous: &CompletedWait,
) -> bool {
    let previous_step = context.plan.get_wait_step(previous.step);
    if answer.wait_id.is_some()
        || !previous_step.is_some_and(|step| step.accepts_signal(&answer.signal))
    {
        return false;
    }
    let is_concurrent = answer.observed_entry_count < previous.entry_count;
    let is_recent = context.now.duration_since(previous.completed_at) < AMBIGUITY_PERIOD;
    let is_adjacent = wait.started_at == previous.completed_at;
    let is_other_principal =
        previous.answered_by.as_ref().is_some_and(|other| *other != answer.principal);
    is_concurrent || is_recent && (is_adjacent || is_other_principal)
}

/// Returns the step that an early answer targets, if the run has not reached a wait.
fn find_first_wait<'a>(
    context: &TransitionContext<'a>,
    signal: &Name,
) -> Result<&'a WaitForSignalStep, InputRejection> {
    let (run, plan) = (&context.run, context.plan);
    // For a run that was stored without `has_waited`, only `completed_steps` records earlier
    // waits.
    let is_wait_step = |step: u32| plan.get_wait_step(step as usize).is_some();
    if run.has_waited || run.completed_steps.iter().any(is_wait_step) {
        return Err(InputRejection(format!("has no open wait, so it cannot accept {signal}")));
    }
    let steps = (run.step..plan.steps.len()).chain(0..run.step);
    let mut wait_steps = steps.filter_map(|step| plan.get_wait_step(step));
    let first = wait_steps.find(|wait_step| wait_step.accepts_signal(signal));
    first.ok_or_else(|| InputRejection(format!("has no step that waits for {signal}")))
}

/// A run buffers the signals of a wait that it has not reached, that is paused, or that needs
/// more signals.
fn check_no_buffered_answer(
    context: &TransitionContext,
    wait_step: &WaitForSignalStep,
    signal: &Name,
) -> Result<(), InputRejection> {
    let is_decided = context.run.match_signals(wait_step, None).is_some();
    let mut buffered = context.run.buffered_signals.iter().map(|buffered| &buffered.signal);
    let conflict = buffered.find(|earlier| {
        wait_step.accepts_signal(earlier)
            && (is_decided || wait_step.is_exclusive_pair(earlier, signal))
    });
    conflict.map_or(Ok(()), |earlier| {
        Err(InputRejection(format!("has already received {earlier} for this wait")))
    })
}

/// Discards the answers that `wait` did not consume, so that no later wait does.
pub(super) fn close_wait(context: &mut TransitionContext, wait: OpenWait) {
    context.run.has_waited = true;
    context.run.buffered_signals.retain(|buffered| {
        buffered.answered_by.is_none() || !wait.wait_step.accepts_signal(&buffered.signal)
    });
}

pub(super) fn record_completed_wait(
    context: &mut TransitionContext,
    wait: OpenWait,
    answered_by: Option<String>,
) {
    // A wait that was completed immediately by buffered signals was never visible to an operator.
    if wait.started_at == context.now && answered_by.is_none() {
        return;
    }
    context.run.previous_wait = Some(CompletedWait {
        id: wait.id,
        step: wait.step,
        completed_at: context.now,
        entry_count: context.run.entries,
        answered_by,
    });
}
