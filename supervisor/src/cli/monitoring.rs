//! The `log`, `listen`, `metrics` and `audit` commands.

use std::{fmt::Display, time::Duration};

use shiftboss_shared::model::LogEntry;
use shiftboss_shared::store::{self, AuditRecord, HandlerMetrics};

use super::context::Context;
use super::failure::Result;
use super::output::{format_cells, format_count, format_seconds};
use super::paging::{ItemWriter, PageFlags};
use crate::api::monitoring::{self, EventFilter};
use crate::log::escape_controls;

#[derive(Debug, clap::Args)]
pub(super) struct LogArgs {
    #[command(subcommand)]
    action: Option<LogAction>,
    #[command(flatten)]
    request: monitoring::Log,
    #[command(flatten)]
    paging: PageFlags,
}

#[derive(Debug, clap::Subcommand)]
enum LogAction {
    /// Delete old log entries; jobs and their attempts are kept
    Purge(monitoring::PurgeLog),
}

fn format_log_row(entry: &LogEntry) -> [String; 7] {
    let last_line =
        entry.message.as_ref().and_then(|text| text.lines().rfind(|line| !line.trim().is_empty()));
    let detail = entry.error.as_ref().map(ToString::to_string).or(last_line.map(str::to_owned));
    let detail = format!("{:.200}", detail.unwrap_or_default());
    let noun = if entry.job.is_some() { "job" } else { "run" };
    let subject = format!("{noun} {}", entry.get_subject_id());
    let attempt = entry.attempt.map_or_default(|number| format!("#{number}"));
    let (time, duration) =
        (entry.at.to_local_string(), entry.seconds.map_or_default(format_seconds));
    format_cells![time, entry.event.as_str(), subject, entry.handler, attempt, duration, detail]
}

pub(super) async fn run_log_command(context: &Context, args: LogArgs) -> Result<()> {
    let output = context.output;
    if let Some(LogAction::Purge(request)) = args.action {
        let removed = context.call_api(request).await?;
        let records = format_count(removed.count as u64, "record");
        return output.print_reply(&removed, |_| format!("Removed {records}"));
    }
    let build_request = |page| monitoring::Log { page, ..args.request.clone() };
    let headings = ["TIME", "EVENT", "OF", "HANDLER", ">ATTEMPT", ">TOOK", "DETAIL"];
    let format_page =
        |entries: &[LogEntry]| output.format_table(headings, entries.iter().map(format_log_row));
    args.paging.print_pages(context, "Nothing in the log matches", build_request, format_page).await
}

pub(super) async fn stream_events(context: &Context, filter: EventFilter) -> Result<()> {
    let format_line = |entry: &LogEntry| {
        let [time, event, job, handler, attempt, duration, detail] = format_log_row(entry);
        let line = format!("{time}  {event:<9}  {job} ({handler}) {attempt} {duration}  {detail}");
        format!("{}\n", escape_controls(line.trim_end()))
    };
    let (output, mut writer) = (context.output, ItemWriter::default());
    let (mut has_started, mut is_failing) = (false, false);
    let mut handle_batch = |source: &dyn Display, batch: Result<Vec<LogEntry>>| {
        if !std::mem::replace(&mut has_started, true) {
            output.print_note(format_args!("Listening to {source}"));
        }
        if let (Err(error), false) = (&batch, std::mem::replace(&mut is_failing, batch.is_err())) {
            output.print_note(format_args!("Will catch up after reconnecting: {error}"));
        }
        let entries = batch.unwrap_or_default();
        writer.write_items(output, &entries, |entries| entries.iter().map(format_line).collect())
    };
    if let Some(remote) = context.get_remote().await? {
        return remote
            .stream_events(EventFilter::ROUTE, &filter, |batch| handle_batch(&remote.url, batch));
    }
    let (store, filter) = (context.open_store(false).await?, filter.into_log_filter());
    store::connections::configure_long_lived_store(store, Duration::MAX).await?;
    let (mut cursor, mut batch) = (store::events::open_log_cursor(store).await?, Ok(Vec::new()));
    loop {
        handle_batch(store.location(), batch)?;
        batch = cursor.wait_for_entries().await.map_err(Into::into);
        batch.iter_mut().for_each(|entries| entries.retain(|entry| filter.matches_entry(entry)));
    }
}

pub(super) async fn show_metrics(context: &Context, minutes: u32) -> Result<()> {
    let handlers = context.call_api(monitoring::Metrics { minutes: Some(minutes) }).await?;
    let format_row = |metrics: &HandlerMetrics| {
        let HandlerMetrics { handler, completed, failed, .. } = metrics;
        let error_rate = format!("{:.1}%", metrics.error_rate * 100.0);
        let [mean, p95] = [metrics.mean_seconds, metrics.p95_seconds].map(format_seconds);
        let wait = metrics.mean_wait_seconds.map_or("-".into(), format_seconds);
        format_cells![handler, completed, failed, error_rate, mean, p95, wait]
    };
    let headings = ["HANDLER", ">COMPLETED", ">FAILED", ">ERRORS", ">MEAN", ">P95", ">WAIT"];
    let empty_message =
        format!("No job has run in the last {}", format_count(minutes.into(), "minute"));
    context.output.print_table(&handlers, &empty_message, headings, format_row)
}

pub(super) async fn show_audit_log(context: &Context, paging: PageFlags) -> Result<()> {
    let output = context.output;
    let format_row = |AuditRecord { at, principal, action, count, selector, .. }: &AuditRecord| {
        format_cells![at.to_local_string(), principal, action, count, format!("{selector:.200}")]
    };
    let headings = ["TIME", "WHO", "ACTION", ">COUNT", "SELECTOR"];
    let format_page = |records: &[_]| output.format_table(headings, records.iter().map(format_row));
    let build_request = |page| monitoring::Audit { page };
    paging.print_pages(context, "The audit log is empty", build_request, format_page).await
}
