//! The `schedule` command and its subcommands.

use serde_json::json;
use shiftboss_shared::model::{Missed, Name, Overlap, Schedule, Span, Timestamp, Timing};
use shiftboss_shared::operations::ScheduleView;
use shiftboss_shared::store;

use super::context::Context;
use super::dispatch::JobFlags;
use super::failure::{Failure, Result};
use super::input::create_enum_parser;
use super::output::{format_cells, format_count};
use crate::{api::schedules, config::Config, log::LogFormat, runtime, tasks};

#[derive(Debug, clap::Subcommand)]
pub(super) enum Command {
    /// Enqueue a job at an interval, or at the times of a cron expression
    Add(Box<AddArgs>),
    /// List the schedules, with their next and last runs
    List(schedules::List),
    /// Remove a schedule; its jobs are kept
    Remove(schedules::Remove),
    /// Pause a schedule, so that it enqueues no jobs
    Pause(schedules::Pause),
    /// Resume a paused schedule; ticks during the pause are skipped
    Resume(schedules::Resume),
    /// Tick the schedules that are due, and exit
    Run,
    /// Tick schedules until a signal stops the process, and run no jobs
    Work {
        /// The log format [default: text]
        #[arg(long, value_enum, value_name = "FORMAT")]
        log_format: Option<LogFormat>,
    },
}

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("timing").args(["every", "cron"]).required(true))]
pub(super) struct AddArgs {
    /// The interval, such as 30s or "5 minutes"
    #[arg(long, value_name = "DURATION")]
    every: Option<Span>,
    /// Five fields, six with seconds first, or a macro such as @daily
    #[arg(long, value_name = "EXPR")]
    cron: Option<String>,
    /// The time zone of --cron, such as Europe/Berlin [default: UTC]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    /// The schedule's name [default: the handler's]
    #[arg(long)]
    name: Option<Name>,
    /// Replace the schedule that has this name
    #[arg(long)]
    replace: bool,
    /// The policy for a tick while the previous job is unfinished; `buffer` keeps one tick pending
    #[arg(long, default_value = "skip", value_parser = create_enum_parser::<Overlap>(["skip", "allow", "buffer"]))]
    overlap: Overlap,
    /// The catch-up policy for ticks that were missed while no ticker ran
    #[arg(long, default_value = "once", value_parser = create_enum_parser::<Missed>(["once", "skip", "all"]))]
    missed: Missed,
    /// How late a single tick may be before it counts as missed [default: 60s]
    #[arg(long, value_name = "DURATION")]
    misfire_grace: Option<Span>,
    /// Delay each job by a random duration up to this maximum
    #[arg(long, value_name = "DURATION")]
    jitter: Option<Span>,
    /// The earliest time of a tick
    #[arg(long, value_name = "TIME")]
    start: Option<Timestamp>,
    /// The latest time of a tick
    #[arg(long, value_name = "TIME")]
    end: Option<Timestamp>,
    #[command(flatten, next_help_heading = "Each job")]
    job: JobFlags,
}

pub(super) async fn run_command(context: &Context, command: Command) -> Result<()> {
    let (verb, view) = match command {
        Command::List(request) => return list_schedules(context, request).await,
        Command::Run => return tick_due_schedules(context).await,
        Command::Work { log_format } => return run_ticker(context, log_format).await,
        Command::Add(args) => ("Added", add_schedule(context, *args).await?),
        Command::Remove(request) => ("Removed", context.call_api(request).await?),
        Command::Pause(request) => ("Paused", context.call_api(request).await?),
        Command::Resume(request) => ("Resumed", context.call_api(request).await?),
    };
    if verb == "Removed" && view.declared {
        let message =
            "It is declared in a config file, and is recreated unless it is deleted there too";
        context.output.print_note(message);
    }
    context.output.print_reply(&view, |view| match view.next_run_at.filter(|_| verb != "Removed") {
        Some(next) => {
            format!("{verb} schedule {}; it next runs at {}", view.name, next.to_local_string())
        }
        None => format!("{verb} schedule {}", view.name),
    })
}

async fn add_schedule(context: &Context, args: AddArgs) -> Result<ScheduleView> {
    let AddArgs {
        every, cron, timezone, start, end, overlap, missed, misfire_grace, jitter, ..
    } = args;
    let (name, replace) = (args.name, args.replace);
    let (job, timing) = (args.job.into_job()?, Timing { every, cron, timezone, start, end });
    let schedule = Schedule { job, timing, overlap, missed, misfire_grace, jitter };
    // Validates first, so that an invalid schedule does not create a store.
    schedule.validate_new_schedule(Timestamp::read_host_clock())?;
    let Schedule { job, timing, .. } = schedule;
    let request =
        schedules::Add { name, replace, job, timing, overlap, missed, misfire_grace, jitter };
    context.call_api(request).await
}

async fn list_schedules(context: &Context, request: schedules::List) -> Result<()> {
    let views = context.call_api(request).await?;
    let format_time = |time: Timestamp| time.to_local_string().to_string();
    let format_row = |view: &ScheduleView| {
        let [handler, queue, timing] = view.definition.as_ref().map_or_default(|definition| {
            format_cells![definition.handler, definition.queue, definition.timing]
        });
        let timing = view.error.clone().unwrap_or(timing);
        let next = match (&view.error, view.next_run_at) {
            (Some(_), _) => "cannot tick".into(),
            (_, Some(time)) => format_time(time),
            _ => if view.paused { "paused" } else { "ended" }.into(),
        };
        let source = if view.declared { "config" } else { "command" }.into();
        let last = view.last_run_at.map_or("never".into(), format_time);
        [view.name.to_string(), handler, queue, timing, next, last, source]
    };
    let headings = ["NAME", "HANDLER", "QUEUE", "WHEN", "NEXT", "LAST", "FROM"];
    let empty_message = "No schedules. Add one with `shiftboss schedule add HANDLER --every 1h`.";
    context.output.print_table(&views, empty_message, headings, format_row)
}

async fn tick_due_schedules(context: &Context) -> Result<()> {
    context.require_local("schedule run", "the database")?;
    let (config, store) = (&context.config, context.open_store(true).await?);
    let publisher = config.create_publisher();
    let declarations = [config.declare_settings(&publisher)];
    store::declarations::publish_declarations(store, &publisher, &declarations).await?;
    let console = context.start_log(config.get_log_format(), false)?;
    let jobs = tasks::tick_due_schedules(store, &config.list_schedules()).await;
    console.flush_queue();
    let jobs: Vec<_> =
        jobs?.iter().map(|(name, id)| json!({ "schedule": name, "id": id })).collect();
    let job_count = format_count(jobs.len() as u64, "job");
    context.output.print_reply(&jobs, |_| format!("Enqueued {job_count}"))
}

async fn run_ticker(context: &Context, format: Option<LogFormat>) -> Result<()> {
    context.require_local("schedule work", "the database")?;
    let Context { config, flags, .. } = context;
    let store = runtime::extend_start_timeout(context.open_store(true)).await?;
    let console = context.start_log(format.unwrap_or(config.get_log_format()), false)?;
    let result = runtime::run_standalone_ticker(store, config, || Config::from_flags(flags)).await;
    console.flush_queue();
    result.map_err(|error| Failure::Failed(error.to_string()))
}
