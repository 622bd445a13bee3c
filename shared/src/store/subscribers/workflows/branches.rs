//! Starting and stopping the jobs and child runs of steps.

use std::{collections::BTreeMap, sync::Arc};

use super::inputs::{apply_input, create_run, lock_runs};
use crate::model::{Branch, JobId, Json, Name, NewJob, RunId, Status};
use crate::store::engine::{Conflict, Transaction, values};
use crate::store::lifecycle::cancellation::{CANCELS_TABLE, cancel_queued_jobs};
use crate::store::lifecycle::enqueue::{allocate_ids, enqueue_jobs_in_queues};
use crate::store::lifecycle::mutations::retry_jobs;
use crate::store::tables::jobs::load_jobs_without_payloads;
use crate::store::tables::workflows::{build_entry_key, build_entry_keys, visit_entries};
use crate::store::types::{Error, Result};
use crate::workflow::{Input, Origin, Plan, StartBranches, Task, TimelineEvent};

/// The id of each branch's latest job or child run, by parent run and branch index.
#[derive(Default)]
struct StartedBranches {
    job_ids: BTreeMap<(RunId, u32), i64>,
    run_ids: BTreeMap<(RunId, u32), i64>,
}

/// Each item of `steps` is a run and a step execution id, which is the step's first timeline entry.
async fn load_started_branches(
    transaction: &mut Transaction,
    steps: impl Iterator<Item = (RunId, u32)>,
) -> Result<StartedBranches> {
    use TimelineEvent::{BranchesStarted, CompensationStarted, StepStarted};
    let keys = Vec::from_iter(steps.flat_map(|(run_id, first_entry)| {
        let run = transaction.changes.workflows.get_locked_run(run_id);
        build_entry_keys(run_id, first_entry..=run.map_or(0, |(run, _)| run.entries))
    }));
    let mut started = StartedBranches::default();
    let events = &[StepStarted, BranchesStarted, CompensationStarted];
    visit_entries(transaction, keys, events, false, |run_id, entry| {
        started.job_ids.extend(entry.jobs.iter().map(|&(index, id)| ((run_id, index), id)));
        started.run_ids.extend(entry.runs.iter().map(|&(index, id)| ((run_id, index), id)));
    })
    .await?;
    Ok(started)
}

pub(super) async fn start_branches(transaction: &mut Transaction) -> Result<()> {
    let mut starts = std::mem::take(&mut transaction.changes.workflows.pending_starts);
    let resumed = resume_branches(transaction, &starts).await?;
    let (mut jobs, mut children) = (Vec::new(), Vec::new());
    for (branch, task) in starts.iter_mut().flat_map(|(_, start)| start.tasks.drain(..)) {
        match task {
            _ if resumed.contains_key(&branch) => {}
            Task::Job(job) => jobs.push(NewJob { workflow: Some(branch), ..*job }),
            Task::Child { workflow, state, origin } => children.push((workflow, state, origin)),
        }
    }
    let policy = transaction.policy.clone();
    let local_policy = Arc::clone(&transaction.store.actor().local_policy);
    let queues = Vec::from_iter(jobs.iter().map(|job| policy.resolve_queue(job, &local_policy)));
    let receipts = enqueue_jobs_in_queues(transaction, &Vec::from_iter(&jobs), &queues).await?;
    transaction.changes.workflows.processed_bytes +=
        jobs.iter().map(|job| job.payload.as_str().len() as u64).sum::<u64>();

    let mut entries = BTreeMap::from_iter(starts.into_iter().map(|(id, start)| (id, start.entry)));
    for (branch, receipt) in jobs.iter().filter_map(|job| job.workflow).zip(receipts) {
        entries.entry(branch.run).and_modify(|entry| entry.jobs.push((branch.index, receipt.id.0)));
    }
    for (branch, child_id) in start_child_runs(transaction, children).await? {
        entries.entry(branch.run).and_modify(|entry| entry.runs.push((branch.index, child_id)));
    }
    let entries = entries.into_iter().map(|(id, entry)| (build_entry_key(id, entry.id), entry));
    transaction.changes.workflows.new_entries.extend(entries);
    Ok(())
}

/// Resumes the previous jobs and child runs of retried branches, so that they keep their ids and
/// history and are no longer buried. Returns the resumed branches.
async fn resume_branches(
    transaction: &mut Transaction,
    starts: &[(RunId, StartBranches)],
) -> Result<BTreeMap<Branch, i64>> {
    let list_retried_tasks =
        || starts.iter().filter(|(_, start)| start.is_retry).map(|(_, start)| &start.tasks);
    let first_tasks = list_retried_tasks().filter_map(|tasks| tasks.first());
    let steps = first_tasks.map(|(branch, _)| (branch.run, branch.step_execution_id));
    let started = load_started_branches(transaction, steps).await?;
    let find_previous_ids = |ids: &BTreeMap<(RunId, u32), i64>| -> Vec<(Branch, i64)> {
        let find_id = |branch: &Branch| Some((*branch, *ids.get(&(branch.run, branch.index))?));
        list_retried_tasks().flatten().filter_map(|(branch, _)| find_id(branch)).collect()
    };
    let (job_branches, child_branches) =
        (find_previous_ids(&started.job_ids), find_previous_ids(&started.run_ids));
    let mut resumed = BTreeMap::new();
    if !job_branches.is_empty() {
        let job_ids = Vec::from_iter(job_branches.iter().map(|(_, id)| *id));
        let jobs = load_jobs_without_payloads(transaction, &job_ids).await?;
        let requeued = retry_jobs(transaction, jobs, &[Status::Buried, Status::Cancelled]).await?;
        let is_requeued = |id: i64| requeued.binary_search(&JobId(id)).is_ok();
        resumed.extend(job_branches.into_iter().filter(|(_, id)| is_requeued(*id)));
    }
    lock_runs(transaction, child_branches.iter().map(|(_, id)| RunId(*id))).await?;
    for (branch, child_id) in child_branches {
        if apply_input(transaction, RunId(child_id), Input::Reattach(branch)) == Some(Ok(())) {
            resumed.insert(branch, child_id);
        }
    }
    Ok(resumed)
}

/// Each item of `children` has a workflow name, an initial state and an origin.
async fn start_child_runs(
    transaction: &mut Transaction,
    children: Vec<(Name, Json, Origin)>,
) -> Result<Vec<(Branch, i64)>> {
    let ids = allocate_ids(transaction, "@run_ids", children.len()).await?;
    let (mut plans, mut started) = (BTreeMap::<(String, Name), Arc<Plan>>::new(), Vec::new());
    for ((workflow, state, origin), id) in children.into_iter().zip(ids) {
        let branch = origin.branch;
        let parent = transaction.changes.workflows.get_locked_run(branch.run);
        let (_, parent_plan) = parent.ok_or(Error::Corrupt("run"))?;
        let key = (parent_plan.hash().to_owned(), workflow);
        if !plans.contains_key(&key) {
            plans.insert(key.clone(), parent_plan.build_child_plan(&key.1)?.into());
        }
        create_run(transaction, RunId(id), &plans[&key], state, Some(origin)).await?;
        if origin.detached {
            let outcome = Ok(Some(Json::from_value(&id)?));
            apply_input(transaction, branch.run, Input::Ended { branch, outcome, seconds: None });
        }
        started.push((branch, id));
    }
    Ok(started)
}

pub(super) async fn stop_branches(transaction: &mut Transaction) -> Result<()> {
    let stops = std::mem::take(&mut transaction.changes.workflows.pending_stops);
    let steps = stops.iter().map(|(run_id, execution_id, _)| (*run_id, *execution_id));
    let (started, mut job_ids) = (load_started_branches(transaction, steps).await?, Vec::new());
    let changes = &mut transaction.changes.workflows;
    for (run, step_execution_id, indexes) in stops {
        for index in indexes {
            if let Some(&child_id) = started.run_ids.get(&(run, index)) {
                let branch = Branch { run, step_execution_id, index, is_compensation: false };
                changes.push_input(RunId(child_id), Input::CancelChild(branch));
            }
            job_ids.extend(started.job_ids.get(&(run, index)));
        }
    }
    if job_ids.is_empty() {
        return Ok(());
    }
    job_ids.sort_unstable();
    let rows = Vec::from_iter(job_ids.iter().map(|id| values![*id, false]));
    transaction.insert_rows(CANCELS_TABLE, &rows, Conflict::Keep).await?;
    transaction.changes.should_wake = true;
    cancel_queued_jobs(transaction, &job_ids).await
}
