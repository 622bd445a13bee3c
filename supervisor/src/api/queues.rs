//! Operations on queues.

use shiftboss_shared::model::{Invalid, Name, PauseMode};
use shiftboss_shared::operations::{
    self, BulkResult, Cleared, Confirmation, Paused, QueueView, Result, StatusReply,
};
use shiftboss_shared::store;

use super::operation::{Call, define_operations};

define_operations!(
    /// Count the jobs in each queue.
    pub(crate) struct Status {
        /// Only this queue.
        pub(crate) queue: Option<Name>,
    }
    #[route(new_get("status", "/status").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<StatusReply> {
        self.queue.iter().try_for_each(|queue| call.check_queue(Some(queue)))?;
        let StatusReply { queues } = operations::get_status(&call.store, self.queue).await?;
        Ok(StatusReply { queues: call.filter_by_queue(queues, |queue| Some(&queue.name)) })
    }

    /// List the queues and the supervisors that serve them.
    pub(crate) struct List {}
    #[route(new_get("queues", "/queues").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<Vec<QueueView>> {
        let queues = operations::list_queues(&call.store).await?;
        Ok(call.filter_by_queue(queues, |queue| Some(&queue.status.name)))
    }

    /// Stop all hosts from claiming a queue's jobs.
    pub(crate) struct Pause {
        pub(crate) queue: Name,
        /// The default is a paused queue's current mode, or else `processing`.
        pub(crate) mode: Option<PauseMode>,
    }
    #[route(new_post("pause", "/queues/{queue}/pause").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<Paused> {
        call.check_queue(Some(&self.queue))?;
        let policy = store::policy::load_policy(&call.store).await?;
        let current_mode = policy.paused.get(&self.queue).copied();
        let mode = self.mode.or(current_mode).unwrap_or(PauseMode::Processing);
        operations::set_pause_mode(&call.store, self.queue, Some(mode)).await
    }

    /// Resume a paused queue.
    pub(crate) struct Resume {
        pub(crate) queue: Name,
    }
    #[route(new_post("resume", "/queues/{queue}/resume").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<Paused> {
        call.check_queue(Some(&self.queue))?;
        operations::set_pause_mode(&call.store, self.queue, None).await
    }

    /// Delete a queue's waiting jobs and cancel its running jobs. Buried jobs are kept.
    pub(crate) struct Clear {
        pub(crate) queue: Name,
        /// Confirms the deletion.
        #[serde(default)]
        pub(crate) yes: bool,
        #[serde(flatten)]
        pub(crate) confirmation: Confirmation,
    }
    #[route(new_post("clear", "/queues/{queue}/clear").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<Cleared> {
        let Self { queue, yes, confirmation } = self;
        call.check_queue(Some(&queue))?;
        if !yes && !confirmation.dry_run {
            let message = format!(
                "this removes every waiting job of {queue}; count them with --dry-run, or confirm with --yes"
            );
            return Err(Invalid(message).into());
        }
        operations::clear_queue(&call.store, &queue, confirmation, call.progress).await
    }

    /// Remove an unused queue.
    #[derive(Debug, clap::Args)]
    pub(crate) struct Remove {
        /// The queue's name.
        pub(crate) queue: Name,
        /// Confirm removing its completed and cancelled jobs.
        #[arg(long)]
        #[serde(default)]
        pub(crate) yes: bool,
    }
    #[route(new_delete("queue_remove", "/queues/{queue}").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<BulkResult> {
        call.check_queue(Some(&self.queue))?;
        operations::remove_queue(&call.store, &self.queue, self.yes, call.progress).await
    }
);
