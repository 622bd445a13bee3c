//! Operations on the event log, the audit log and the metrics.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use shiftboss_shared::model::{Event, JobRef, LogEntry, Name, Role, TimeFilter};
use shiftboss_shared::operations::{self, LogRequest, Result};
use shiftboss_shared::store::{AuditRecord, HandlerMetrics, LogFilter, MinuteThroughput};
use shiftboss_shared::workflow::RunRef;

use super::operation::{Call, Route, define_operations};
use super::paging::{PageReply, PageRequest};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema, clap::Args)]
pub(crate) struct EventFilter {
    /// Only this queue's jobs
    #[arg(long)]
    pub(crate) queue: Option<Name>,
    /// Only this handler's jobs, or this workflow's runs
    #[arg(long)]
    handler: Option<Name>,
    /// Only started, debug, completed, failed, retried, buried, cancelled or deleted, or a workflow event such as workflow_failed
    #[arg(long)]
    event: Option<Event>,
}

impl EventFilter {
    /// The event stream is not an `Operation`, because its response is unbounded.
    pub(crate) const ROUTE: Route = Route::new_get("listen", "/events").with_queue_check();

    pub(crate) fn into_log_filter(self) -> LogFilter {
        let Self { queue, handler, event } = self;
        LogFilter { queue, handler, event, ..LogFilter::default() }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Removed {
    pub(crate) count: usize,
}

define_operations!(
    /// List job and workflow events, newest first.
    #[derive(Debug, Clone, clap::Args)]
    pub(crate) struct Log {
        #[arg(long, value_name = "ID", help = "Only this job")]
        pub(crate) job: Option<JobRef>,
        /// Only this run and its jobs.
        #[arg(long, value_name = "ID", help = "Only this workflow run and its jobs")]
        pub(crate) workflow: Option<RunRef>,
        #[arg(long, value_name = "TIME")]
        #[arg(help = "Only events at or after this time; 2h means 2 hours ago")]
        pub(crate) since: Option<TimeFilter>,
        #[command(flatten)]
        #[serde(flatten)]
        pub(crate) filter: EventFilter,
        #[arg(skip)]
        #[serde(flatten)]
        pub(crate) page: PageRequest,
    }
    #[route(new_get("log", "/logs").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<PageReply<LogEntry>> {
        let Self { job, workflow, since, filter, page } = self;
        let EventFilter { queue, handler, event } = filter;
        match (job, workflow) {
            (_, Some(_)) => call.check_queue(None)?,
            (Some(job), _) => call.check_jobs(&[job]).await?,
            _ => call.check_queue(queue.as_ref())?,
        }
        let request = LogRequest { job, workflow, handler, queue, event, since };
        Ok(operations::list_log_entries(&call.store, &request, page.to_paging()?).await?.into())
    }

    /// Delete old log entries. Jobs and their attempts are kept.
    #[derive(Debug, clap::Args)]
    pub(crate) struct PurgeLog {
        /// Delete the entries older than this; the default unit is days.
        #[arg(long, value_name = "AGE", value_parser = TimeFilter::from_age)]
        #[serde(deserialize_with = "TimeFilter::deserialize_age")]
        pub(crate) older_than: TimeFilter,
    }
    #[route(new_post("log_purge", "/logs/purge").with_role(Role::Admin))]
    async fn run(self, call: &Call<'_>) -> Result<Removed> {
        Ok(Removed { count: operations::purge_log(&call.store, self.older_than).await? })
    }

    /// List the audit log of operator actions, newest first.
    pub(crate) struct Audit {
        #[serde(flatten)]
        pub(crate) page: PageRequest,
    }
    #[route(new_get("audit", "/audit").with_role(Role::Operator))]
    async fn run(self, call: &Call<'_>) -> Result<PageReply<AuditRecord>> {
        Ok(operations::list_audit_records(&call.store, self.page.to_paging()?).await?.into())
    }

    /// Show each handler's outcomes, run times and wait times.
    pub(crate) struct Metrics {
        /// The time window, up to one week; the default is 60.
        #[schemars(range(min = 1, max = 10_080))]
        pub(crate) minutes: Option<u32>,
    }
    #[route(new_get("metrics", "/metrics"))]
    async fn run(self, call: &Call<'_>) -> Result<Vec<HandlerMetrics>> {
        operations::get_metrics(&call.store, self.minutes.unwrap_or(60)).await
    }

    /// Count the attempts that completed and failed in each minute, oldest first.
    pub(crate) struct Throughput {
        /// The time window, up to three hours; the default is 60.
        #[schemars(range(min = 1, max = 180))]
        pub(crate) minutes: Option<u32>,
    }
    #[route(new_get("throughput", "/throughput"))]
    async fn run(self, call: &Call<'_>) -> Result<Vec<MinuteThroughput>> {
        operations::get_throughput(&call.store, self.minutes.unwrap_or(60)).await
    }
);
