//! The `work` and `flush` commands.

use std::io::{self, IsTerminal};
use std::num::NonZeroU64;
use std::process::ExitCode;
use std::time::Duration;

use shiftboss_shared::model::{Invalid, Span};
use shiftboss_shared::store;

use super::context::{Context, describe_migration};
use super::failure::{Failure, Result};
use super::serve::{BackgroundServer, ServeFlags};
use super::summary;
use crate::config::{Config, Plan, PoolFlags};
use crate::http::ListenerConfig;
use crate::log::{Console, LogFormat};
use crate::process::Signals;
use crate::runtime::{self, SupervisorOptions};
use crate::state::{ExitConditions, ExitReport};

#[derive(Debug, clap::Args)]
pub(super) struct WorkArgs {
    /// Tick schedules once, run every due job, then exit, with status 0 even if jobs failed
    #[arg(long)]
    stop_when_empty: bool,
    /// Do not tick schedules
    #[arg(long)]
    no_schedule: bool,
    /// Also serve the API, the dashboard and the metrics, as `serve` does
    #[arg(long)]
    serve: bool,
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    server: ServeFlags,
}

#[derive(Debug, clap::Args)]
pub(super) struct FlushArgs {
    /// Also wait for retries, and for jobs that other supervisors are running
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    run: RunArgs,
}

#[derive(Debug, Clone, clap::Args)]
struct RunArgs {
    /// Run at most one job per worker, and do not wait for jobs
    #[arg(long)]
    once: bool,
    /// Stop after exactly this many jobs
    #[arg(long, value_name = "N")]
    max_jobs: Option<NonZeroU64>,
    /// Stop claiming jobs after this duration; running jobs finish
    #[arg(long, value_name = "DURATION")]
    max_time: Option<Span>,
    /// Exit immediately, with status 0, if a supervisor with this config runs on this host
    #[arg(long)]
    exclusive: bool,
    /// The time that running jobs have to finish after SIGTERM or SIGINT [default: 30s]
    #[arg(long, value_name = "DURATION")]
    grace: Option<Span>,
    /// The log format [default: text]
    #[arg(long, value_enum, value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    #[command(flatten)]
    pool: PoolFlags,
}

impl RunArgs {
    fn build_plan(&self, config: &Config) -> std::result::Result<Plan, Invalid> {
        let plan = config.build_plan(&self.pool)?;
        Ok(Plan { grace: self.grace.map_or(plan.grace, |span| span.0), ..plan })
    }

    fn to_exit_conditions(&self) -> ExitConditions {
        let (max_jobs, max_time) = (self.max_jobs.map(u64::from), self.max_time.map(|span| span.0));
        ExitConditions { once: self.once, max_jobs, max_time, ..ExitConditions::default() }
    }
}

/// With `Flush`, the exit status also reflects the jobs' outcomes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Mode {
    Work { ticks_schedules: bool },
    Flush,
}

struct Invocation {
    args: RunArgs,
    conditions: ExitConditions,
    mode: Mode,
    listener: Option<ListenerConfig>,
}

pub(super) async fn run_work(context: &Context, args: WorkArgs) -> Result<ExitCode> {
    let conditions =
        ExitConditions { until_empty: args.stop_when_empty, ..args.run.to_exit_conditions() };
    let listener = match args.serve {
        true => Some(args.server.bind_listener(&context.config).await?),
        false if args.server == ServeFlags::default() => None,
        false => return Err(Failure::Usage("the server's flags need --serve".into())),
    };
    let mode = Mode::Work { ticks_schedules: !args.no_schedule };
    run_supervisor(context, Invocation { args: args.run, conditions, mode, listener }).await
}

pub(super) async fn run_flush(context: &Context, args: FlushArgs) -> Result<ExitCode> {
    let FlushArgs { wait, run: args } = args;
    let conditions = ExitConditions { until_empty: true, wait, ..args.to_exit_conditions() };
    let invocation = Invocation { args, conditions, mode: Mode::Flush, listener: None };
    run_supervisor(context, invocation).await
}

async fn run_supervisor(context: &Context, invocation: Invocation) -> Result<ExitCode> {
    let Context { config, output, .. } = context;
    let plan = invocation.args.build_plan(config)?;
    let (mode, prints_summary) = (invocation.mode, invocation.conditions.until_empty);
    let format = invocation.args.log_format.unwrap_or(config.get_log_format());
    let shows_progress =
        prints_summary && format == LogFormat::Text && !output.quiet && io::stderr().is_terminal();
    let console = context.start_log(format, shows_progress)?;

    let result = start_supervisor(context, invocation, plan, console.clone()).await;
    let fatal = match &result {
        Ok(Some(report)) => report.fatal_error.clone(),
        Err(failure) => Some(failure.to_string()),
        _ => None,
    };
    // Reports the error through the log, which applies the log format and cannot block.
    if let Some(cause) = &fatal {
        tracing::error!("{cause}");
    }
    console.flush_queue();
    let summary = result.ok().flatten().map(|report| report.summary).filter(|_| prints_summary);
    if let Some(summary) = summary.as_ref().filter(|_| !output.quiet || !output.is_human_readable())
    {
        // A write error must not change the exit status, which reports the jobs' outcomes.
        let _ = output.print_reply(summary, summary::format_summary);
    }
    Ok(ExitCode::from(match summary {
        _ if fatal.is_some() => 1,
        Some(summary) if mode == Mode::Flush && !summary::is_successful(&summary) => 3,
        _ => 0,
    }))
}

/// Returns `None` if `--exclusive` is set and a supervisor with this config is already running.
async fn start_supervisor(
    context: &Context,
    Invocation { args, conditions, mode, listener }: Invocation,
    plan: Plan,
    console: Console,
) -> Result<Option<ExitReport>> {
    let config = &context.config;
    let open_store = store::open_store(config.location.clone(), config.get_write_access());
    let (store, migration) = runtime::extend_start_timeout(open_store).await?;
    if let Some(message) = describe_migration(&store, migration) {
        tracing::info!("{message}");
    }
    tracing::info!("using {}", config.describe_source());
    store::connections::configure_long_lived_store(&store, plan.lease / 2).await?;
    if store.is_pooled() {
        tracing::info!("the connection uses a pooler, so new jobs are found by polling");
    }

    if listener.is_some() {
        // Publishes the routing policy, so that it applies to the server's first request.
        let publisher = config.create_publisher();
        let declarations = plan.list_declarations(&publisher);
        store::declarations::publish_declarations(&store, &publisher, &declarations).await?;
    }
    let has_server = listener.is_some();
    let share_budget = move |plan: Plan| match has_server {
        true => Plan { payload_budget: plan.payload_budget.to_half(), ..plan },
        false => plan,
    };
    let _server =
        listener.map(|listener| BackgroundServer::start_thread(listener, context)).transpose()?;

    let path = config.path.as_ref().map_or(String::new(), |path| path.display().to_string());
    let PoolFlags { pool, queue, program, .. } = &args.pool;
    let selection = format!("{:?} {:?} {program:?}", pool.as_deref(), queue.join(","));
    let (flags, exclusive) = (context.flags.clone(), args.exclusive);
    let options = SupervisorOptions {
        store: store.clone(),
        plan: share_budget(plan),
        plan_loader: Box::new(move || {
            args.build_plan(&Config::from_flags(&flags)?).map(share_budget)
        }),
        exit_conditions: conditions,
        exclusive,
        ticks_schedules: mode == Mode::Work { ticks_schedules: true },
        identity: (path, selection),
        signals: Signals::install_handlers()?,
        console,
    };
    let result = runtime::run_supervisor(options).await;
    let _ = tokio::time::timeout(Duration::from_secs(2), store.close()).await;
    match result {
        Err(error @ runtime::Error::AlreadyRunning(_)) => {
            tracing::info!("{error}");
            Ok(None)
        }
        result => result.map(Some).map_err(|error| Failure::Failed(error.to_string())),
    }
}
