//! The loop that advances the locked runs and writes them back.

use std::collections::BTreeMap;

use super::branches::{start_branches, stop_branches};
use super::inputs::{apply_input, lock_runs, record_effects};
use crate::model::{JobError, RunId, Timestamp};
use crate::store::engine::{Conflict, Transaction, to_json, values};
use crate::store::tables::workflows::{
    build_entry_keys, visit_entries, write_artifacts, write_new_entries,
};
use crate::store::types::Result;
use crate::workflow::{Input, ReadRequest, ReadResult, RunStatus, TimelineEvent};

/// Beyond either limit, a transaction leaves the remaining transitions to the next poll.
const MAX_ROUNDS: usize = 100;
const MAX_PROCESSED_BYTES: u64 = 12 << 20;
const INBOX_PAGE_SIZE: usize = 256;

const RUNS_TABLE: &str =
    "@runs (id, parent_id, wake_at, done_at, failed_at, status, workflow, record)";
const LOCK_DUE_RUNS: &str = "SELECT id FROM @runs {by runs_wake}
    WHERE wake_at <= ? AND (wake_at <= ? OR status <> 'waiting_for_signal')
    ORDER BY wake_at LIMIT 1000 FOR UPDATE SKIP LOCKED";
const SELECT_INBOX_PAGE: &str =
    "SELECT CAST(created_at AS bigint), CAST(octet_length(workflow_signal) AS bigint)
     FROM @inbox {by inbox_order} WHERE held_for = '' AND id > ? ORDER BY id LIMIT ?";

/// Applies all pending inputs before any transition, so that no run starts a branch that a pending
/// input would stop.
pub(crate) async fn apply_changes(transaction: &mut Transaction) -> Result<()> {
    for round in 0.. {
        while transaction.changes.workflows.has_pending_effects() {
            Box::pin(start_branches(transaction)).await?;
            Box::pin(stop_branches(transaction)).await?;
            apply_pending_inputs(transaction).await?;
        }
        let requests = take_read_requests(transaction);
        if requests.is_empty() || round == MAX_ROUNDS {
            break;
        }
        for (run_id, data) in load_requested_data(transaction, &requests).await? {
            apply_input(transaction, run_id, Input::Proceed(data));
        }
    }
    write_modified_runs(transaction).await
}

async fn apply_pending_inputs(transaction: &mut Transaction) -> Result<()> {
    let inputs = std::mem::take(&mut transaction.changes.workflows.pending_inputs);
    lock_runs(transaction, inputs.iter().map(|(run_id, ..)| *run_id)).await?;
    let mut new_artifacts = BTreeMap::new();
    for (run_id, input, artifacts) in inputs {
        let waiting_branch = match &input {
            Input::Watch(branch) | Input::CancelChild(branch) => Some(*branch),
            _ => None,
        };
        match (apply_input(transaction, run_id, input), waiting_branch) {
            (Some(Ok(())), _) => new_artifacts
                .extend(artifacts.into_iter().map(|(key, json)| ((run_id, key), json.into()))),
            (None, Some(branch)) => {
                let error = JobError::new("unknown_run", format!("there is no run {run_id}"));
                let input = Input::Ended { branch, outcome: Err(error), seconds: None };
                transaction.changes.workflows.push_input(branch.run, input);
            }
            _ => {}
        }
    }
    write_artifacts(transaction, &new_artifacts).await
}

/// Empties `runnable_runs`, and returns the read requests of as many as `MAX_PROCESSED_BYTES` allows.
fn take_read_requests(transaction: &mut Transaction) -> BTreeMap<RunId, ReadRequest> {
    let (changes, now) = (&mut transaction.changes.workflows, transaction.now);
    let mut requests = BTreeMap::new();
    for run_id in std::mem::take(&mut changes.runnable_runs) {
        if changes.processed_bytes >= MAX_PROCESSED_BYTES {
            break;
        }
        let Some((run, plan)) = changes.get_locked_run(run_id) else { continue };
        let is_awaiting_signal = run.get_status(plan) == RunStatus::WaitingForSignal;
        let watermark = changes.signal_watermark.filter(|_| is_awaiting_signal);
        let time = watermark.map_or(now, |watermark| watermark.min(now));
        if let Some(request) = run.build_read_request(plan, time) {
            // A fan-out produces more data than it reads.
            changes.processed_bytes += request.bytes + request.max_branches * 1024;
            requests.insert(run_id, request);
        }
    }
    requests
}

pub(crate) async fn load_requested_data(
    transaction: &mut Transaction,
    requests: &BTreeMap<RunId, ReadRequest>,
) -> Result<BTreeMap<RunId, ReadResult>> {
    let mut data = BTreeMap::from_iter(requests.keys().map(|id| (*id, ReadResult::default())));
    let (mut entry_keys, mut result_keys) = (Vec::new(), Vec::new());
    for (&run_id, request) in requests {
        entry_keys.extend(build_entry_keys(run_id, request.entries.iter().copied()));
        result_keys.extend(build_entry_keys(run_id, request.results.clone()));
    }
    visit_entries(transaction, entry_keys, &[], true, |run_id, entry| {
        data.entry(run_id).or_default().entries.extend(Some(entry.id).zip(entry.data));
    })
    .await?;
    let events = &[TimelineEvent::BranchCompleted];
    visit_entries(transaction, result_keys, events, true, |run_id, entry| {
        data.entry(run_id).or_default().results.extend(entry.index.zip(entry.data));
    })
    .await?;
    Ok(data)
}

async fn write_modified_runs(transaction: &mut Transaction) -> Result<()> {
    write_new_entries(transaction).await?;
    let (changes, now) = (&mut transaction.changes.workflows, transaction.now);
    let locked_runs = std::mem::take(&mut changes.locked_runs);
    let modified_ids = std::mem::take(&mut changes.modified_runs);
    let runs = Vec::from_iter(modified_ids.iter().filter_map(|id| locked_runs.get(id)?.as_ref()));
    let records = Vec::from_iter(runs.iter().map(|(run, _)| to_json(run)));
    let mut rows = Vec::with_capacity(runs.len());
    for ((run, plan), record) in runs.into_iter().zip(&records) {
        let (id, status, wake_at) = (run.id.0, run.get_status(plan), run.get_wake_time(plan, now));
        let (done_at, failed_at) =
            if status == RunStatus::Failed { (None, run.ended_at) } else { (run.ended_at, None) };
        let parent_id = run.origin.map(|origin| origin.branch.run.0);
        let (status, workflow) = (<&str>::from(status), plan.get_name());
        rows.push(values![id, parent_id, wake_at, done_at, failed_at, status, workflow, record]);
        transaction.changes.should_wake |=
            wake_at.is_some_and(|time| time.duration_since(now).as_secs() == 0);
    }
    transaction.insert_rows(RUNS_TABLE, &rows, Conflict::Replace(1)).await?;
    transaction.changes.workflows.locked_runs = locked_runs;
    Ok(())
}

/// Marks a batch of the runs whose `wake_at` has passed as runnable, and returns their count.
pub(crate) async fn wake_due_runs(transaction: &mut Transaction) -> Result<usize> {
    let (now, watermark) = (transaction.now, update_signal_watermark(transaction, 0).await?);
    let run_ids: Vec<RunId> =
        transaction.fetch_all(LOCK_DUE_RUNS, &values![now, watermark]).await?;
    lock_runs(transaction, run_ids.iter().copied()).await?;
    for &run_id in &run_ids {
        record_effects(transaction, run_id, Vec::new());
    }
    Ok(run_ids.len())
}

/// Postpones signal timeouts while an inbox row after `last_row_id` may be a signal that arrived in
/// time. Returns the time up to which all signals have been processed.
pub(crate) async fn update_signal_watermark(
    transaction: &mut Transaction,
    last_row_id: i64,
) -> Result<Timestamp> {
    let values = values![last_row_id, INBOX_PAGE_SIZE as i64];
    let rows: Vec<(Option<Timestamp>, Option<i64>)> =
        transaction.fetch_all(SELECT_INBOX_PAGE, &values).await?;
    let first_signal = rows.iter().find(|(_, signal_length)| signal_length.is_some());
    // Any row after a full page may also be a signal.
    let oldest_row = first_signal.or(rows.get(INBOX_PAGE_SIZE - 1));
    let watermark = oldest_row.and_then(|(created_at, _)| *created_at);
    transaction.changes.workflows.signal_watermark = watermark;
    Ok(watermark.unwrap_or(transaction.now))
}
