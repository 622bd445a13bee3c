//! The `cancel`, `bury`, `retry`, `delete`, `purge` and `clear` commands.

use shiftboss_shared::model::{JobRef, Name, Status};
use shiftboss_shared::operations::{Change, Changed, Precondition};

use super::confirmation::{ConfirmationFlags, print_snapshot_hint};
use super::context::Context;
use super::failure::{Result, fail_on_errors};
use super::output::format_count;
use crate::api::{jobs, queues};

#[derive(Debug, clap::Args)]
pub(super) struct MutationArgs {
    /// A job's id, or i123 for row 123 of the inbox
    #[arg(required = true, value_name = "ID")]
    ids: Vec<JobRef>,
    /// Fail unless each job still has this status
    #[arg(long, value_name = "STATUS")]
    if_status: Option<Status>,
    /// With --if-status, fail unless each job has been retried exactly N times
    #[arg(long, value_name = "N")]
    if_redrives: Option<u32>,
}

pub(super) async fn mutate_jobs(
    context: &Context,
    mutation: Change,
    MutationArgs { ids, if_status, if_redrives }: MutationArgs,
) -> Result<()> {
    let precondition = Precondition { if_status, if_redrives };
    let replies = match mutation {
        Change::Retry => context.call_api(jobs::Retry { ids, precondition }).await,
        Change::Cancel => context.call_api(jobs::Cancel { ids, precondition }).await,
        Change::Bury => context.call_api(jobs::Bury { ids, precondition }).await,
        Change::Delete => context.call_api(jobs::Delete { ids, precondition }).await,
    }?;
    let format_line = |Changed { id, status, .. }: &Changed| match (mutation, status) {
        (Change::Retry, _) => format!("Job {id} will run again\n"),
        (Change::Delete, _) => format!("Deleted job {id}\n"),
        (_, Some(Status::Cancelled)) => format!("Cancelled job {id}\n"),
        (_, Some(Status::Buried)) => format!("Buried job {id}\n"),
        _ => format!("Job {id} has not stopped yet; it will not run again\n"),
    };
    context.output.print_reply(&replies, |replies| {
        replies.iter().filter(|reply| reply.error.is_none()).map(format_line).collect()
    })?;
    fail_on_errors(replies.iter().filter_map(|reply| {
        Some(format!("job {} was not changed: {}", reply.id, reply.error.as_ref()?))
    }))
}

pub(super) async fn purge_jobs(context: &Context, request: jobs::Purge) -> Result<()> {
    let result = context.call_bulk_api(request).await?;
    let jobs = format_count(result.count as u64, "job");
    context.output.print_reply(&result, |_| format!("Removed {jobs}"))
}

pub(super) async fn clear_queue(
    context: &Context,
    queue: Name,
    yes: bool,
    flags: ConfirmationFlags,
) -> Result<()> {
    let confirmation = flags.into_request(context.output)?;
    let (remove_verb, cancel_verb) =
        if confirmation.dry_run { ("Would remove", "cancel") } else { ("Removed", "cancelled") };
    let cleared = context.call_bulk_api(queues::Clear { queue, yes, confirmation }).await?;
    context.output.print_reply(&cleared, |cleared| {
        let waiting = format_count(cleared.removed as u64, "waiting job");
        format!("{remove_verb} {waiting}, and {cancel_verb} {} running", cleared.cancelled)
    })?;
    if let Some(skipped @ 1..) = cleared.skipped {
        let skipped = format_count(skipped as u64, "job");
        context.output.print_note(format_args!("Skipped {skipped} whose status had changed"));
    }
    print_snapshot_hint(context.output, cleared.snapshot.as_ref(), "--yes ");
    Ok(())
}
