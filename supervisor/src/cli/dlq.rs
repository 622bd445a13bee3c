//! The `dlq` and `retry-buried` commands.

use shiftboss_shared::model::Status;
use shiftboss_shared::operations::{BulkResult, Inspected};
use shiftboss_shared::store::BurialCause;

use super::confirmation::{ConfirmationFlags, print_snapshot_hint};
use super::context::Context;
use super::failure::{Failure, Result};
use super::jobs;
use super::output::{format_cells, format_count};
use super::paging::PageFlags;
use crate::api::dlq::{self, Filters, Selection};
use crate::api::{self, Operation};

#[derive(Debug, clap::Subcommand)]
pub(super) enum Command {
    /// Count the buried jobs by handler and error type
    Summary(dlq::Summary),
    /// List buried jobs, newest first
    List {
        #[command(flatten)]
        filters: Filters,
        #[command(flatten)]
        paging: PageFlags,
    },
    /// Show a buried job with its payload and attempts
    Inspect(api::jobs::Inspect),
    /// Requeue buried jobs, and reset their attempt counts
    Redrive(SelectionArgs),
    /// Delete buried jobs
    Purge(SelectionArgs),
}

#[derive(Debug, clap::Args)]
pub(super) struct SelectionArgs {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    confirmation: ConfirmationFlags,
}

impl SelectionArgs {
    fn into_request(mut self, context: &Context) -> Result<Selection> {
        self.selection.confirmation = self.confirmation.into_request(context.output)?;
        Ok(self.selection)
    }
}

pub(super) async fn run_command(context: &Context, command: Option<Command>) -> Result<()> {
    match command.unwrap_or(Command::Summary(dlq::Summary::default())) {
        Command::Summary(request) => show_summary(context, request).await,
        Command::List { filters, paging } => {
            let build_request = |page| dlq::List { filters: filters.clone(), page };
            jobs::print_jobs(context, paging, build_request).await
        }
        Command::Inspect(request) => inspect_buried_job(context, request).await,
        Command::Redrive(args) => {
            redrive_jobs(context, dlq::Redrive { selection: args.into_request(context)? }).await
        }
        Command::Purge(args) => {
            let selection = args.into_request(context)?;
            let result = context.call_bulk_api(dlq::Purge { selection }).await?;
            print_result(context, &result, if result.dry_run { "Would delete" } else { "Deleted" })
        }
    }
}

async fn inspect_buried_job(context: &Context, request: api::jobs::Inspect) -> Result<()> {
    let id = request.id;
    match context.call_api(request).await? {
        Inspected::Job(job) if job.status == Status::Buried => jobs::print_job(context, *job).await,
        _ => Err(Failure::Failed(format!("job {id} is not buried; see `shiftboss inspect {id}`"))),
    }
}

pub(super) async fn redrive_jobs(
    context: &Context,
    request: impl Operation<Reply = BulkResult>,
) -> Result<()> {
    let result = context.call_bulk_api(request).await?;
    print_result(context, &result, if result.dry_run { "Would redrive" } else { "Redrove" })
}

fn print_result(context: &Context, result: &BulkResult, verb: &str) -> Result<()> {
    if result.skipped > 0 {
        let skipped = format_count(result.skipped as u64, "job");
        context.output.print_note(format_args!(
            "Skipped {skipped}: no longer buried or buried again, a step of a run that has advanced, or another job has the unique key"
        ));
    }
    let jobs = format_count(result.count as u64, "buried job");
    context.output.print_reply(result, |_| format!("{verb} {jobs}"))?;
    print_snapshot_hint(context.output, result.snapshot.as_ref(), "");
    Ok(())
}

async fn show_summary(context: &Context, request: dlq::Summary) -> Result<()> {
    let groups = context.call_api(request).await?;
    let format_row = |group: &BurialCause| {
        format_cells![group.jobs, group.handler, group.error_type, group.queue]
    };
    let headings = [">JOBS", "HANDLER", "ERROR TYPE", "QUEUE"];
    context.output.print_table(&groups, "No job is buried", headings, format_row)
}
