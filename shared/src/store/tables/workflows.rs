//! The `runs`, `plans`, `timeline` and `artifacts` tables, and the runs' rows in `job_keys`.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::value::RawValue;

use crate::model::{Json, Name, RunId};
use crate::store::engine::{
    Conflict, Session, Transaction, build_id_condition, impl_column, impl_row, parse_json, to_json,
    values,
};
use crate::store::types::{Artifact, ArtifactContent, ArtifactKind, Error, Result};
use crate::workflow::{Entry, Plan, Run, TimelineEvent};

const MAX_CACHED_PLANS: usize = 256;

const TIMELINE_TABLE: &str = "@timeline (id, step, event, detail, data)";
const ARTIFACTS_TABLE: &str = "@artifacts (run_id, name, bytes, stored_at, kind, content)";

/// Returns `None` if `record` is corrupt.
pub(crate) fn parse_run(record: Option<&[u8]>) -> Option<Run> {
    parse_json(record, "run").ok()?
}

pub(crate) async fn load_run(
    session: &mut Session,
    run_id: RunId,
) -> Result<Option<(Run, Arc<Plan>)>> {
    let sql = "SELECT record FROM @runs WHERE id = ?";
    let rows = session.fetch_rows(sql, &values![run_id.0]).await?;
    let Some(row) = rows.first() else { return Ok(None) };
    let run = parse_run(row.decode()?).ok_or(Error::Corrupt("run"))?;
    let plan = load_plan(session, &run.hash).await?.ok_or(Error::Corrupt("plan"))?;
    Ok(Some((run, plan)))
}

/// Returns the name of the key that maps an inbox row to the run that it started.
pub(crate) fn format_receipt_key(row_id: i64) -> String {
    format!("r,,{row_id}")
}

/// The `job_id` of a run's key is the negated run id.
pub(crate) async fn find_run_by_key(session: &mut Session, key: &str) -> Result<Option<RunId>> {
    let sql = "SELECT job_id FROM @job_keys WHERE name = ?";
    Ok(session.fetch_optional(sql, &values![key]).await?.map(|owner_id: i64| RunId(-owner_id)))
}

/// Returns `None` if the plan is missing or corrupt.
pub(crate) async fn load_plan(session: &mut Session, hash: &str) -> Result<Option<Arc<Plan>>> {
    if let Some(plan) = session.store.plan_cache().lock().get(hash) {
        return Ok(Some(Arc::clone(plan)));
    }
    let sql = "SELECT document FROM @plans WHERE hash = ?";
    let rows = session.fetch_rows(sql, &values![hash]).await?;
    let plan: Option<Arc<Plan>> =
        rows.first().and_then(|row| parse_json(row.decode().ok()?, "plan").ok()?);
    let mut cache = session.store.plan_cache().lock();
    if cache.len() == MAX_CACHED_PLANS {
        cache.clear();
    }
    cache.extend(plan.clone().map(|plan| (hash.to_owned(), plan)));
    Ok(plan)
}

/// Stores `plan`, which is immutable and keyed by its hash, at most once per transaction.
pub(crate) async fn store_plan(transaction: &mut Transaction, plan: &Plan) -> Result<()> {
    if transaction.changes.workflows.stored_plan_hashes.insert(plan.hash().into()) {
        store_plan_document(transaction, plan.hash(), &to_json(plan)).await?;
    }
    Ok(())
}

/// If the plan exists, only takes a shared lock on it, which prevents retention from deleting it.
pub(crate) async fn store_plan_document(
    session: &mut Session,
    hash: &str,
    document: &str,
) -> Result<()> {
    let sql = format!("SELECT 1 FROM @plans WHERE hash = ? {}", session.get_dialect().share_lock);
    if session.fetch_rows(&sql, &values![hash]).await?.is_empty() {
        let row = values![hash, document];
        session.insert_rows("@plans (hash, document)", &[row], Conflict::Keep).await?;
    }
    Ok(())
}

// Decodes the `detail` and `data` columns.
impl_column!(reader: Entry => {
    let (detail, data): (_, Option<&[u8]>) = reader.read()?;
    let entry: Entry = parse_json(detail, "timeline")?.ok_or(Error::Corrupt("timeline"))?;
    let data = data.map(Json::from_stored).transpose().map_err(|_| Error::Corrupt("timeline"))?;
    Entry { data, ..entry }
});

pub(crate) fn build_entry_key(run_id: RunId, entry_id: u32) -> i64 {
    run_id.0 << Entry::ID_BITS | i64::from(entry_id)
}

pub(crate) fn build_entry_keys(
    run_id: RunId,
    entry_ids: impl Iterator<Item = u32>,
) -> impl Iterator<Item = i64> {
    entry_ids.map(move |entry_id| build_entry_key(run_id, entry_id))
}

/// Calls `visit` for each entry in `keys`, including unwritten ones, that has one of `events`, or any
/// event if that is empty. A run's entries are visited in order. Corrupt entries are skipped.
pub(crate) async fn visit_entries(
    transaction: &mut Transaction,
    mut keys: Vec<i64>,
    events: &[TimelineEvent],
    includes_data: bool,
    mut visit: impl FnMut(RunId, Entry),
) -> Result<()> {
    let get_run_id = |key: i64| RunId(key >> Entry::ID_BITS);
    keys.sort_unstable();
    let new_entries = &transaction.changes.workflows.new_entries;
    let unwritten_keys = Vec::from_iter(keys.extract_if(.., |key| new_entries.contains_key(key)));
    let names = Vec::from_iter(events.iter().map(|event| format!("'{}'", <&str>::from(event))));
    let event_condition = match events {
        [] => String::new(),
        _ => format!("AND event IN ({})", names.join(",")),
    };
    let data_column = if includes_data { "data" } else { "CAST(NULL AS text)" };
    for chunk in keys.chunks(10_000) {
        let (id_condition, values) = build_id_condition("id", chunk);
        let sql = format!(
            "SELECT detail, {data_column}, id FROM @timeline
             WHERE {id_condition} {event_condition} ORDER BY id"
        );
        for row in transaction.fetch_rows(&sql, &values).await? {
            if let Ok((entry, key)) = row.decode() {
                visit(get_run_id(key), entry);
            }
        }
    }
    for key in unwritten_keys {
        let entry = &transaction.changes.workflows.new_entries[&key];
        if events.is_empty() || events.contains(&entry.event) {
            visit(get_run_id(key), entry.clone());
        }
    }
    Ok(())
}

pub(crate) async fn load_entries(
    transaction: &mut Transaction,
    run_id: RunId,
    entry_ids: impl Iterator<Item = u32>,
    includes_data: bool,
) -> Result<Vec<Entry>> {
    let (keys, mut entries) = (build_entry_keys(run_id, entry_ids).collect(), Vec::new());
    visit_entries(transaction, keys, &[], includes_data, |_, entry| entries.push(entry)).await?;
    Ok(entries)
}

pub(crate) async fn write_new_entries(transaction: &mut Transaction) -> Result<()> {
    let entries = std::mem::take(&mut transaction.changes.workflows.new_entries);
    let serialized = Vec::from_iter(entries.into_iter().map(|(key, mut entry)| {
        let (data, step) = (entry.data.take(), entry.step.map(|step| step as i64));
        (key, step, <&str>::from(entry.event), to_json(&entry), data)
    }));
    let rows = serialized.iter().map(|(key, step, event, detail, data)| {
        values![*key, *step, *event, detail, data.as_ref().map(Json::as_str)]
    });
    transaction.append_rows(TIMELINE_TABLE, &Vec::from_iter(rows)).await
}

impl_column!(variant ArtifactKind);
impl_column!(json Box<RawValue>, "artifact");
impl_row!(Artifact { key, kind, bytes, stored_at, content });

/// Returns the run's artifacts in key order, or only the one with `key`.
pub(crate) async fn load_artifacts(
    session: &mut Session,
    run_id: RunId,
    key: Option<&Name>,
    includes_content: bool,
) -> Result<Vec<Artifact>> {
    let content_column = if includes_content { "content" } else { "CAST(NULL AS text)" };
    let sql = format!(
        "SELECT name, kind, bytes, stored_at, {content_column} FROM @artifacts
         WHERE run_id = ? AND name = coalesce(?, name) ORDER BY name"
    );
    session.fetch_all(&sql, &values![run_id.0, key.map(|key| &**key)]).await
}

pub(crate) async fn write_artifacts(
    transaction: &mut Transaction,
    artifacts: &BTreeMap<(RunId, Name), ArtifactContent>,
) -> Result<()> {
    let rows = Vec::from_iter(artifacts.iter().map(|((run_id, key), content)| {
        let (byte_count, kind) = (content.to_bytes().len() as i64, <&str>::from(content.kind));
        values![run_id.0, key, byte_count, transaction.now, kind, content.json.get()]
    }));
    transaction.insert_rows(ARTIFACTS_TABLE, &rows, Conflict::Replace(2)).await
}
