//! Reads the event log, the audit log, metrics and burial causes.

use std::time::Duration;

use super::{Error, Inspected, Page, Paging, Result, inspect_job, workflows::find_run};
use crate::model::{Event, Invalid, JobId, JobRef, LogEntry, Name, TimeFilter};
use crate::store::connections::read_database_time;
use crate::store::events::{self, search_log, with_audit_action};
use crate::store::{
    self, AuditRecord, BurialCause, HandlerMetrics, LogFilter, METRICS_RETENTION,
    MINUTE_METRICS_RETENTION, MinuteThroughput, Store,
};
use crate::workflow::RunRef;

#[derive(Debug, Clone, Default)]
pub struct LogRequest {
    pub job: Option<JobRef>,
    pub workflow: Option<RunRef>,
    pub handler: Option<Name>,
    pub queue: Option<Name>,
    pub event: Option<Event>,
    pub since: Option<TimeFilter>,
}

/// Lists the entries that match `request`, newest first.
pub async fn list_log_entries(
    store: &Store,
    request: &LogRequest,
    paging: Paging,
) -> Result<Page<LogEntry>> {
    let LogRequest { job, workflow, handler, queue, event, since } = request.clone();
    let job = match job {
        Some(job) => match (inspect_job(store, job).await, job) {
            (Ok(Inspected::Job(job)), _) => Some(job.id),
            (Ok(Inspected::Row(_)), _) => return Ok(Page::from_items([], paging)),
            (Err(Error::NotFound(_)), JobRef::Job(id)) if has_log_entries(store, id).await? => {
                Some(id)
            }
            (Err(error), _) => return Err(error),
        },
        None => None,
    };
    let workflow = match workflow {
        Some(run) => Some(find_run(store, run).await?.0.id),
        None => None,
    };
    let now = read_database_time(store).await?;
    let since = since.map(|since| since.to_timestamp(now));
    let filter = LogFilter { job, workflow, handler, queue, event, since };
    let (mut before, mut skip_count) = (paging.cursor.unwrap_or(i64::MAX), paging.offset);
    while skip_count > 0 {
        let skipped = search_log(store, &filter, before, skip_count.min(5000)).await?;
        let Some((cursor, _)) = skipped.last() else { break };
        (before, skip_count) = (*cursor, skip_count - skipped.len());
    }
    let mut entries =
        store::events::search_log(store, &filter, before, paging.limit.saturating_add(1)).await?;
    let max_count = paging.limit.min(entries.len());
    let limit = store::events::complete_log_page(store, &mut entries[..max_count]).await?;
    let mut page = Page::from_items(entries, Paging { limit, ..paging });
    page.items.sort_by_key(|entry| std::cmp::Reverse(entry.at));
    Ok(page)
}

/// A job's log entries remain after its deletion.
async fn has_log_entries(store: &Store, job: JobId) -> Result<bool> {
    let filter = LogFilter { job: Some(job), ..LogFilter::default() };
    Ok(!search_log(store, &filter, i64::MAX, 1).await?.is_empty())
}

/// Returns the number of removed records. Jobs and their attempts are unchanged.
pub async fn purge_log(store: &Store, older_than: TimeFilter) -> Result<usize> {
    let cutoff = older_than.to_timestamp(read_database_time(store).await?);
    let store = with_audit_action(store, "log purge", format!("to={cutoff}"));
    Ok(store::maintenance::purge_log(&store, cutoff).await?)
}

/// Lists audit records, newest first.
pub async fn list_audit_records(store: &Store, paging: Paging) -> Result<Page<AuditRecord>> {
    let limit = paging.limit.saturating_add(1);
    let records = events::list_audit_records(store, paging.cursor, paging.offset, limit).await?;
    Ok(Page::from_items(records.into_iter().map(|record| (record.id, record)), paging))
}

pub async fn get_metrics(store: &Store, minutes: u32) -> Result<Vec<HandlerMetrics>> {
    Ok(events::load_handler_metrics(store, validate_period(minutes, METRICS_RETENTION)?).await?)
}

/// Returns job counts per minute, oldest first.
pub async fn get_throughput(store: &Store, minutes: u32) -> Result<Vec<MinuteThroughput>> {
    Ok(events::load_throughput(store, validate_period(minutes, MINUTE_METRICS_RETENTION)?).await?)
}

fn validate_period(minutes: u32, retention: Duration) -> Result<Duration> {
    let max_minutes = retention.as_secs() / 60;
    if !(1..=max_minutes).contains(&minutes.into()) {
        let message = format!("give 1 to {max_minutes} minutes, since no more are kept");
        return Err(Invalid(message).into());
    }
    Ok(Duration::from_mins(minutes.into()))
}

/// Most common first.
pub async fn list_burial_causes(store: &Store, queue: Option<&Name>) -> Result<Vec<BurialCause>> {
    let mut causes = store::jobs::list_burial_causes(store).await?;
    causes.retain(|cause| queue.is_none_or(|queue| *queue == cause.queue));
    Ok(causes)
}
