//! The top-level commands and the global flags.

use std::path::PathBuf;

use shiftboss_shared::model::{Name, PauseMode, Span};

use super::output::Output;
use super::{
    admin, confirmation, discover, dispatch, dlq, input, instances, job_mutations, jobs, mcp,
    monitoring, paging, queues, schedules, serve, setup, work, workflows,
};
use crate::{api, config::StoreFlags};

/// Runs background jobs, written in any language, from SQLite, PostgreSQL or MySQL.
#[derive(Debug, clap::Parser)]
#[command(name = "shiftboss", version, max_term_width = 100)]
#[command(after_help = "Start with: shiftboss init")]
pub(super) struct Cli {
    #[command(subcommand)]
    pub(super) command: Command,
    #[command(flatten)]
    pub(super) store: StoreFlags,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Debug, clap::Subcommand)]
pub(super) enum Command {
    /// Write a starter shiftboss.toml with a working handler
    Init,
    /// Enqueue a job, or one for each line of a file
    Dispatch(Box<dispatch::Args>),
    /// Run jobs until a signal stops the supervisor
    Work(work::WorkArgs),
    /// Run every due job, print a summary and exit
    #[command(
        after_help = "Exits 3 if a job ended buried, awaits a retry or had no handler, if a workflow run failed, or if a signal stopped the run."
    )]
    Flush(work::FlushArgs),
    /// Count the jobs in each queue
    Status {
        /// Only this queue
        #[arg(long)]
        queue: Option<Name>,
        /// Refresh the output every second, or at this interval
        #[arg(long, value_name = "DURATION", num_args = 0..=1, default_missing_value = "1s")]
        watch: Option<Span>,
    },
    /// List the queues and the supervisors that serve them
    Queues,
    /// List jobs, newest first
    List(jobs::ListArgs),
    /// Show a job with its payload, result and attempts
    Inspect(api::jobs::Inspect),
    /// Requeue jobs immediately and reset their attempt counts; they keep their ids and history
    Retry(job_mutations::MutationArgs),
    /// Requeue all buried jobs
    RetryBuried(api::dlq::RetryBuried),
    /// Cancel jobs, and stop those that are running on any host
    Cancel(job_mutations::MutationArgs),
    /// Move jobs to the dead-letter queue, and stop those that are running on any host
    Bury(job_mutations::MutationArgs),
    /// Delete jobs that are not running, with their history
    Delete(job_mutations::MutationArgs),
    /// Delete the completed jobs past retention, or others by status and age
    Purge(api::jobs::Purge),
    /// Delete a queue's waiting jobs and cancel its running jobs; buried jobs are kept
    Clear {
        /// The queue's name
        queue: Name,
        /// Confirm the deletion
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        confirmation: confirmation::ConfirmationFlags,
    },
    /// Stop all hosts from claiming a queue's jobs
    Pause {
        /// The queue's name
        queue: Name,
        /// With `all`, the queue also rejects new jobs
        #[arg(long, default_value = "processing", value_parser = input::create_enum_parser::<PauseMode>(["processing", "all"]))]
        mode: PauseMode,
    },
    /// Resume a paused queue
    Resume {
        /// The queue's name
        queue: Name,
    },
    /// Remove a queue
    #[command(subcommand)]
    Queue(queues::Command),
    /// Summarize, list, redrive or purge the buried jobs in the dead-letter queue
    Dlq {
        #[command(subcommand)]
        command: Option<dlq::Command>,
    },
    /// List the audit log of operator actions, newest first
    Audit(paging::PageFlags),
    /// List job and workflow events, newest first
    Log(monitoring::LogArgs),
    /// Stream job and workflow events from all hosts
    Listen(api::monitoring::EventFilter),
    /// Show each handler's outcomes, run times and wait times
    Metrics {
        /// The time window in minutes, up to one week
        #[arg(long, value_name = "N", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..=10_080))]
        minutes: u32,
    },
    /// Manage interval and cron schedules
    #[command(subcommand)]
    Schedule(schedules::Command),
    /// Start, control and inspect workflow runs
    #[command(subcommand)]
    Workflow(workflows::Command),
    /// Manage webhooks, which send a POST request when a job or workflow run ends
    #[command(subcommand)]
    Webhook(admin::WebhookCommand),
    /// List the supervisors and their pools
    Instances,
    /// Show one supervisor, or remove a dead one
    Instance(instances::InstanceArgs),
    /// Reload supervisors' config and replace their workers, without interrupting jobs
    Reload(instances::ReloadArgs),
    /// Requeue the jobs of dead supervisors
    Recover,
    /// Serve the HTTP API, the dashboard and the Prometheus metrics
    #[command(visible_alias = "dashboard")]
    Serve(serve::ServeFlags),
    /// Add, list or revoke API tokens
    #[command(subcommand)]
    Token(admin::TokenCommand),
    /// Expose the operations to an AI assistant through MCP
    #[command(subcommand)]
    Mcp(mcp::Command),
    /// List the handlers that workers declare, or the executables in a directory
    Discover(discover::Args),
    /// Check the database, the queues and this host's handlers; exits 1 on a problem
    Doctor,
    /// Create or upgrade the store
    Migrate(setup::MigrateArgs),
    /// List every command; as JSON, with its arguments
    Commands,
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write a manual page for each command
    Man {
        /// The output directory
        #[arg(value_name = "DIRECTORY")]
        directory: PathBuf,
    },
}
