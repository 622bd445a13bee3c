//! The `status`, `queues`, `queue`, `pause` and `resume` commands.

use std::{io::IsTerminal, time::Duration};

use indicatif::HumanCount;
use shiftboss_shared::model::{Name, PauseMode, Span, Timestamp};
use shiftboss_shared::operations::{QueueStatus, QueueView, StatusReply};

use super::context::Context;
use super::failure::Result;
use super::output::{Output, format_cells, format_count, format_seconds};
use crate::api::queues;

#[derive(Debug, clap::Subcommand)]
pub(super) enum Command {
    /// Remove an unused queue
    Remove(queues::Remove),
}

/// If `watch` is set, refreshes the output at that interval.
pub(super) async fn show_status(
    context: &Context,
    queue: Option<Name>,
    watch: Option<Span>,
) -> Result<()> {
    let output = context.output;
    let redraws = watch.is_some() && output.is_human_readable() && std::io::stdout().is_terminal();
    let fetch_status = || context.call_api(queues::Status { queue: queue.clone() });
    let mut reply = Ok(fetch_status().await?);
    output.print_note(format_args!("Using {}", context.config.describe_source()));
    loop {
        let time = Timestamp::read_host_clock().to_local_string();
        let prefix = if redraws { format!("\x1b[H\x1b[2J{time}\n\n") } else { String::new() };
        match reply {
            Ok(reply) => {
                output.print_reply(&reply, |reply| prefix + &format_status_table(reply, output))?
            }
            Err(error) => output.print_note(error),
        }
        let Some(Span(interval)) = watch else { return Ok(()) };
        tokio::time::sleep(interval.max(Duration::from_millis(100))).await;
        reply = fetch_status().await;
    }
}

pub(super) async fn list_queues(context: &Context) -> Result<()> {
    let queues = context.call_api(queues::List {}).await?;
    let format_row = |QueueView { status, limit, instances, workers }: &QueueView| {
        let state = match status.pause_mode {
            Some(PauseMode::Processing) => "paused",
            Some(PauseMode::All) => "paused, rejecting jobs",
            None if instances.is_empty() => "unserved",
            None => "served",
        };
        let (unfinished, limit) = (status.count_unfinished_jobs(), limit.as_deref().unwrap_or("-"));
        format_cells![
            status.name,
            state,
            instances.len(),
            workers,
            unfinished,
            status.buried,
            limit
        ]
    };
    let headings = ["QUEUE", "STATE", ">INSTANCES", ">WORKERS", ">UNFINISHED", ">BURIED", "LIMIT"];
    let empty_message = "No queues yet. A queue is created by its first job.";
    context.output.print_table(&queues, empty_message, headings, format_row)
}

pub(super) async fn run_command(context: &Context, command: Command) -> Result<()> {
    let Command::Remove(request) = command;
    let queue = request.queue.clone();
    let result = context.call_bulk_api(request).await?;
    let jobs = format_count(result.count as u64, "finished job");
    context.output.print_reply(&result, |_| format!("Removed the queue {queue}, with {jobs}"))
}

fn format_status_table(reply: &StatusReply, output: Output) -> String {
    if reply.queues.is_empty() {
        return "No jobs yet. Add one with `shiftboss dispatch HANDLER`.".into();
    }
    let format_row = |queue: &QueueStatus| {
        let QueueStatus { name, pending, delayed, processing, failed, completed, buried, .. } =
            queue;
        let name = if queue.paused { format!("{name} (paused)") } else { name.to_string() };
        let age = queue.oldest_pending_seconds.map_or("-".into(), format_seconds);
        let cancelled = queue.cancelled;
        format_cells![name, pending, delayed, processing, failed, completed, buried, cancelled, age]
    };
    let headings = [
        "QUEUE",
        ">PENDING",
        ">DELAYED",
        ">PROCESSING",
        ">FAILED",
        ">COMPLETED",
        ">BURIED",
        ">CANCELLED",
        ">OLDEST",
    ];
    let table = output.format_table(headings, reply.queues.iter().map(format_row));
    let notes = reply.queues.iter().filter(|queue| queue.limited > 0).map(|queue| {
        let (count, limits) = (HumanCount(queue.limited as u64), queue.limited_by.join(", "));
        let note = format!("Limits block {count} of the due jobs in {}: {limits}", queue.name);
        format!("\n{}", crate::log::escape_controls(&note))
    });
    table + &String::from_iter(notes)
}

/// A `mode` of `None` resumes the queue.
pub(super) async fn set_pause_mode(
    context: &Context,
    queue: Name,
    mode: Option<PauseMode>,
) -> Result<()> {
    let reply = match mode {
        Some(_) => context.call_api(queues::Pause { queue, mode }).await?,
        None => context.call_api(queues::Resume { queue }).await?,
    };
    let queue = &reply.queue;
    if !reply.known {
        let note = format!("The queue {queue} has never held a job; check its name");
        context.output.print_note(note);
    }
    context.output.print_reply(&reply, |reply| match reply.mode {
        Some(mode) => {
            let effect = if mode == PauseMode::All { "are rejected" } else { "wait" };
            format!("Paused {queue}: running jobs finish, and new ones {effect}")
        }
        None if reply.changed => format!("Resumed {queue}"),
        None => format!("The queue {queue} was not paused"),
    })
}
