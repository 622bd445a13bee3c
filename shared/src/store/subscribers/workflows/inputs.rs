//! Locking runs, applying inputs to them, and recording the resulting effects.

use std::{collections::BTreeSet, sync::Arc};

use crate::model::{Job, Json, LogEntry, RunId};
use crate::store::engine::{Transaction, values};
use crate::store::lifecycle::events::record_log_entry;
use crate::store::tables::workflows::{build_entry_key, load_plan, parse_run, store_plan};
use crate::store::types::Result;
use crate::workflow::{Effect, Input, InputRejection, Origin, Plan, Run, advance_run};

const LOCK_RUNS: &str =
    "SELECT id, record FROM @runs {by key} WHERE id IN ? ORDER BY id FOR UPDATE";
const FAIL_CORRUPT_RUN: &str = "UPDATE @runs SET wake_at = NULL, status = 'failed' WHERE id = ?";

/// Locks and loads those of `run_ids` that are not locked yet. A corrupt run is marked as failed,
/// so that it does not block the others.
pub(crate) async fn lock_runs(
    transaction: &mut Transaction,
    run_ids: impl IntoIterator<Item = RunId>,
) -> Result<()> {
    let locked_runs = &mut transaction.changes.workflows.locked_runs;
    let unlocked_ids = run_ids.into_iter().filter(|id| !locked_runs.contains_key(id));
    let ids = Vec::from_iter(BTreeSet::from_iter(unlocked_ids.map(|id| id.0)));
    if ids.is_empty() {
        return Ok(());
    }
    locked_runs.extend(ids.iter().map(|id| (RunId(*id), None)));
    for row in transaction.fetch_rows(LOCK_RUNS, &values![&ids]).await? {
        let (run_id, record): (RunId, _) = row.decode()?;
        match parse_run(record) {
            Some(run) if let Some(plan) = load_plan(transaction, &run.hash).await? => {
                transaction.changes.workflows.locked_runs.insert(run_id, Some((run, plan)));
            }
            _ => transaction.execute(FAIL_CORRUPT_RUN, &values![run_id.0]).await?,
        }
    }
    Ok(())
}

pub(super) async fn create_run(
    transaction: &mut Transaction,
    run_id: RunId,
    plan: &Arc<Plan>,
    state: Json,
    origin: Option<Origin>,
) -> Result<()> {
    store_plan(transaction, plan).await?;
    let (run, effect) = Run::start_run(run_id, plan, state, origin, transaction.now);
    transaction.changes.workflows.locked_runs.insert(run_id, Some((run, Arc::clone(plan))));
    record_effects(transaction, run_id, vec![effect]);
    Ok(())
}

/// Applies `input` to a locked run. Returns `None` if `run_id` does not exist.
pub(crate) fn apply_input(
    transaction: &mut Transaction,
    run_id: RunId,
    input: Input,
) -> Option<Result<(), InputRejection>> {
    let (run, plan) = transaction.changes.workflows.locked_runs.get_mut(&run_id)?.as_mut()?;
    let effects = advance_run(run, plan, input, transaction.now);
    Some(effects.map(|effects| record_effects(transaction, run_id, effects)))
}

/// Marks the run as modified and runnable, and queues `effects`.
pub(super) fn record_effects(transaction: &mut Transaction, run_id: RunId, effects: Vec<Effect>) {
    transaction.changes.workflows.runnable_runs.insert(run_id);
    transaction.changes.workflows.modified_runs.insert(run_id);
    for effect in effects {
        let changes = &mut transaction.changes.workflows;
        match effect {
            Effect::Record(entry) => {
                if let Some(event) = entry.event.to_log_event()
                    && let Some((_, plan)) = changes.get_locked_run(run_id)
                {
                    let mut log_entry = LogEntry::new(entry.at, event, plan.get_name().clone());
                    (log_entry.workflow, log_entry.error) = (Some(run_id), entry.error.clone());
                    record_log_entry(transaction, log_entry);
                }
                let key = build_entry_key(run_id, entry.id);
                transaction.changes.workflows.new_entries.insert(key, entry);
            }
            Effect::StartBranches(start) => changes.pending_starts.push((run_id, start)),
            Effect::Stop { step_execution_id, indexes } => {
                changes.pending_stops.push((run_id, step_execution_id, indexes))
            }
            Effect::Send(recipient_id, input) => changes.push_input(recipient_id, input),
        }
    }
}

/// Sends a retry input to the run of each finished job. Returns the jobs whose runs accepted it.
pub(crate) async fn retry_steps(
    transaction: &mut Transaction,
    jobs: &[Arc<Job>],
) -> Result<Vec<Arc<Job>>> {
    let get_branch = |job: &Arc<Job>| job.get_branch().filter(|branch| !branch.is_compensation);
    let run_ids = Vec::from_iter(jobs.iter().filter_map(get_branch).map(|branch| branch.run));
    lock_runs(transaction, run_ids).await?;
    let accepted = jobs.iter().filter(|job| {
        get_branch(job).is_some_and(|branch| {
            apply_input(transaction, branch.run, Input::Retry(Some(branch))) == Some(Ok(()))
        })
    });
    Ok(accepted.cloned().collect())
}
