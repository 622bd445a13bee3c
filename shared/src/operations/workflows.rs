//! Starts, reads and controls workflow runs.

use std::sync::Arc;

use super::{Error, Page, Paging, Result};
use crate::model::{Invalid, Json, Name, NewJob, RunId};
use crate::store::events::{get_principal, with_audit_action};
use crate::store::workflows;
use crate::store::{Artifact, ArtifactContent, NewRun, RunFilter, RunReceipt, RunRecord, Store};
use crate::workflow::{Answer, Entry, Input, Plan, Run, RunRef, RunSummary};

#[derive(Debug, Clone)]
pub enum Source {
    /// The plan that supervisors have published under this name.
    Published(Name),
    Inline(Arc<Plan>),
}

/// With a revision, `Pause`, `Resume`, `Retry` and `Cancel` apply only if the run is still at it.
#[derive(Debug, Clone)]
pub enum RunCommand {
    /// Buffered until any wait consumes it.
    Signal(Name, Json),
    /// Bound to one wait.
    Answer {
        signal: Name,
        data: Json,
        wait_id: Option<u32>,
    },
    Pause(Option<u32>),
    Resume(Option<u32>),
    Retry(Option<u32>),
    Cancel(Option<u32>),
    /// Rewinds to the step with this index or name.
    Rewind(String),
}

impl RunCommand {
    /// Returns the audit action of `signal`, or `None` if it is not an answer by default.
    fn get_answer_action(signal: &str) -> Option<&'static str> {
        match signal {
            "approval" => Some("workflow approve"),
            "rejected" => Some("workflow reject"),
            "input" => Some("workflow input"),
            _ => None,
        }
    }

    /// Without `buffer`, `approval`, `rejected`, `input` and any signal with a `wait_id` are answers.
    pub fn from_signal(
        signal: Name,
        data: Json,
        wait_id: Option<u32>,
        buffer: Option<bool>,
    ) -> Result<Self> {
        let is_answer = wait_id.is_some() || Self::get_answer_action(&signal).is_some();
        match (buffer.unwrap_or(!is_answer), wait_id) {
            (true, Some(_)) => {
                Err(Invalid("`wait` cannot be combined with `buffer`".into()).into())
            }
            (true, None) => Ok(Self::Signal(signal, data)),
            (false, _) => Ok(Self::Answer { signal, data, wait_id }),
        }
    }
}

pub(super) fn build_not_found_error(run: impl std::fmt::Display) -> Error {
    Error::NotFound(format!("there is no run {run}"))
}

pub(super) async fn find_run(store: &Store, run: RunRef) -> Result<(Run, Arc<Plan>)> {
    let id = match run {
        RunRef::Run(id) => id,
        RunRef::Inbox(row) => workflows::resolve_run_receipt(store, row).await?.map_err(|is_pending| match is_pending {
            true => Error::Refused(format!(
                "run {run} is still in the inbox, until a supervisor that has its workflow starts it"
            )),
            false => build_not_found_error(run),
        })?,
    };
    workflows::load_run(store, id).await?.ok_or_else(|| build_not_found_error(run))
}

pub async fn start_run(
    store: &Store,
    source: Source,
    payload: Json,
    idempotency_key: Option<String>,
) -> Result<RunReceipt> {
    Run::validate_payload(&payload)?;
    NewJob::check_idempotency_key(idempotency_key.as_deref())?;
    let plan = match source {
        Source::Inline(plan) => plan,
        Source::Published(name) => workflows::load_published_plan(store, &name).await?.ok_or_else(|| {
            Error::NotFound(format!(
                "there is no workflow {name}; put {name}.toml in workflows/ beside the config file"
            ))
        })?,
    };
    Ok(workflows::start_run(store, &NewRun { plan, payload, idempotency_key }).await?)
}

/// Lists the runs that match `filter`, newest first.
pub async fn list_runs(
    store: &Store,
    filter: &RunFilter,
    paging: Paging,
) -> Result<Page<RunSummary>> {
    let limit = paging.limit.saturating_add(1);
    let runs = workflows::list_runs(store, filter, paging.cursor, paging.offset, limit).await?;
    Ok(Page::from_items(runs.into_iter().map(|run| (run.id.0, run)), paging))
}

pub async fn get_run(store: &Store, run: RunRef) -> Result<RunRecord> {
    let id = find_run(store, run).await?.0.id;
    workflows::load_run_record(store, id).await?.ok_or_else(|| build_not_found_error(run))
}

/// Lists the entries of `run`, oldest first.
pub async fn list_timeline_entries(
    store: &Store,
    run: RunRef,
    paging: Paging,
) -> Result<Page<Entry>> {
    let (run, _) = find_run(store, run).await?;
    let clamp_entry_id = |entry: usize| entry.min(run.entries as usize + 1) as u32;
    let first =
        (paging.cursor.unwrap_or(0) as usize).saturating_add(paging.offset).saturating_add(1);
    let mut entry_ids = clamp_entry_id(first)..clamp_entry_id(first.saturating_add(paging.limit));
    let items = workflows::load_timeline_page(store, run.id, &mut entry_ids, false).await?;
    Ok(Page {
        items,
        cursor: (entry_ids.start <= run.entries).then(|| i64::from(entry_ids.start) - 1),
    })
}

async fn find_step_completion(store: &Store, id: RunId, plan: &Plan, step: &str) -> Result<Entry> {
    let index = plan.find_step_index(step).ok_or_else(|| {
        let last = plan.list_step_views().len() - 1;
        Invalid(format!("{} has no step {step:?}; give a name, or 0 to {last}", plan.get_name()))
    })?;
    let entry = workflows::find_step_completion(store, id, index).await?;
    entry.ok_or_else(|| Error::NotFound(format!("run {id} has not completed step {step}")))
}

/// Returns the state after the latest completion of `step`, an index or a name.
pub async fn get_state_at_step(store: &Store, run: RunRef, step: &str) -> Result<Json> {
    let (run, plan) = find_run(store, run).await?;
    Ok(find_step_completion(store, run.id, &plan, step).await?.data.unwrap_or_default())
}

pub async fn execute_run_command(
    store: &Store,
    run: RunRef,
    command: RunCommand,
) -> Result<RunSummary> {
    let (Run { id, entries: observed_entry_count, .. }, plan) = find_run(store, run).await?;
    let make_conditional = |action, input: Input, if_revision| match if_revision {
        Some(revision) => (action, String::new(), Input::IfRevision(revision, input.into())),
        None => (action, String::new(), input),
    };
    let (action, detail, input) = match command {
        RunCommand::Pause(revision) => make_conditional("workflow pause", Input::Pause, revision),
        RunCommand::Resume(revision) => {
            make_conditional("workflow resume", Input::Resume, revision)
        }
        RunCommand::Retry(revision) => {
            make_conditional("workflow retry", Input::Retry(None), revision)
        }
        RunCommand::Cancel(revision) => {
            make_conditional("workflow cancel", Input::Cancel, revision)
        }
        RunCommand::Rewind(step) => {
            let entry = find_step_completion(store, id, &plan, &step).await?;
            ("workflow rewind", step, Input::Rewind(entry.into(), Default::default()))
        }
        RunCommand::Signal(name, data) => {
            ("workflow signal", name.to_string(), Input::Signal { name, data, at: None })
        }
        RunCommand::Answer { signal, data, wait_id } => {
            let action = RunCommand::get_answer_action(&signal).unwrap_or("workflow signal");
            let detail = wait_id.map_or(signal.to_string(), |id| format!("{signal} wait={id}"));
            let principal = get_principal(store).into();
            let answer = Answer { signal, data, wait_id, principal, observed_entry_count };
            (action, detail, Input::Answer(answer))
        }
    };
    let store = with_audit_action(store, action, format!("{id} {detail}").trim_end());
    let outcome = workflows::send_run_input(&store, id, &input).await?;
    let outcome = outcome.ok_or_else(|| build_not_found_error(run))?;
    outcome.map_err(|rejection| Error::Refused(format!("run {id} {rejection}")))
}

pub async fn list_artifacts(
    store: &Store,
    run: RunRef,
    with_content: bool,
) -> Result<Vec<Artifact>> {
    let id = find_run(store, run).await?.0.id;
    Ok(workflows::list_artifacts(store, id, None, with_content).await?)
}

pub async fn resolve_run_id(store: &Store, run: RunRef) -> Result<RunId> {
    Ok(find_run(store, run).await?.0.id)
}

pub async fn get_artifact(store: &Store, run: RunRef, key: &Name) -> Result<Artifact> {
    let id = find_run(store, run).await?.0.id;
    let artifact = workflows::list_artifacts(store, id, Some(key), true).await?.pop();
    artifact.ok_or_else(|| Error::NotFound(format!("run {run} has no artifact {key}")))
}

/// Returns the stored artifact without its content.
pub async fn put_artifact(
    store: &Store,
    run: RunRef,
    key: &Name,
    bytes: &[u8],
) -> Result<Artifact> {
    let content = ArtifactContent::from_file_bytes(bytes)?;
    let id = find_run(store, run).await?.0.id;
    let audited_store = with_audit_action(store, "workflow artifact", format!("{id} {key}"));
    workflows::put_artifact(&audited_store, id, key, content).await?;
    let artifact = workflows::list_artifacts(store, id, Some(key), false).await?.pop();
    artifact.ok_or_else(|| build_not_found_error(run))
}
