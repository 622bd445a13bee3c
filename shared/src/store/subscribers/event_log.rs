//! Writes a transaction's events and metrics, under the lock of one log writer.

use std::ops::RangeInclusive;

use crate::model::{Event, LogEntry, Name};
use crate::store::engine::{Transaction, to_json, values};
use crate::store::tables::metrics::write_metrics;
use crate::store::types::{EventChanges, Result, format_id_list};

/// Transactions that share a writer commit serially, so a cursor with one position per writer
/// misses no event.
pub(crate) const LOG_WRITER_COUNT: i64 = 16;
/// Equal events of the jobs in one aligned range of this many ids can share a row.
const JOB_GROUP_SIZE: i64 = 64;
const EVENTS_TABLE: &str =
    "@events (writer, at, attempt, job_id, event, queue, handler, jobs, error)";

struct NewEventRow<'a> {
    event: Event,
    /// Empty for a run's event.
    queue: &'a str,
    /// The workflow, for a run's event.
    handler: &'a Name,
    attempt: i64,
    /// The highest job id, in a row that a search by job id must find.
    job_id: Option<i64>,
    /// The ids of the other jobs, or of the runs.
    id_list: String,
    error: Option<String>,
}

impl<'a> NewEventRow<'a> {
    fn new(event: Event, queue: &'a str, handler: &'a Name, ids: &[i64]) -> Self {
        let id_list = format_id_list(ids.iter().copied());
        Self { event, queue, handler, attempt: 0, job_id: None, id_list, error: None }
    }
}

pub(crate) async fn apply_changes(transaction: &mut Transaction) -> Result<()> {
    let changes = std::mem::take(&mut transaction.changes.events);
    if changes.attempts.is_empty() && changes.entries.is_empty() && changes.runs.is_empty() {
        return Ok(());
    }
    let (writer, now) = (transaction.shard % LOG_WRITER_COUNT, transaction.now);
    transaction.acquire_locks(&[&format!("log,{writer}")]).await?;
    let event_rows = build_event_rows(&changes);
    let rows = Vec::from_iter(event_rows.iter().map(|row| {
        let NewEventRow { event, queue, handler, attempt, job_id, ref id_list, .. } = *row;
        let error = row.error.as_deref();
        values![writer, now, attempt, job_id, event.as_str(), queue, handler, id_list, error]
    }));
    transaction.append_rows(EVENTS_TABLE, &rows).await?;
    write_metrics(transaction, writer, &changes.histograms).await
}

/// Returns the `job_id` values of the rows that may have an event of job `id`.
pub(crate) fn get_row_keys(id: i64) -> RangeInclusive<i64> {
    id..=id | (JOB_GROUP_SIZE - 1)
}

fn can_share_row(entry: &LogEntry, next: &LogEntry) -> bool {
    let job_ids = entry.job.zip(next.job);
    job_ids.is_some_and(|(id, next_id)| id < next_id && get_row_keys(id.0).contains(&next_id.0))
        && entry.workflow.or(next.workflow).is_none()
        && (entry.event, &entry.queue, &entry.handler, &entry.error)
            == (next.event, &next.queue, &next.handler, &next.error)
}

fn build_event_rows(changes: &EventChanges) -> Vec<NewEventRow<'_>> {
    let attempts =
        changes.attempts.iter().map(|((event, queue, handler, number), job_ids)| NewEventRow {
            attempt: (*number).into(),
            ..NewEventRow::new(*event, queue, handler, job_ids)
        });
    let entries = changes.entries.chunk_by(can_share_row).map(|group| {
        let (entry, other_entries) = group.split_last().expect("`chunk_by` yields no empty slice");
        let other_job_ids = other_entries.iter().map(LogEntry::get_subject_id);
        let ids = Vec::from_iter(other_job_ids.chain(entry.workflow.map(|id| id.0)));
        let queue = entry.queue.as_deref();
        NewEventRow {
            job_id: entry.job.map(|id| id.0),
            error: entry.error.as_ref().map(to_json),
            ..NewEventRow::new(entry.event, queue.unwrap_or(""), &entry.handler, &ids)
        }
    });
    // Events with equal timestamps are read in row order, so run starts come first and run ends last.
    let (run_starts, other_run_events): (Vec<_>, Vec<_>) = (changes.runs.iter())
        .map(|((event, workflow), run_ids)| NewEventRow::new(*event, "", workflow, run_ids))
        .partition(|row| row.event == Event::WorkflowStarted);
    run_starts.into_iter().chain(attempts).chain(entries).chain(other_run_events).collect()
}
