//! The command line: converts arguments to operations, and their replies to text.

mod admin;
mod arguments;
mod attempts;
mod confirmation;
mod context;
mod discover;
mod dispatch;
mod dlq;
mod doctor;
mod failure;
mod input;
mod instances;
mod job_mutations;
mod jobs;
mod mcp;
mod monitoring;
mod output;
mod paging;
mod queues;
mod reference;
mod remote;
mod render;
mod schedules;
mod serve;
mod setup;
mod summary;
mod work;
mod workflows;

use std::process::ExitCode;

use arguments::{Cli, Command};
use clap::FromArgMatches;
use context::Context;
use failure::Result;
use shiftboss_shared::operations::Change;

use crate::config::Config;

pub(crate) fn run_cli() -> ExitCode {
    let matches = reference::build_command_tree().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let uses_color = cli.output.uses_color(&std::io::stderr());
    execute_cli(cli).unwrap_or_else(|failure| failure.report_error(uses_color))
}

fn execute_cli(Cli { command, store: flags, output }: Cli) -> Result<ExitCode> {
    let result_without_config = match command {
        Command::Init => Some(setup::write_sample_config(&flags, output)),
        Command::Commands => Some(reference::print_commands(output)),
        Command::Completions { shell } => Some(reference::print_completions(shell)),
        Command::Man { ref directory } => Some(reference::write_man_pages(directory)),
        _ => None,
    };
    if let Some(result) = result_without_config {
        return result.map(|()| ExitCode::SUCCESS);
    }
    let config = Config::from_flags(&flags)?;
    let initial_time_zone = std::env::var_os("TZ");
    #[allow(unsafe_code)]
    // SAFETY: no thread has been started yet.
    unsafe {
        config.environment.export_variables();
    }
    if std::env::var_os("TZ") != initial_time_zone {
        // `env_file` has set `TZ`, so local times in the arguments and the config are parsed again.
        return Ok(run_cli());
    }
    let context = Context::new(config, flags, output);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run_command(&context, command));
    runtime.block_on(context.close_store());
    // A blocked DNS lookup must not delay the exit.
    runtime.shutdown_background();
    result
}

async fn run_command(context: &Context, command: Command) -> Result<ExitCode> {
    use job_mutations::mutate_jobs;
    match command {
        Command::Work(_) => context.require_local("work", "the database"),
        Command::Flush(_) => context.require_local("flush", "the database"),
        Command::Serve(_) => context.require_local("serve", "the database"),
        Command::Migrate(_) => context.require_local("migrate", "the database"),
        Command::Doctor => context.require_local("doctor", "the host"),
        Command::Discover(_) => context.require_local("discover", "the host"),
        _ => Ok(()),
    }?;
    match command {
        Command::Work(args) => return work::run_work(context, args).await,
        Command::Flush(args) => return work::run_flush(context, args).await,
        Command::Doctor => return doctor::run_checks(context).await,
        Command::Init | Command::Commands | Command::Completions { .. } | Command::Man { .. } => {
            unreachable!("`execute_cli` runs the commands that need no config")
        }
        Command::Dispatch(args) => dispatch::run_dispatch(context, *args).await,
        Command::Status { queue, watch } => queues::show_status(context, queue, watch).await,
        Command::Queues => queues::list_queues(context).await,
        Command::Queue(command) => queues::run_command(context, command).await,
        Command::Pause { queue, mode } => queues::set_pause_mode(context, queue, Some(mode)).await,
        Command::Resume { queue } => queues::set_pause_mode(context, queue, None).await,
        Command::List(args) => jobs::list_jobs(context, args).await,
        Command::Inspect(request) => jobs::inspect_job(context, request).await,
        Command::Retry(args) => mutate_jobs(context, Change::Retry, args).await,
        Command::Cancel(args) => mutate_jobs(context, Change::Cancel, args).await,
        Command::Bury(args) => mutate_jobs(context, Change::Bury, args).await,
        Command::Delete(args) => mutate_jobs(context, Change::Delete, args).await,
        Command::Purge(args) => job_mutations::purge_jobs(context, args).await,
        Command::Clear { queue, yes, confirmation } => {
            job_mutations::clear_queue(context, queue, yes, confirmation).await
        }
        Command::RetryBuried(request) => dlq::redrive_jobs(context, request).await,
        Command::Dlq { command } => dlq::run_command(context, command).await,
        Command::Audit(paging) => monitoring::show_audit_log(context, paging).await,
        Command::Log(args) => monitoring::run_log_command(context, args).await,
        Command::Listen(filter) => monitoring::stream_events(context, filter).await,
        Command::Metrics { minutes } => monitoring::show_metrics(context, minutes).await,
        Command::Schedule(command) => schedules::run_command(context, command).await,
        Command::Workflow(command) => workflows::run_command(context, command).await,
        Command::Webhook(command) => admin::run_webhook_command(context, command).await,
        Command::Instances => instances::list_instances(context).await,
        Command::Instance(args) => instances::run_command(context, args).await,
        Command::Reload(args) => instances::reload_instances(context, args).await,
        Command::Recover => instances::recover_jobs(context).await,
        Command::Serve(flags) => serve::run_command(context, flags).await,
        Command::Token(command) => admin::run_token_command(context, command).await,
        Command::Mcp(command) => mcp::run_command(context, command).await,
        Command::Discover(args) => discover::run_command(context, args),
        Command::Migrate(args) => setup::migrate_store(context, args).await,
    }
    .map(|()| ExitCode::SUCCESS)
}
