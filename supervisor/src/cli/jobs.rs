//! The `list` and `inspect` commands.

use shiftboss_shared::model::{JobError, Json, Span, Timestamp};
use shiftboss_shared::operations::Inspected;
use shiftboss_shared::store::{AttemptRecord, InboxRecord, JobDetails, JobRecord};

use super::attempts::{load_attempts, print_job_json, visit_attempts};
use super::context::Context;
use super::failure::Result;
use super::output::{DetailView, Format, Output, format_cells, print_text};
use super::paging::{ItemWriter, PageFlags};
use crate::api::{self, Operation, PageReply, PageRequest};

#[derive(Debug, clap::Args)]
pub(super) struct ListArgs {
    #[command(flatten)]
    request: api::jobs::List,
    #[command(flatten)]
    paging: PageFlags,
}

pub(super) async fn list_jobs(context: &Context, args: ListArgs) -> Result<()> {
    let ListArgs { request, mut paging } = args;
    if request.with_attempts {
        paging.page_size = 200;
    }
    print_jobs(context, paging, |page| api::jobs::List { page, ..request.clone() }).await
}

pub(super) async fn print_jobs<T: Operation<Reply = PageReply<JobRecord>>>(
    context: &Context,
    paging: PageFlags,
    build_request: impl Fn(PageRequest) -> T,
) -> Result<()> {
    let (output, mut writer) = (context.output, ItemWriter::default());
    let format_page = |jobs: &[JobRecord]| format_job_table(jobs, output);
    let print_page = async |mut jobs: Vec<JobRecord>, (is_first, is_last)| {
        // A job whose attempts are omitted ends its page.
        let Some(mut job) = jobs.pop_if(|job| job.has_omitted_attempts()) else {
            return writer.write_page(output, &jobs, (is_first, is_last), format_page);
        };
        if !jobs.is_empty() {
            writer.write_page(output, &jobs, (is_first, false), format_page)?;
        }
        match output.get_format() {
            Format::Json => {
                let prefix = if is_first && jobs.is_empty() { "[" } else { "," };
                print_job_json(context, &job, &job, (prefix, if is_last { "]" } else { "" })).await
            }
            // JSON is valid YAML.
            Format::Yaml => print_job_json(context, &job, &job, ("- ", "")).await,
            Format::Csv => {
                load_attempts(context, &mut job).await?;
                writer.write_items(output, &[job], format_page)
            }
            Format::Table => {
                let print_attempts = |attempts| {
                    print_text(&format_page(&[JobRecord {
                        attempts: Some(attempts),
                        ..job.clone()
                    }]))
                };
                visit_attempts(context, &job, print_attempts).await
            }
        }
    };
    paging.visit_pages(context, "No job matches", build_request, print_page).await
}

fn format_job_table(jobs: &[JobRecord], output: Output) -> String {
    let format_error = |error: &Option<JobError>| {
        error.as_ref().map_or(String::new(), |error| format!("{:.80}", error.to_string()))
    };
    let rows = jobs.iter().flat_map(|job| {
        let JobRecord { id, handler, queue, attempt_count, .. } = job;
        let (status, time) = (job.status.as_str(), job.created_at.to_local_string());
        let error = format_error(&job.error);
        let row = format_cells![id, handler, queue, status, attempt_count, time, error];
        let attempts = job.attempts.iter().flatten().map(|attempt| {
            let outcome = format!("- {}", attempt.outcome.as_str());
            let number = format!("#{}", attempt.number);
            let time = attempt.started_at.to_local_string();
            format_cells!["", "", "", outcome, number, time, format_error(&attempt.error)]
        });
        [row].into_iter().chain(attempts)
    });
    let headings = [">ID", "HANDLER", "QUEUE", "STATUS", ">ATTEMPTS", "CREATED", "ERROR"];
    output.format_table(headings, rows)
}

pub(super) async fn inspect_job(context: &Context, request: api::jobs::Inspect) -> Result<()> {
    match context.call_api(request).await? {
        Inspected::Job(job) => print_job(context, *job).await,
        Inspected::Row(row) => context.output.print_reply(&row, describe_inbox_row),
    }
}

pub(super) async fn print_job(context: &Context, mut job: JobDetails) -> Result<()> {
    match context.output.get_format() {
        _ if !job.has_omitted_attempts() => {}
        // JSON is valid YAML.
        Format::Json | Format::Yaml => return print_job_json(context, &job, &job, ("", "")).await,
        Format::Csv => load_attempts(context, &mut job.record).await?,
        Format::Table => {
            print_text(&describe_job(&job))?;
            let print_page = |attempts: Vec<AttemptRecord>| {
                let mut view = DetailView::default();
                add_attempts(&mut view, &attempts);
                print_text(&format!("\n{}", view.0))
            };
            return visit_attempts(context, &job, print_page).await;
        }
    }
    context.output.print_reply(&job, describe_job)
}

fn describe_inbox_row(row: &InboxRecord) -> String {
    let mut view = DetailView::default();
    view.add_heading(format_args!("Job {}: pending, in the inbox", row.id));
    view.add_field("handler", &row.handler);
    view.add_field("queue", &row.queue);
    view.add_field("created", row.created_at.to_local_string());
    view.add_optional_field("error", row.error.as_ref());
    view.add_field("payload", row.payload.as_str());
    view.0
}

fn describe_job(job: &JobDetails) -> String {
    let mut view = DetailView::default();
    view.add_heading(format_args!("Job {}: {}", job.id, job.status.as_str()));
    view.add_field("handler", &job.handler);
    view.add_field("queue", &job.queue);
    view.add_optional_field("priority", Some(job.priority).filter(|&priority| priority != 0));
    view.add_optional_field("limit", job.limit.as_ref());
    view.add_optional_field("schedule", job.schedule.as_ref());
    view.add_optional_field("workflow", job.workflow.map(|run| format!("run {run}")));
    view.add_optional_field("redrives", Some(job.redrives).filter(|&count| count > 0));
    view.add_field("created", job.created_at.to_local_string());
    view.add_optional_field("due", job.due_at.map(Timestamp::to_local_string));
    view.add_optional_field("expires", job.expires_at.map(Timestamp::to_local_string));
    view.add_optional_field("finished", job.finished_at.map(Timestamp::to_local_string));
    let settings = job.settings.as_ref().and_then(|settings| serde_json::to_string(settings).ok());
    view.add_optional_field("settings", settings);
    view.add_optional_field("error", job.error.as_ref());
    view.add_field("payload", job.payload.as_str());
    view.add_optional_field("progress", job.progress.as_ref().map(Json::as_str));
    view.add_optional_field("result", job.result.as_ref().map(Json::as_str));
    add_attempts(&mut view, job.attempts.as_deref().unwrap_or_default());
    view.0
}

fn add_attempts(view: &mut DetailView, attempts: &[AttemptRecord]) {
    for attempt in attempts {
        let (number, outcome) = (attempt.number, attempt.outcome.as_str());
        let duration = Span(attempt.finished_at.duration_since(attempt.started_at));
        view.add_heading(format_args!("Attempt {number}: {outcome} after {duration}"));
        let started_at = attempt.started_at.to_local_string();
        view.add_field("started", format_args!("{started_at}, on instance {}", attempt.instance));
        view.add_optional_field("error", attempt.error.as_ref());
        let trace = attempt.error.as_ref().and_then(|error| error.trace.as_ref());
        view.add_optional_field("trace", trace);
        view.add_optional_field("output", attempt.output.as_ref());
    }
}
