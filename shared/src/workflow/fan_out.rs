//! Starts a step's branches, and joins their results.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use super::context::{TransitionContext, build_budget_error};
use super::fan_out_state::FanOutState;
use super::item_key::substitute_item_key;
use super::messages::{StepResult, build_corruption_error};
use super::run::Phase;
use super::state::State;
use super::step::{FanOutStep, Step, Work};
use super::{Effect, Entry, Input, Origin, StartBranches, Task, TimelineEvent};
use crate::model::{Branch, JobError, Json, NewJob};

/// The maximum number of unfinished jobs of one step. Further jobs are created as these end, so
/// memory use does not depend on the length of the list.
pub(super) const MAX_ACTIVE_JOBS: u32 = 4096;
const MAX_BATCH_BYTES: usize = 4 << 20;
const JUMP_KEY: &str = "_next_step";

#[derive(Serialize)]
struct ItemPayload<'a> {
    state: &'a RawValue,
    item: &'a RawValue,
    index: u32,
    count: u32,
}

/// Returns the part of `state` that each item receives. The list is omitted by default, because a
/// copy per item would take quadratic space.
fn build_item_state<'a>(fan_out: &FanOutStep, mut state: State<'a>) -> StepResult<Json> {
    state.0.retain(|key, _| match &fan_out.with {
        Some(keys) => keys.contains(key),
        None => fan_out.list_key.as_ref() != Some(key),
    });
    Json::from_value(&state).map_err(|error| build_corruption_error(error.0))
}

pub(super) fn start_fan_out(context: &mut TransitionContext, fan_out: &FanOutStep) -> StepResult {
    let size = match (&fan_out.list_key, &fan_out.work) {
        (Some(key), _) => count_items(context, fan_out, key)?,
        (None, Work::Jobs(jobs)) => jobs.len() as u32,
        (None, _) => 1,
    };
    let need = fan_out.need.get_required_count(size);
    if need > size {
        return Err(JobError::new("need", format!("`need` is {need}, but the list has {size}")));
    }
    if let Work::Child { .. } = fan_out.work {
        let (children, max_children) =
            (context.run.children.saturating_add(size), get_child_budget(context));
        if children > max_children {
            let usage = format!("it would start {children} runs");
            let mut error = build_budget_error("max_child_runs", usage, max_children);
            if max_children < context.plan.budgets.child_runs {
                error.message = format!(
                    "it would start {children} runs, and its share of the `max_child_runs` of \
                     the runs above it is {max_children}; raise that, or retry it"
                );
            }
            return Err(error);
        }
        context.run.children = children;
    }
    validate_item_keys(context, fan_out)?;
    context.run.phase =
        Phase::FanOut(FanOutState::new(context.run.entries + 1, context.now, size, need).into());
    start_branches(context, TimelineEvent::StepStarted)
}

/// Fails before any job of the step is enqueued if any item's key cannot be substituted.
fn validate_item_keys(context: &TransitionContext, fan_out: &FanOutStep) -> StepResult {
    if let (Some(list_key), Work::Jobs(jobs)) = (&fan_out.list_key, &fan_out.work)
        && let Some((job, _)) = jobs.first()
        && job.key.is_some()
        && context.plan.has_key_templates()
    {
        let state = context.get_state()?;
        for (index, item) in (0..).zip(state.get_list(list_key)?) {
            substitute_item_key(&mut job.clone(), index, item, &state)?;
        }
    }
    Ok(())
}

fn get_child_budget(context: &TransitionContext) -> u32 {
    let share = context.run.origin.map_or(u32::MAX, |origin| origin.child_budget);
    share.min(context.plan.budgets.child_runs)
}

fn get_current_fan_out<'a>(
    context: &'a TransitionContext,
) -> StepResult<(&'a FanOutStep, &'a FanOutState)> {
    match (context.plan.get_fan_out_step(context.run.step), &context.run.phase) {
        (Some(fan_out), Phase::FanOut(branches)) => Ok((fan_out, branches)),
        _ => Err(build_corruption_error("the current step has no branches")),
    }
}

fn count_items(context: &TransitionContext, fan_out: &FanOutStep, key: &str) -> StepResult<u32> {
    let (state, budgets) = (context.get_state()?, context.plan.budgets);
    let (size, item_bytes) = match fan_out.work {
        Work::Watch => (state.get_run_ids(key)?.len(), 0),
        _ => (state.get_list(key)?.len(), build_item_state(fan_out, state)?.as_str().len()),
    };
    if size > budgets.items as usize {
        Err(build_budget_error("max_items", format!("{key:?} has {size} items"), budgets.items))
    } else if size as u64 * item_bytes as u64 > budgets.fan_out_bytes {
        let usage = format!("{size} items would each get {item_bytes} bytes of state");
        let mut error = build_budget_error("max_fan_out_bytes", usage, budgets.fan_out_bytes);
        error.message += "; list the keys that they need in `with`";
        Err(error)
    } else {
        Ok(size as u32)
    }
}

/// Starts the next batch of pending branches.
pub(super) fn start_branches(context: &mut TransitionContext, event: TimelineEvent) -> StepResult {
    let (fan_out, branches) = get_current_fan_out(context)?;
    let (run, step_execution_id) = (context.run.id, branches.step_execution_id);
    let branch = |index| Branch { run, step_execution_id, index, is_compensation: false };
    let (mut tasks, mut watches) = (Vec::new(), Vec::new());
    if let (Work::Watch, Some(key)) = (&fan_out.work, &fan_out.list_key) {
        let ids = context.get_state()?.get_run_ids(key)?;
        if ids.contains(&run) {
            return Err(JobError::new("not_a_list", format!("{key:?} names this run itself")));
        }
        let ids = (0..).zip(ids).filter(|(index, _)| branches.pending.contains(*index));
        watches.extend(ids.take(MAX_ACTIVE_JOBS as usize).map(|(index, id)| (branch(index), id)));
    } else {
        tasks = build_tasks(context, fan_out, branches, branch)?;
    }

    let handler = fan_out.get_common_handler().cloned();
    let entry = Entry { handler, ..context.create_entry(event) };
    let Phase::FanOut(branches) = &mut context.run.phase else {
        unreachable!("the phase was checked above")
    };
    let is_retry = tasks.first().is_some_and(|(branch, _)| branch.index < branches.next_new_index);
    for branch in tasks.iter().map(|task| task.0).chain(watches.iter().map(|watch| watch.0)) {
        branches.pending.remove(branch.index);
        branches.active.insert(branch.index);
        branches.next_new_index = branches.next_new_index.max(branch.index + 1);
    }
    context.effects.push(Effect::StartBranches(StartBranches { entry, tasks, is_retry }));
    let watches = watches.into_iter();
    context.effects.extend(watches.map(|(branch, id)| Effect::Send(id, Input::Watch(branch))));
    Ok(())
}

fn build_tasks(
    context: &TransitionContext,
    fan_out: &FanOutStep,
    branches: &FanOutState,
    branch: impl Fn(u32) -> Branch,
) -> StepResult<Vec<(Branch, Task)>> {
    let list_input = fan_out.list_key.as_ref().map(|key| {
        let state = context.get_state()?;
        Ok((state.get_list(key)?, build_item_state(fan_out, state.clone())?, state))
    });
    let list_input = list_input.transpose()?;
    let is_bounded = matches!(fan_out.work, Work::Jobs(_));
    let capacity = if is_bounded { MAX_ACTIVE_JOBS - branches.active.len() } else { 500 };
    let (mut tasks, mut bytes) = (Vec::new(), 0);
    for index in branches.pending.iter().take(capacity as usize) {
        let payload = match &list_input {
            None => context.get_state_json()?.clone(),
            Some((items, state, _)) => {
                let missing = || build_corruption_error("an item is missing from the list");
                let item = items.get(index as usize).ok_or_else(missing)?;
                let payload =
                    ItemPayload { state: state.as_raw(), item, index, count: branches.size };
                Json::from_value(&payload).map_err(|error| {
                    JobError::new("invalid_payload", format!("item {index}: {error}"))
                })?
            }
        };
        bytes += payload.as_str().len();
        let task = match &fan_out.work {
            Work::Child { workflow, detach } => {
                let child_budget =
                    get_child_budget(context).saturating_sub(context.run.children) / branches.size;
                let origin = Origin { branch: branch(index), detached: *detach, child_budget };
                Task::Child { workflow: workflow.clone(), state: payload, origin }
            }
            Work::Jobs(jobs) if let Some((job, _)) = jobs.get(index as usize).or(jobs.first()) => {
                let mut job = NewJob { payload, ..job.clone() };
                if let Some((items, _, state)) = &list_input
                    && job.key.is_some()
                    && context.plan.has_key_templates()
                {
                    substitute_item_key(&mut job, index, items[index as usize], state)?;
                }
                Task::Job(job.into())
            }
            _ => return Err(build_corruption_error("the current step has no jobs")),
        };
        tasks.push((branch(index), task));
        if bytes >= MAX_BATCH_BYTES {
            break;
        }
    }
    Ok(tasks)
}

/// Returns the state with the results so far, and the step that they jump to, if any.
fn merge_results(context: &TransitionContext) -> StepResult<(Json, Option<usize>)> {
    let (fan_out, branches) = get_current_fan_out(context)?;
    let results = (0..branches.size).map(|index| match fan_out.is_single {
        true => branches.result.as_ref(),
        false => context.data.results.get(&index),
    });
    let results_json;
    let (mut state, mut jump) = (context.get_state()?, None);
    if let Some(key) = &fan_out.into {
        results_json = match fan_out.is_single {
            true => to_raw_value(&branches.result),
            false => to_raw_value(&Vec::from_iter(results)),
        }
        .map_err(|error| build_corruption_error(error.to_string()))?;
        state.0.insert(key.clone(), &results_json);
    } else if fan_out.is_merging_results() {
        for result in results.flatten() {
            let mut changes =
                State::from_json(result, "a step's result").map_err(build_corruption_error)?.0;
            jump = changes.shift_remove(JUMP_KEY).filter(|target| target.get() != "null").or(jump);
            state.0.extend(changes);
        }
    }
    let jump = jump.map(|target| {
        let name = serde_json::from_str::<String>(target.get()).ok();
        name.and_then(|name| Step::find_index(&context.plan.steps, &name)).ok_or_else(|| {
            JobError::new("unknown_step", format!("`{JUMP_KEY}` is {target}, which names no step"))
        })
    });
    Ok((context.serialize_state(&state)?, jump.transpose()?))
}

pub(super) fn join_branches(context: &mut TransitionContext) -> StepResult {
    let (state, jump) =
        merge_results(context).map_err(|error| invalidate_results(context, error))?;
    context.stop_branches();
    context.complete_step(state, jump)
}

pub(super) fn fail_oversized_results(context: &mut TransitionContext) -> JobError {
    let usage = "the step's results would make a larger state".into();
    let error = build_budget_error("max_state_bytes", usage, context.plan.budgets.state_bytes);
    invalidate_results(context, error)
}

fn invalidate_results(context: &mut TransitionContext, error: JobError) -> JobError {
    if let Phase::FanOut(branches) = &mut context.run.phase {
        branches.has_invalid_results = true;
    }
    error
}

/// Leaves the current step unfinished, and registers the compensations of its successful
/// branches.
pub(super) fn abandon_step(context: &mut TransitionContext) {
    if let Some(step) =
        context.plan.steps.get(context.run.step).filter(|step| step.has_compensation())
        && matches!(&context.run.phase, Phase::FanOut(branches) if branches.has_any_success())
    {
        let state = match merge_results(context) {
            Ok((state, _)) => {
                context.record_event(TimelineEvent::StepAbandoned, |entry| entry.data = Some(state))
            }
            Err(_) => context.run.state,
        };
        context.register_compensations(step, state);
    }
    context.run.phase = Phase::NotStarted;
}
