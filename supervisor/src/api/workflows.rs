//! Operations on workflow runs.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use shiftboss_shared::model::{Invalid, Json, Name, Role};
use shiftboss_shared::operations::{self, Result, RunCommand, Source};
use shiftboss_shared::store::{Artifact, RunFilter, RunReceipt, RunRecord};
use shiftboss_shared::workflow::{Entry, Plan, RunRef, RunStatus, RunSummary};

use super::operation::{Call, Operation, define_operations};
use super::paging::{PageReply, PageRequest};
use super::stream::{ReplyStream, StreamedOperation, StreamedPart};

pub(crate) const RUN_ID_HELP: &str =
    "A run's id, or i123 for the one that row 123 of the inbox started";

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub(crate) struct Document(#[schemars(with = "Value")] pub(crate) Box<RawValue>);

define_operations!(
    /// Start a run of a workflow.
    pub(crate) struct Start {
        pub(crate) workflow: Name,
        /// The initial state, a JSON object.
        #[serde(default)]
        pub(crate) payload: Json,
        pub(crate) idempotency_key: Option<String>,
        /// Definitions that override those in `workflows/`, in the format of an export.
        #[schemars(with = "Option<Value>")]
        pub(crate) definition: Option<Arc<Plan>>,
    }
    #[route(new_create("workflow_start", "/workflows", Role::Submitter))]
    async fn run(self, call: &Call<'_>) -> Result<RunReceipt> {
        let source = match self.definition {
            Some(plan) => Source::Inline(plan.revalidate_plan(&self.workflow)?.into()),
            None => match call.config.workflows.load_workflow(&self.workflow)? {
                Some(plan) => Source::Inline(plan.into()),
                None => Source::Published(self.workflow),
            },
        };
        operations::start_run(&call.store, source, self.payload, self.idempotency_key).await
    }

    /// List workflow runs, newest first.
    pub(crate) struct List {
        pub(crate) status: Option<RunStatus>,
        /// Only this workflow's runs.
        pub(crate) name: Option<Name>,
        #[serde(flatten)]
        pub(crate) page: PageRequest,
    }
    #[route(new_get("workflow_list", "/workflows"))]
    async fn run(self, call: &Call<'_>) -> Result<PageReply<RunSummary>> {
        let filter = RunFilter { status: self.status, workflow: self.name };
        Ok(operations::list_runs(&call.store, &filter, self.page.to_paging()?).await?.into())
    }

    /// Show a run's current step, wait condition, artifacts and state.
    #[derive(Debug, clap::Args)]
    pub(crate) struct Status {
        #[arg(help = RUN_ID_HELP)]
        id: RunRef,
    }
    #[route(new_get("workflow_status", "/workflows/{id}"))]
    async fn run(self, call: &Call<'_>) -> Result<RunRecord> {
        operations::get_run(&call.store, self.id).await
    }

    /// Send a signal to a run. `approval`, `rejected` and `input` resolve one wait, and a second
    /// response is rejected. Specify `wait` to identify the wait that was reviewed.
    pub(crate) struct Signal {
        pub(crate) id: RunRef,
        pub(crate) signal: Name,
        /// The value to store in the state under the signal's name.
        #[serde(default)]
        pub(crate) data: Json,
        /// The `waiting_for.id` of the run's status. The signal is rejected unless that wait is open.
        pub(crate) wait: Option<u32>,
        /// Whether to buffer the signal until any wait consumes it. The default is false with `wait` and
        /// for `approval`, `rejected` and `input`, and true otherwise.
        pub(crate) buffer: Option<bool>,
    }
    #[route(new_post("workflow_signal", "/workflows/{id}/signals/{signal}"))]
    async fn run(self, call: &Call<'_>) -> Result<RunSummary> {
        let command = RunCommand::from_signal(self.signal, self.data, self.wait, self.buffer)?;
        operations::execute_run_command(&call.store, self.id, command).await
    }

    /// Restore the state after a step, and continue with the next step.
    #[derive(Debug, clap::Args)]
    pub(crate) struct Rewind {
        #[arg(help = RUN_ID_HELP)]
        pub(crate) id: RunRef,
        /// A step's zero-based index, or its name.
        pub(crate) step: String,
    }
    #[route(new_post("workflow_rewind", "/workflows/{id}/rewind/{step}"))]
    async fn run(self, call: &Call<'_>) -> Result<RunSummary> {
        operations::execute_run_command(&call.store, self.id, RunCommand::Rewind(self.step)).await
    }

    /// List a run's timeline events, oldest first.
    pub(crate) struct Timeline {
        pub(crate) id: RunRef,
        #[serde(flatten)]
        pub(crate) page: PageRequest,
    }
    #[route(new_get("workflow_timeline", "/workflows/{id}/timeline"))]
    async fn run(self, call: &Call<'_>) -> Result<PageReply<Entry>> {
        let paging = self.page.to_paging()?;
        Ok(operations::list_timeline_entries(&call.store, self.id, paging).await?.into())
    }

    /// Show the state after the latest completion of a step.
    #[derive(Debug, clap::Args)]
    pub(crate) struct StateAt {
        #[arg(help = RUN_ID_HELP)]
        pub(crate) id: RunRef,
        /// A step's zero-based index, or its name.
        pub(crate) step: String,
    }
    #[route(new_get("workflow_state_at", "/workflows/{id}/states/{step}"))]
    async fn run(self, call: &Call<'_>) -> Result<Json> {
        operations::get_state_at_step(&call.store, self.id, &self.step).await
    }

    /// List a run's artifacts.
    #[derive(Debug, clap::Args)]
    pub(crate) struct Artifacts {
        #[arg(help = RUN_ID_HELP)]
        pub(crate) id: RunRef,
        #[arg(long, help = "Also show each artifact's content")]
        #[serde(default)]
        pub(crate) with_content: bool,
    }
    #[route(new_get("workflow_artifacts", "/workflows/{id}/artifacts"))]
    async fn run(self, call: &Call<'_>) -> Result<Vec<Artifact>> {
        operations::list_artifacts(&call.store, self.id, self.with_content).await
    }

    /// Show an artifact with its content.
    pub(crate) struct GetArtifact {
        pub(crate) id: RunRef,
        pub(crate) key: Name,
    }
    #[route(new_get("workflow_artifact", "/workflows/{id}/artifacts/{key}"))]
    async fn run(self, call: &Call<'_>) -> Result<Artifact> {
        operations::get_artifact(&call.store, self.id, &self.key).await
    }

    /// Store an artifact of up to 8 MiB.
    pub(crate) struct PutArtifact {
        pub(crate) id: RunRef,
        pub(crate) key: Name,
        pub(crate) base64: String,
    }
    #[route(new_put("workflow_artifact_put", "/workflows/{id}/artifacts/{key}"))]
    async fn run(self, call: &Call<'_>) -> Result<Artifact> {
        let bytes = BASE64_STANDARD.decode(self.base64);
        let bytes = bytes.map_err(|error| Invalid(format!("`base64`: {error}")))?;
        operations::put_artifact(&call.store, self.id, &self.key, &bytes).await
    }

    /// Copy a run in its current state.
    #[derive(Debug, clap::Args)]
    pub(crate) struct Fork {
        #[arg(help = RUN_ID_HELP)]
        id: RunRef,
    }
    #[route(new_post("workflow_fork", "/workflows/{id}/fork"))]
    async fn run(self, call: &Call<'_>) -> Result<RunReceipt> {
        operations::fork_run(&call.store, self.id).await
    }

    /// Export a run with its complete history, for a replay.
    pub(crate) struct Export {
        pub(crate) id: RunRef,
    }
    #[route(new_get("workflow_export", "/workflows/{id}/export"))]
    async fn run(self, call: &Call<'_>) -> Result<Document> {
        let json = self.open_stream(call).await?.collect_json(&call.store).await?;
        Ok(Document(RawValue::from_string(json).expect("an export is JSON")))
    }

    /// Create a run from an export.
    pub(crate) struct Replay {
        pub(crate) export: Document,
    }
    #[route(new_create("workflow_replay", "/workflows/replay", Role::Operator))]
    async fn run(self, call: &Call<'_>) -> Result<RunReceipt> {
        operations::replay_run(&call.store, &self.export.0.get().parse()?).await
    }
);

impl StreamedOperation for Artifacts {
    async fn open_stream(self, call: &Call<'_>) -> Result<ReplyStream> {
        if !self.with_content {
            return Ok(ReplyStream::from_reply(&self.run(call).await?));
        }
        let id = operations::resolve_run_id(&call.store, self.id).await?;
        Ok(ReplyStream::new("[", StreamedPart::Artifacts(id), "]"))
    }
}

impl StreamedOperation for Export {
    async fn open_stream(self, call: &Call<'_>) -> Result<ReplyStream> {
        let export = operations::open_export(&call.store, self.id).await?;
        Ok(ReplyStream::new("", StreamedPart::Export(export), ""))
    }
}

macro_rules! define_run_commands {
    ($($(#[$doc:meta])* $command:ident $verb:literal,)*) => {define_operations!($(
        $(#[$doc])*
        #[derive(Debug, clap::Args)]
        pub(crate) struct $command {
            #[arg(help = RUN_ID_HELP)]
            id: RunRef,
            /// The `revision` of the run's status. The request is rejected if it has changed.
            #[arg(long, value_name = "N")]
            #[arg(help = "Fail unless the run is still at this revision, as shown by `workflow status`")]
            if_revision: Option<u32>,
        }
        #[route(new_post(concat!("workflow_", $verb), concat!("/workflows/{id}/", $verb)))]
        async fn run(self, call: &Call<'_>) -> Result<RunSummary> {
            let command = RunCommand::$command(self.if_revision);
            operations::execute_run_command(&call.store, self.id, command).await
        }
    )*);};
}

define_run_commands! {
    /// Pause a run. Running steps finish, and the next step does not start.
    Pause "pause",
    /// Resume a paused run.
    Resume "resume",
    /// Retry a failed run from the step that failed.
    Retry "retry",
    /// Stop a run's jobs, compensate its steps, and run its `on_cancel`.
    Cancel "cancel",
}
