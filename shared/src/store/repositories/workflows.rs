//! Starting, reading, changing and copying workflow runs.

use std::collections::{BTreeMap, BTreeSet};
use std::{ops::Range, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Json, Name, RunId, count_fitting_items};
use crate::store::commit::{commit_transaction, write_transaction};
use crate::store::engine::{Session, Store, Transaction, retry_on_deadlock, values};
use crate::store::lifecycle::enqueue::allocate_ids;
use crate::store::repositories::policy::load_policy;
use crate::store::subscribers::workflows::{
    apply_changes, apply_input, load_requested_data, lock_runs, start_runs,
};
use crate::store::tables::columns::build_equality_conditions;
use crate::store::tables::workflows::{
    self, build_entry_key, build_entry_keys, find_run_by_key, format_receipt_key, load_artifacts,
    load_entries, load_plan, parse_run, store_plan, visit_entries, write_artifacts,
};
use crate::store::types::{
    Artifact, ArtifactContent, Error, NewRun, PARKED_QUEUE, Result, RunReceipt,
};
use crate::workflow::{Entry, Input, InputRejection, Plan, Run, RunStatus, RunSummary, StepView};

/// Bounds a page of timeline entries or artifacts.
const MAX_PAGE_BYTES: usize = 1 << 20;

const SELECT_LAST_STEP_COMPLETION: &str = "SELECT detail, data FROM @timeline
    WHERE id > ? AND id < ? AND step = ? AND event = 'step_completed' ORDER BY id DESC LIMIT 1";
const SELECT_ENTRY_SIZES: &str = "
    SELECT id, CAST(octet_length(detail) + ? * coalesce(octet_length(data), 0) AS bigint)
    FROM @timeline WHERE id >= ? AND id < ? ORDER BY id LIMIT 1000";
const SELECT_ARTIFACT_RANGE: &str = "SELECT name, kind, bytes, stored_at, content FROM @artifacts
    WHERE run_id = ? AND name >= ? AND name <= ? ORDER BY name";
const SELECT_RUN_SIZE: &str = "SELECT
    (SELECT CAST(sum(octet_length(data)) AS bigint) FROM @timeline WHERE id BETWEEN ? AND ?),
    (SELECT CAST(sum(bytes) AS bigint) FROM @artifacts WHERE run_id = ?)";

pub async fn start_run(store: &Store, run: &NewRun) -> Result<RunReceipt> {
    retry_on_deadlock(|| async {
        let mut transaction = Transaction::begin_write(store).await?;
        let receipt = start_runs(&mut transaction, std::slice::from_ref(run)).await?[0];
        match commit_transaction(transaction).await {
            Err(Error::Unconfirmed(error)) => Err(Error::Uncertain(error)),
            result => result.map(|()| receipt),
        }
    })
    .await
}

/// Applies an operator's `input`. Returns `None` if `run_id` does not exist.
pub async fn send_run_input(
    store: &Store,
    run_id: RunId,
    input: &Input,
) -> Result<Option<Result<RunSummary, InputRejection>>> {
    write_transaction!(store, |transaction| {
        lock_runs(transaction, [run_id]).await?;
        let mut input = input.clone();
        if let Input::Rewind(_, data) = &mut input
            && let Some((run, _)) = transaction.changes.workflows.get_locked_run(run_id)
        {
            let requests = BTreeMap::from([(run_id, run.build_results_request())]);
            let mut loaded = load_requested_data(transaction, &requests).await?;
            *data = loaded.remove(&run_id).unwrap_or_default();
        }
        let result = apply_input(transaction, run_id, input);
        apply_changes(transaction).await?;
        transaction.changes.audited_count = usize::from(matches!(result, Some(Ok(()))));
        let run = transaction.changes.workflows.get_locked_run(run_id);
        result.zip(run).map(|(result, (run, plan))| result.map(|()| run.build_summary(plan)))
    })
}

/// Returns false if `run_id` does not exist.
pub async fn put_artifact(
    store: &Store,
    run_id: RunId,
    key: &Name,
    content: ArtifactContent,
) -> Result<bool> {
    let artifacts = BTreeMap::from([((run_id, key.clone()), content)]);
    write_transaction!(store, |transaction| {
        let sql = "SELECT id FROM @runs WHERE id = ? FOR UPDATE";
        let has_run = !transaction.fetch_rows(sql, &values![run_id.0]).await?.is_empty();
        if has_run {
            write_artifacts(transaction, &artifacts).await?;
            transaction.changes.audited_count = 1;
        }
        has_run
    })
}

#[derive(Debug, Clone, Default)]
pub struct RunFilter {
    pub status: Option<RunStatus>,
    pub workflow: Option<Name>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RunRecord {
    #[serde(flatten)]
    pub summary: RunSummary,
    pub steps: Vec<StepView>,
    pub artifacts: Vec<Artifact>,
    pub state: Json,
}

/// Returns the matching runs with ids below `before_id`, newest first.
pub async fn list_runs(
    store: &Store,
    filter: &RunFilter,
    before_id: Option<i64>,
    offset: usize,
    limit: usize,
) -> Result<Vec<RunSummary>> {
    let (conditions, mut values) = build_equality_conditions([
        ("status", filter.status.map(<&str>::from)),
        ("workflow", filter.workflow.as_deref()),
    ]);
    values.extend(values![before_id.unwrap_or(i64::MAX), limit as i64, offset as i64]);
    let sql = format!(
        "SELECT record FROM @runs WHERE {conditions} id < ? ORDER BY id DESC LIMIT ? OFFSET ?"
    );
    let (mut session, mut summaries) = (Session::open_reader(store).await?, Vec::new());
    for row in session.fetch_rows(&sql, &values).await? {
        if let Some(run) = parse_run(row.decode()?) {
            let plan = load_plan(&mut session, &run.hash).await?;
            summaries.extend(plan.map(|plan| run.build_summary(&plan)));
        }
    }
    Ok(summaries)
}

pub async fn load_run(store: &Store, run_id: RunId) -> Result<Option<(Run, Arc<Plan>)>> {
    workflows::load_run(&mut Session::open_reader(store).await?, run_id).await
}

pub async fn load_run_record(store: &Store, run_id: RunId) -> Result<Option<RunRecord>> {
    let mut transaction = Transaction::begin_read(store).await?;
    let Some((run, plan)) = workflows::load_run(&mut transaction, run_id).await? else {
        return transaction.end_read().await.map(|()| None);
    };
    let entry_ids = std::iter::once(run.state.entry);
    let entry = load_entries(&mut transaction, run_id, entry_ids, true).await?.pop();
    let state = entry.and_then(|entry| entry.data).ok_or(Error::Corrupt("timeline"))?;
    let artifacts = load_artifacts(&mut transaction, run_id, None, false).await?;
    let (summary, steps) = (run.build_summary(&plan), run.list_step_views(&plan));
    transaction.end_read().await.map(|()| Some(RunRecord { summary, steps, artifacts, state }))
}

/// Removes a page from the start of `entry_ids`, and returns its entries. Entries are immutable.
pub async fn load_timeline_page(
    store: &Store,
    run_id: RunId,
    entry_ids: &mut Range<u32>,
    includes_data: bool,
) -> Result<Vec<Entry>> {
    let [start, end] = [entry_ids.start, entry_ids.end].map(|id| build_entry_key(run_id, id));
    let mut transaction = Transaction::begin_read(store).await?;
    let sizes: Vec<(i64, usize)> =
        transaction.fetch_all(SELECT_ENTRY_SIZES, &values![includes_data, start, end]).await?;
    let entry_count = count_fitting_items(sizes.iter().map(|(_, size)| *size), MAX_PAGE_BYTES);
    let ids = sizes[..entry_count].iter().map(|(key, _)| entry_ids.start + (key - start) as u32);
    let next_id = ids.clone().next_back().map_or(entry_ids.end, |id| id + 1);
    let entries = load_entries(&mut transaction, run_id, ids, includes_data).await?;
    entry_ids.start = next_id;
    transaction.end_read().await.map(|()| entries)
}

/// Returns the step's latest `step_completed` entry.
pub async fn find_step_completion(
    store: &Store,
    run_id: RunId,
    step_index: usize,
) -> Result<Option<Entry>> {
    let (start, end) = (build_entry_key(run_id, 0), build_entry_key(RunId(run_id.0 + 1), 0));
    let values = values![start, end, step_index as i64];
    Session::open_reader(store).await?.fetch_optional(SELECT_LAST_STEP_COMPLETION, &values).await
}

/// Returns the run's artifacts in key order, or only the one with `key`.
pub async fn list_artifacts(
    store: &Store,
    run_id: RunId,
    key: Option<&Name>,
    includes_content: bool,
) -> Result<Vec<Artifact>> {
    load_artifacts(&mut Session::open_reader(store).await?, run_id, key, includes_content).await
}

/// Removes a page from the start of `artifacts`, which are in key order, and returns those artifacts
/// with their content.
pub async fn load_artifact_page(
    store: &Store,
    run_id: RunId,
    artifacts: &mut &[Artifact],
) -> Result<Vec<Artifact>> {
    let sizes = artifacts.iter().map(|artifact| size_of::<Artifact>() + artifact.bytes as usize);
    let page =
        artifacts.split_off(..count_fitting_items(sizes, MAX_PAGE_BYTES)).unwrap_or_default();
    let Some((first, last)) = page.first().zip(page.last()) else { return Ok(Vec::new()) };
    let values = values![run_id.0, &first.key, &last.key];
    Session::open_reader(store).await?.fetch_all(SELECT_ARTIFACT_RANGE, &values).await
}

/// Returns the plan that was last published for `workflow`.
pub async fn load_published_plan(store: &Store, workflow: &Name) -> Result<Option<Arc<Plan>>> {
    match load_policy(store).await?.workflows.get(workflow) {
        Some(hash) => load_plan(&mut Session::open_reader(store).await?, hash).await,
        None => Ok(None),
    }
}

/// Returns the run that the inbox row `row_id` started, or else whether the row still exists.
pub async fn resolve_run_receipt(store: &Store, row_id: i64) -> Result<Result<RunId, bool>> {
    let mut transaction = Transaction::begin_read(store).await?;
    let run_id = find_run_by_key(&mut transaction, &format_receipt_key(row_id)).await?;
    let sql = "SELECT id FROM @inbox WHERE id = ? AND handler IS NULL";
    let has_row = !transaction.fetch_rows(sql, &values![row_id]).await?.is_empty();
    transaction.end_read().await.map(|()| run_id.ok_or(has_row))
}

/// Returns the unpublished workflows for which inbox rows are held.
pub async fn list_awaited_workflows(store: &Store) -> Result<Vec<Name>> {
    let sql = "SELECT DISTINCT workflow FROM @inbox WHERE held_for = ? AND workflow IS NOT NULL";
    Session::open_reader(store).await?.fetch_all(sql, &values![PARKED_QUEUE]).await
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunCopy {
    pub run: Run,
    pub definition: Arc<Plan>,
    pub events: Vec<Entry>,
    pub artifacts: Vec<Artifact>,
}

/// Returns the run followed by its descendants, or an empty list if `root_id` does not exist.
pub async fn copy_run(store: &Store, root_id: RunId) -> Result<Vec<RunCopy>> {
    let (mut transaction, mut copies) = (Transaction::begin_read(store).await?, Vec::new());
    for (run, definition) in load_run_tree(&mut transaction, root_id, false).await? {
        let events = load_entries(&mut transaction, run.id, 1..=run.entries, true).await?;
        let artifacts = load_artifacts(&mut transaction, run.id, None, true).await?;
        copies.push(RunCopy { run, definition, events, artifacts });
    }
    transaction.end_read().await.map(|()| copies)
}

/// Returns the runs of an export, as of one snapshot, and the total size of their data.
pub async fn load_exported_runs(
    store: &Store,
    root_id: RunId,
) -> Result<(Vec<(Run, Arc<Plan>)>, usize)> {
    let mut transaction = Transaction::begin_read(store).await?;
    let (runs, mut total_bytes) = (load_run_tree(&mut transaction, root_id, true).await?, 0);
    for (run, _) in &runs {
        let (first, last) = (build_entry_key(run.id, 1), build_entry_key(run.id, run.entries));
        let sizes: [Option<i64>; 2] =
            transaction.fetch_one(SELECT_RUN_SIZE, &values![first, last, run.id.0]).await?;
        total_bytes += sizes.iter().flatten().sum::<i64>() as usize;
    }
    transaction.end_read().await.map(|()| (runs, total_bytes))
}

/// Returns the run followed by its descendants. An export is for another store, where this store's
/// ids are invalid, so it also includes detached and awaited runs.
async fn load_run_tree(
    transaction: &mut Transaction,
    root_id: RunId,
    is_export: bool,
) -> Result<Vec<(Run, Arc<Plan>)>> {
    let (mut pending_ids, mut seen_ids, mut runs) = (vec![root_id], BTreeSet::new(), Vec::new());
    while let Some(run_id) = pending_ids.pop() {
        if !seen_ids.insert(run_id) {
            continue;
        }
        let loaded = workflows::load_run(transaction, run_id).await?.filter(|(run, _)| {
            is_export || run_id == root_id || run.origin.is_some_and(|origin| !origin.detached)
        });
        let Some((run, definition)) = loaded else { continue };
        let keys = build_entry_keys(run_id, 1..=run.entries).collect();
        let add_children =
            |_, entry: Entry| pending_ids.extend(entry.runs.iter().map(|(_, id)| RunId(*id)));
        visit_entries(transaction, keys, &[], false, add_children).await?;
        let state_ids = is_export.then_some(run.state.entry).into_iter();
        let state_entry = load_entries(transaction, run_id, state_ids, true).await?.pop();
        if let Some(state) = state_entry.and_then(|entry| entry.data) {
            pending_ids.extend(Run::list_referenced_runs(&definition, &state));
        }
        runs.push((run, definition));
    }
    Ok(runs)
}

/// Atomically stores `copies` as new runs, and returns the id of the first. A parent must precede
/// its children.
pub async fn insert_run_copies(store: &Store, copies: &[RunCopy], is_fork: bool) -> Result<RunId> {
    write_transaction!(store, |transaction| {
        let ids = allocate_ids(transaction, "@run_ids", copies.len()).await?;
        let source_ids = copies.iter().map(|copy| copy.run.id);
        let new_ids = BTreeMap::from_iter(source_ids.zip(ids.iter().copied().map(RunId)));
        // The plan of each run's topmost copied ancestor.
        let mut root_plans = BTreeMap::<RunId, Arc<Plan>>::new();
        for RunCopy { mut run, definition, mut events, artifacts } in copies.iter().cloned() {
            let (source, run_id) = (run.id, new_ids[&run.id]);
            let inherited_plan = run.origin.and_then(|origin| root_plans.get(&origin.branch.run));
            let root_plan = Arc::clone(inherited_plan.unwrap_or(&definition));
            let map_id = |id| new_ids.get(&id).copied();
            run.remap_run_ids((&definition, &root_plan), &mut events, map_id, !is_fork);
            root_plans.insert(source, root_plan);
            store_plan(transaction, &definition).await?;
            let changes = &mut transaction.changes.workflows;
            changes.locked_runs.insert(run_id, Some((run, definition)));
            for entry in events {
                changes.new_entries.insert(build_entry_key(run_id, entry.id), entry);
            }
            apply_input(transaction, run_id, Input::Copied { source, is_fork });
            let contents = BTreeMap::from_iter(artifacts.into_iter().filter_map(|artifact| {
                Some(((run_id, artifact.key.clone()), artifact.into_content()?))
            }));
            write_artifacts(transaction, &contents).await?;
        }
        transaction.changes.audited_count = 1;
        RunId(ids[0])
    })
}
