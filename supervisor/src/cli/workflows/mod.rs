//! The `workflow` command and its subcommands.

mod files;
mod format;

use std::path::{Path, PathBuf};

use shiftboss_shared::model::Name;
use shiftboss_shared::store::RunReceipt;
use shiftboss_shared::workflow::{Run, RunRef, RunStatus};

use super::{context::Context, failure::Result, input, paging::PageFlags};
use crate::api::workflows as api;

#[derive(Debug, clap::Subcommand)]
pub(super) enum Command {
    /// Start a run, and print its id
    Start(StartArgs),
    /// Show a run's current step, wait condition, artifacts and state
    Status(api::Status),
    /// List runs, newest first
    List {
        /// Only runs that are running, paused, waiting_for_signal, waiting_for_workflows, completed, failed or cancelled
        #[arg(long)]
        status: Option<RunStatus>,
        /// Only this workflow's runs
        #[arg(long)]
        name: Option<Name>,
        #[command(flatten)]
        paging: PageFlags,
    },
    /// Resolve a run's wait with the signal `approval`
    Approve(ResolveWaitArgs),
    /// Resolve a run's wait with the signal `rejected`
    Reject(ResolveWaitArgs),
    /// Resolve a run's wait with the signal `input`
    Input(ResolveWaitArgs),
    /// Send a run a signal, which is buffered until a wait consumes it
    Signal {
        #[arg(help = api::RUN_ID_HELP)]
        id: RunRef,
        /// The signal's name
        name: Name,
        #[command(flatten)]
        data: SignalData,
    },
    /// Pause a run; running steps finish, and the next step does not start
    Pause(api::Pause),
    /// Resume a paused run
    Resume(api::Resume),
    /// Retry a failed run from the step that failed
    Retry(api::Retry),
    /// Stop a run's jobs, compensate its steps, and run its `on_cancel`
    Cancel(api::Cancel),
    /// List a run's artifacts
    Artifacts(api::Artifacts),
    /// Print an artifact, or store one
    Artifact {
        #[arg(help = api::RUN_ID_HELP)]
        id: RunRef,
        /// The artifact's name
        key: Name,
        /// Store this file, or - for standard input
        #[arg(long, value_name = "FILE")]
        put: Option<PathBuf>,
    },
    /// List a run's timeline events, oldest first
    #[command(mut_arg("limit", |limit| limit.default_value("100")))]
    Timeline {
        #[arg(help = api::RUN_ID_HELP)]
        id: RunRef,
        #[command(flatten)]
        paging: PageFlags,
    },
    /// Print the state after the latest completion of a step
    StateAt(api::StateAt),
    /// Restore the state after a step, and continue with the next step
    Rewind(api::Rewind),
    /// Copy a run in its current state, and print the copy's id
    Fork(api::Fork),
    /// Export a run with its complete history as JSON
    Export {
        #[arg(help = api::RUN_ID_HELP)]
        id: RunRef,
        /// Write to this file, not to standard output
        #[arg(long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Create a run from an export, and print its id
    Replay {
        /// The export, or - for standard input
        file: PathBuf,
    },
    /// Check definitions, and show their steps
    Check {
        /// A .toml or .json file [default: all in workflows/]
        file: Option<PathBuf>,
    },
}

#[derive(Debug, clap::Args)]
pub(super) struct StartArgs {
    /// The name of a file in workflows/, or the path of a .toml or .json file
    #[arg(value_name = "NAME|FILE")]
    workflow: String,
    /// The initial state: a JSON object, @FILE, or - for standard input [default: {}]
    #[arg(long, value_name = "JSON", allow_hyphen_values = true)]
    payload: Option<String>,
    /// If a run of the workflow has this key, print its id instead of starting a run
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(super) struct SignalData {
    /// The value to store in the state under the signal's name: JSON, @FILE, or - [default: {}]
    #[arg(long, value_name = "JSON", allow_hyphen_values = true)]
    data: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(super) struct ResolveWaitArgs {
    #[arg(help = api::RUN_ID_HELP)]
    id: RunRef,
    #[command(flatten)]
    data: SignalData,
    /// Send this signal instead
    #[arg(long, value_name = "NAME")]
    signal: Option<Name>,
    /// Fail unless this wait is open; `workflow status` shows its id
    #[arg(long, value_name = "ID")]
    wait: Option<u32>,
}

pub(super) async fn run_command(context: &Context, command: Command) -> Result<()> {
    let output = context.output;
    let resolve_wait = async |ResolveWaitArgs { id, data, signal, wait }, default_name: &str| {
        let signal = signal.map_or_else(|| default_name.parse(), Ok)?;
        let data = input::read_payload(data.data)?;
        context.call_api(api::Signal { id, signal, data, wait, buffer: Some(false) }).await
    };
    let run = match command {
        Command::Approve(args) => resolve_wait(args, "approval").await,
        Command::Reject(args) => resolve_wait(args, "rejected").await,
        Command::Input(args) => resolve_wait(args, "input").await,
        Command::Signal { id, name: signal, data } => {
            let data = input::read_payload(data.data)?;
            context.call_api(api::Signal { id, signal, data, wait: None, buffer: Some(true) }).await
        }
        Command::Pause(request) => context.call_api(request).await,
        Command::Resume(request) => context.call_api(request).await,
        Command::Retry(request) => context.call_api(request).await,
        Command::Cancel(request) => context.call_api(request).await,
        Command::Rewind(request) => context.call_api(request).await,
        Command::Start(args) => return start_run(context, args).await,
        Command::Status(request) => {
            return output.print_reply(&context.call_api(request).await?, format::format_details);
        }
        Command::List { status, name, paging } => {
            let build_request = |page| api::List { status, name: name.clone(), page };
            let format_page = |runs: &[_]| format::format_run_table(runs, output);
            return paging.print_pages(context, "No run matches", build_request, format_page).await;
        }
        Command::Timeline { id, paging } => {
            let build_request = |page| api::Timeline { id, page };
            let format_page = |entries: &[_]| format::format_timeline(entries, output);
            return paging.print_pages(context, "No more events", build_request, format_page).await;
        }
        Command::StateAt(request) => {
            return output.print_reply(&context.call_api(request).await?, format::format_state);
        }
        Command::Fork(request) => return print_run_id(context, context.call_api(request).await?),
        Command::Artifacts(request) => return files::list_artifacts(context, request).await,
        Command::Artifact { id, key, put } => {
            return files::get_or_put_artifact(context, id, key, put).await;
        }
        Command::Export { id, output } => return files::export_run(context, id, output).await,
        Command::Replay { file } => {
            return print_run_id(context, files::replay_export(context, &file).await?);
        }
        Command::Check { file } => return files::check_definitions(context, file),
    };
    output.print_reply(&run?, format::format_status)
}

/// Validates the payload and the definition first, so that invalid input does not create a store.
async fn start_run(context: &Context, args: StartArgs) -> Result<()> {
    let StartArgs { workflow: ref name, payload, idempotency_key } = args;
    let payload = input::read_payload(payload)?;
    Run::validate_payload(&payload)?;
    let plan = match name.contains('/') || crate::config::is_definition_file(Path::new(name)) {
        true => Some(context.config.workflows.load_workflow_file(Path::new(name))?),
        false => context.config.workflows.load_workflow(&name.parse()?)?,
    };
    let workflow =
        plan.as_ref().map_or_else(|| name.parse(), |plan| Ok(plan.get_name().clone()))?;
    let request =
        api::Start { workflow, payload, idempotency_key, definition: plan.map(Into::into) };
    print_run_id(context, context.call_api(request).await?)
}

fn print_run_id(context: &Context, receipt: RunReceipt) -> Result<()> {
    if receipt.deduplicated {
        context.output.print_note("A run with this key exists, so none was started");
    }
    context.output.print_reply(&receipt, |receipt| receipt.id.to_string())
}
