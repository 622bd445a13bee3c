//! Operations on the dead-letter queue, which holds the buried jobs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shiftboss_shared::model::{JobRef, Name, TimeFilter};
use shiftboss_shared::operations::{self, BulkResult, Confirmation, DeadSelector, Result};
use shiftboss_shared::store::{BurialCause, JobMutation, JobRecord};

use super::operation::{Call, define_operations};
use super::paging::{PageReply, PageRequest};

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema, clap::Args)]
pub(crate) struct Filters {
    /// Only this queue's jobs
    queue: Option<Name>,
    /// Only jobs buried with this error type
    #[arg(long, value_name = "TYPE")]
    error_type: Option<String>,
    /// Only this handler's jobs
    #[arg(long)]
    handler: Option<Name>,
    /// Only jobs buried at or after this time; 2h means 2 hours ago
    #[arg(long, value_name = "TIME")]
    from: Option<TimeFilter>,
    /// Only jobs buried before this time
    #[arg(long, value_name = "TIME")]
    to: Option<TimeFilter>,
}

impl From<Filters> for DeadSelector {
    fn from(Filters { queue, error_type, handler, from, to }: Filters) -> Self {
        Self { queue, error_type, handler, from, to, ..Self::default() }
    }
}

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema, clap::Args)]
#[serde(default)]
pub(crate) struct Selection {
    #[command(flatten)]
    #[serde(flatten)]
    filters: Filters,
    /// Select these job ids instead of using filters
    #[arg(long = "id", value_name = "ID", num_args = 1.., value_delimiter = ',')]
    ids: Vec<JobRef>,
    /// Select all buried jobs, or all in the given queue
    #[arg(long)]
    all: bool,
    #[arg(skip)]
    #[serde(flatten)]
    pub(crate) confirmation: Confirmation,
}

impl Selection {
    async fn mutate_jobs(
        self,
        call: &Call<'_>,
        action: (&'static str, JobMutation),
    ) -> Result<BulkResult> {
        match self.ids.is_empty() {
            true => call.check_queue(self.filters.queue.as_ref())?,
            false => call.check_jobs(&self.ids).await?,
        }
        let Self { filters, ids, all, confirmation } = self;
        let selector = DeadSelector { ids, all, ..filters.into() };
        let Call { store, progress, .. } = call;
        operations::mutate_buried_jobs(store, action, &selector, confirmation, progress).await
    }
}

define_operations!(
    /// Count the buried jobs by handler and error type.
    #[derive(Debug, Default, clap::Args)]
    pub(crate) struct Summary {
        /// Only this queue's jobs.
        pub(crate) queue: Option<Name>,
    }
    #[route(new_get("dlq_summary", "/dlq/summary").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<Vec<BurialCause>> {
        self.queue.iter().try_for_each(|queue| call.check_queue(Some(queue)))?;
        let groups = operations::list_burial_causes(&call.store, self.queue.as_ref()).await?;
        Ok(call.filter_by_queue(groups, |group| Some(&group.queue)))
    }

    /// List buried jobs, newest first.
    pub(crate) struct List {
        #[serde(flatten)]
        pub(crate) filters: Filters,
        #[serde(flatten)]
        pub(crate) page: PageRequest,
    }
    #[route(new_get("dlq_list", "/dlq").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<PageReply<JobRecord>> {
        call.check_queue(self.filters.queue.as_ref())?;
        let filter = DeadSelector::from(self.filters).build_filter(&call.store).await?;
        Ok(operations::list_jobs(&call.store, &filter, false, self.page.to_paging()?).await?.into())
    }

    /// Requeue buried jobs. Select them by `ids`, by filters, or with `all`.
    pub(crate) struct Redrive {
        #[serde(flatten)]
        pub(crate) selection: Selection,
    }
    #[route(new_post("dlq_redrive", "/dlq/redrive").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<BulkResult> {
        self.selection.mutate_jobs(call, ("dlq redrive", JobMutation::Retry)).await
    }

    /// Delete buried jobs. Select them by `ids`, by filters, or with `all`.
    pub(crate) struct Purge {
        #[serde(flatten)]
        pub(crate) selection: Selection,
    }
    #[route(new_post("dlq_purge", "/dlq/purge").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<BulkResult> {
        self.selection.mutate_jobs(call, ("dlq purge", JobMutation::Delete)).await
    }

    /// Requeue all buried jobs.
    #[derive(Debug, clap::Args)]
    pub(crate) struct RetryBuried {
        /// Only this queue's jobs.
        #[arg(long)]
        pub(crate) queue: Option<Name>,
    }
    #[route(new_post("retry_buried", "/dlq/retry-buried").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<BulkResult> {
        let filters = Filters { queue: self.queue, ..Filters::default() };
        let selection = Selection { filters, all: true, ..Selection::default() };
        selection.mutate_jobs(call, ("retry-buried", JobMutation::Retry)).await
    }
);
