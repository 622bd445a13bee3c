//! Starting runs, and executing the inbox rows that start or signal them.

use super::inputs::{apply_input, create_run, lock_runs};
use crate::model::inbox::WorkflowCommand;
use crate::model::{Invalid, Name, RunId};
use crate::store::engine::{Session, Transaction, values};
use crate::store::lifecycle::enqueue::allocate_ids;
use crate::store::tables::keys::{acquire_keys, format_key_name, schedule_key_expiry};
use crate::store::tables::workflows::{find_run_by_key, format_receipt_key, load_plan};
use crate::store::types::{MAX_PARKED_DURATION, NewRun, PARKED_QUEUE, Result, RunReceipt};
use crate::workflow::{Input, Run, RunRef};

const WORKFLOW_KEY_KIND: char = 'w';

pub(crate) async fn start_runs(
    transaction: &mut Transaction,
    runs: &[NewRun],
) -> Result<Vec<RunReceipt>> {
    let ids = allocate_ids(transaction, "@run_ids", runs.len()).await?;
    let keys = Vec::from_iter(runs.iter().enumerate().filter_map(|(index, run)| {
        let key = run.idempotency_key.as_ref()?;
        Some((index, format_key_name(WORKFLOW_KEY_KIND, run.plan.get_name(), key)))
    }));
    let mut owner_ids = Vec::from_iter(ids.iter().map(|id| -id));
    acquire_keys(transaction, &keys, &mut owner_ids).await?;
    let mut receipts = Vec::new();
    for ((run, id), owner_id) in runs.iter().zip(ids).zip(owner_ids) {
        if id == -owner_id {
            create_run(transaction, RunId(id), &run.plan, run.payload.clone(), None).await?;
        }
        receipts.push(RunReceipt { id: RunId(-owner_id), deduplicated: id != -owner_id });
    }
    Ok(receipts)
}

/// Returns the ids of the inbox rows to hold, and those of the rejected rows with their errors.
pub(crate) async fn execute_workflow_commands(
    transaction: &mut Transaction,
    commands: Vec<WorkflowCommand>,
) -> Result<(Vec<i64>, Vec<(i64, Invalid)>)> {
    let (mut parked, mut rejected, mut row_ids, mut runs) = (vec![], vec![], vec![], vec![]);
    let (starts, signals): (Vec<_>, Vec<_>) =
        commands.into_iter().partition(|command| command.signal.is_none() && command.run.is_none());
    let (policy, now) = (transaction.policy.clone(), transaction.now);
    for WorkflowCommand { row_id, created_at, workflow, idempotency_key, payload, .. } in starts {
        let name = workflow.unwrap_or_else(Name::get_default);
        let plan = match policy.workflows.get(&name) {
            Some(hash) => load_plan(transaction, hash).await?,
            None => None,
        };
        let can_park = now.duration_since(created_at) < MAX_PARKED_DURATION;
        match (Run::validate_payload(&payload), plan) {
            (Err(error), _) => rejected.push((row_id, error)),
            (_, None) if can_park => parked.push(row_id),
            (_, None) => rejected.push((row_id, Invalid(format!("there is no workflow {name}")))),
            (_, Some(plan)) => {
                runs.push(NewRun { plan, payload, idempotency_key });
                row_ids.push(row_id);
            }
        }
    }
    let receipts = start_runs(transaction, &runs).await?;
    store_receipts(transaction, row_ids, &receipts).await?;

    for command in signals {
        let row_id = command.row_id;
        match send_signal(transaction, command).await? {
            Some(result) => rejected.extend(result.err().map(|error| (row_id, error))),
            // An earlier held row may start the run later.
            None if parked.iter().any(|parked_id| *parked_id < row_id)
                || has_earlier_held_row(transaction, row_id).await? =>
            {
                parked.push(row_id);
            }
            None => rejected.push((row_id, Invalid("there is no such run".into()))),
        }
    }
    Ok((parked, rejected))
}

/// Maps each inbox row in `row_ids` to the run in the corresponding receipt.
async fn store_receipts(
    transaction: &mut Transaction,
    row_ids: Vec<i64>,
    receipts: &[RunReceipt],
) -> Result<()> {
    let keys = Vec::from_iter(row_ids.into_iter().map(format_receipt_key).enumerate());
    let mut owner_ids = Vec::from_iter(receipts.iter().map(|receipt| -receipt.id.0));
    acquire_keys(transaction, &keys, &mut owner_ids).await?;
    // An idempotency key outlives its run, and retention finds a receipt only through its run.
    let duplicates = receipts.iter().filter(|receipt| receipt.deduplicated);
    let duplicate_ids = Vec::from_iter(duplicates.map(|receipt| receipt.id));
    lock_runs(transaction, duplicate_ids.iter().copied()).await?;
    let changes = &transaction.changes.workflows;
    let deleted_ids = duplicate_ids.iter().filter(|id| changes.get_locked_run(**id).is_none());
    let deleted_owner_ids = Vec::from_iter(deleted_ids.map(|id| -id.0));
    schedule_key_expiry(transaction, &deleted_owner_ids).await
}

/// Returns `None` if the run does not exist.
async fn send_signal(
    transaction: &mut Transaction,
    command: WorkflowCommand,
) -> Result<Option<Result<(), Invalid>>> {
    let WorkflowCommand { created_at, workflow, run, signal, payload, .. } = command;
    let run_id = match (&signal, run, workflow.zip(command.idempotency_key)) {
        (Some(_), Some(RunRef::Run(run_id)), _) => Some(run_id),
        (Some(_), Some(RunRef::Inbox(row_id)), _) => {
            find_run_by_key(transaction, &format_receipt_key(row_id)).await?
        }
        (Some(_), None, Some((workflow, idempotency_key))) => {
            let key_name = format_key_name(WORKFLOW_KEY_KIND, &workflow, &idempotency_key);
            find_run_by_key(transaction, &key_name).await?
        }
        _ => {
            let message = "a signal needs `workflow_signal`, and `workflow_run` or else `workflow` \
                           with `idempotency_key`";
            return Ok(Some(Err(Invalid(message.into()))));
        }
    };
    let Some((run_id, name)) = run_id.zip(signal) else { return Ok(None) };
    lock_runs(transaction, [run_id]).await?;
    let input = Input::Signal { name, data: payload, at: Some(created_at) };
    Ok(apply_input(transaction, run_id, input)
        .map(|result| result.map_err(|rejection| Invalid(format!("run {run_id} {rejection}")))))
}

async fn has_earlier_held_row(session: &mut Session, row_id: i64) -> Result<bool> {
    let sql = "SELECT id FROM @inbox WHERE held_for = ? AND id < ? LIMIT 1";
    Ok(!session.fetch_rows(sql, &values![PARKED_QUEUE, row_id]).await?.is_empty())
}
