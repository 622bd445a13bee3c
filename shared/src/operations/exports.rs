//! Copies a run: within the store as a fork, or to a file that any store can replay.

use std::{collections::BTreeSet, sync::Arc};

use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::json_writer::{JsonWriter, split_at_attempts};
use super::workflows::{build_not_found_error, resolve_run_id};
use super::{Error, Result};
use crate::model::{Invalid, RunId};
use crate::store::{self, LogFilter, RunCopy, RunReceipt, Store};
use crate::workflow::{Plan, Run, RunRef};

const FORMAT: &str = "shiftboss-workflow-run";
const VERSION: u32 = 1;
pub const MAX_EXPORT_BYTES: usize = 512 << 20;
const PAGE_SIZE: usize = 1000;
const LOG_PAGE_SIZE: usize = 5000;

#[derive(Deserialize)]
struct Header {
    format: String,
    version: u32,
}

#[derive(Deserialize)]
struct ExportBody {
    checksum: String,
    related: Vec<RunCopy>,
}

/// Hashes the serialized content, so that white space in the file does not matter.
fn compute_checksum(copies: &[RunCopy]) -> String {
    hex::encode(Sha256::digest(serde_json::to_vec(copies).expect("a copy has only string keys")))
}

pub async fn fork_run(store: &Store, run: RunRef) -> Result<RunReceipt> {
    let copies = store::workflows::copy_run(store, resolve_run_id(store, run).await?).await?;
    let root_id = copies.first().ok_or_else(|| build_not_found_error(run))?.run.id;
    let store = store::events::with_audit_action(store, "workflow fork", root_id);
    let id = store::workflows::insert_run_copies(&store, &copies, true).await?;
    Ok(RunReceipt { id, deduplicated: false })
}

/// A run, its children and the runs that it waits for, as of one snapshot. Their timelines are
/// append-only, so they are read later, in pages.
pub struct Export(Vec<(Run, Arc<Plan>)>);

pub async fn open_export(store: &Store, run: RunRef) -> Result<Export> {
    let id = resolve_run_id(store, run).await?;
    match store::workflows::load_exported_runs(store, id).await? {
        (runs, _) if runs.is_empty() => Err(build_not_found_error(run)),
        (_, byte_count) if byte_count > MAX_EXPORT_BYTES => Err(build_size_error(id)),
        (runs, _) => Ok(Export(runs)),
    }
}

impl Export {
    pub async fn write_json(
        &self,
        store: &Store,
        writer: &mut JsonWriter<impl AsyncFnMut(Vec<u8>) -> Result<()>>,
    ) -> Result<()> {
        let (root, plan) = &self.0[0];
        writer.write_text(format!(r#"{{"format":"{FORMAT}","version":{VERSION},"#)).await?;
        // The hashed text is what `compute_checksum` serializes: an array of `RunCopy`.
        writer.hasher = Some(Sha256::new_with_prefix("[{"));
        let job_ids = write_copy_fields(store, root, plan, writer).await?;
        let mut hasher = writer.hasher.take().unwrap_or_default().chain_update("}");
        writer.write_text(r#","related":["#).await?;
        for (run, plan) in &self.0[1..] {
            writer.write_text(writer.get_separator()).await?;
            writer.hasher = Some(hasher.chain_update(","));
            writer.write_text("{").await?;
            write_copy_fields(store, run, plan, writer).await?;
            writer.write_text("}").await?;
            hasher = writer.hasher.take().unwrap_or_default();
        }
        let checksum = hex::encode(hasher.chain_update("]").finalize());
        writer.write_value(r#"],"checksum":"#, checksum).await?;
        // The remaining fields are informational, and a replay ignores them.
        writer.write_text(r#","jobs":["#).await?;
        write_jobs(store, &job_ids, writer).await?;
        writer.write_text(r#"],"logs":["#).await?;
        write_log(store, root.id, writer).await?;
        let summary = root.build_summary(plan);
        writer.write_value(r#"],"signals":"#, summary.signals).await?;
        writer.write_value(r#","waits":"#, summary.waiting_for.as_slice()).await?;
        if writer.byte_count >= MAX_EXPORT_BYTES {
            return Err(build_size_error(root.id));
        }
        writer.write_text("}").await
    }
}

/// Writes the fields of a [`RunCopy`], and returns the ids of the run's jobs.
async fn write_copy_fields(
    store: &Store,
    run: &Run,
    plan: &Plan,
    writer: &mut JsonWriter<impl AsyncFnMut(Vec<u8>) -> Result<()>>,
) -> Result<Vec<i64>> {
    writer.write_value(r#""run":"#, run).await?;
    writer.write_value(r#","definition":"#, plan).await?;
    writer.write_text(r#","events":["#).await?;
    let (mut entry_ids, mut job_ids) = (1..run.entries + 1, Vec::new());
    while !entry_ids.is_empty() {
        let entries =
            store::workflows::load_timeline_page(store, run.id, &mut entry_ids, true).await?;
        job_ids.extend(entries.iter().flat_map(|entry| &entry.jobs).map(|(_, id)| *id));
        writer.write_items(entries).await?;
    }
    writer.write_text(r#"],"artifacts":["#).await?;
    writer.write_artifacts(store, run.id).await?;
    // Fails if retention has deleted the run, whose pages may then be incomplete.
    resolve_run_id(store, RunRef::Run(run.id)).await?;
    writer.write_text("]").await.map(|()| job_ids)
}

async fn write_jobs(
    store: &Store,
    mut ids: &[i64],
    writer: &mut JsonWriter<impl AsyncFnMut(Vec<u8>) -> Result<()>>,
) -> Result<()> {
    while !ids.is_empty() {
        for job in store::jobs::load_job_page(store, &mut ids, PAGE_SIZE).await?.into_iter().rev() {
            if !job.has_omitted_attempts() {
                writer.write_items([job]).await?;
                continue;
            }
            let json = serde_json::to_string(&job).expect("a job has only string keys");
            let (head, tail) = split_at_attempts(json);
            writer.write_text(format!("{}{head}", writer.get_separator())).await?;
            writer.write_attempts(store, job.id, job.attempt_count).await?;
            writer.write_text(tail).await?;
        }
    }
    Ok(())
}

/// Writes the log of run `id`, oldest first. A search returns the newest first, so a first pass
/// finds the range of positions of each page.
async fn write_log(
    store: &Store,
    id: RunId,
    writer: &mut JsonWriter<impl AsyncFnMut(Vec<u8>) -> Result<()>>,
) -> Result<()> {
    let filter = LogFilter { workflow: Some(id), ..LogFilter::default() };
    let (mut ranges, mut end) = (Vec::new(), i64::MAX);
    loop {
        let entries = store::events::search_log(store, &filter, end, LOG_PAGE_SIZE).await?;
        let Some((newest, oldest)) = entries.first().zip(entries.last()) else { break };
        ranges.push(oldest.0..newest.0 + 1);
        end = oldest.0;
    }
    for range in ranges.into_iter().rev() {
        // Running jobs may have added entries to `range` since the first pass.
        let mut entries =
            store::events::search_log(store, &filter, range.end, 2 * LOG_PAGE_SIZE).await?;
        entries.retain(|(position, _)| range.contains(position));
        entries.reverse();
        while !entries.is_empty() {
            let entry_count = store::events::complete_log_page(store, &mut entries).await?;
            writer.write_items(entries.drain(..entry_count).map(|(_, entry)| entry)).await?;
        }
    }
    Ok(())
}

fn build_size_error(run: RunId) -> Error {
    Error::Refused(format!(
        "run {run} is over the limit of {} MiB for an export",
        MAX_EXPORT_BYTES >> 20
    ))
}

/// An export that has passed its checksum and consistency checks.
pub struct Import(Vec<RunCopy>);

impl std::str::FromStr for Import {
    type Err = Invalid;

    fn from_str(text: &str) -> std::result::Result<Self, Invalid> {
        let corrupt =
            |cause: &dyn std::fmt::Display| Invalid(format!("the export is corrupt: {cause}"));
        let Header { format, version } =
            serde_json::from_str(text).map_err(|error| corrupt(&error))?;
        if format != FORMAT {
            return Err(Invalid("it is not the export of a workflow run".into()));
        } else if version > VERSION {
            return Err(Invalid(format!(
                "the export has version {version}, but this shiftboss supports only {VERSION}; upgrade it"
            )));
        }
        let body: ExportBody = serde_json::from_str(text).map_err(|error| corrupt(&error))?;
        let root = serde_json::from_str(text).map_err(|error| corrupt(&error))?;
        let copies: Vec<RunCopy> = [root].into_iter().chain(body.related).collect();
        let ids: BTreeSet<RunId> = copies.iter().map(|copy| copy.run.id).collect();
        if compute_checksum(&copies) != body.checksum {
            Err(corrupt(&"its checksum does not match, so it has changed since it was written"))
        } else if ids.len() < copies.len()
            || !copies.iter().all(|copy| copy.run.is_consistent(&copy.definition, &copy.events))
        {
            Err(corrupt(&"a run does not fit its definition and its events"))
        } else {
            Ok(Self(copies))
        }
    }
}

pub async fn replay_run(store: &Store, Import(copies): &Import) -> Result<RunReceipt> {
    let source = format!("{} {}", copies[0].definition.get_name(), copies[0].run.id);
    let id = store::workflows::insert_run_copies(
        &store::events::with_audit_action(store, "workflow replay", source),
        copies,
        false,
    )
    .await?;
    Ok(RunReceipt { id, deduplicated: false })
}
