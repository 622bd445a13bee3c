//! Operations that enqueue, query and mutate jobs.

use std::sync::LazyLock;

use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use shiftboss_shared::model::{Invalid, JobId, JobRef, Name, NewJob, Role, Status, TimeFilter};
use shiftboss_shared::operations::{
    self, BulkResult, Change, Changed, Dispatched, Inspected, Precondition, Result,
};
use shiftboss_shared::store::{AttemptRecord, JobFilter, JobRecord, Receipt};

use super::fields::{Fields, MAX_BODY_BYTES, build_schema};
use super::operation::{Call, Operation, define_operations};
use super::paging::{PageReply, PageRequest};
use super::stream::{ReplyStream, StreamedOperation};

const MAX_BULK_JOBS: usize = 100_000;
const STATUS_HELP: &str =
    "Only jobs that are pending, processing, failed, completed, buried or cancelled";

#[derive(Serialize, Deserialize, JsonSchema)]
pub(crate) struct Receipts {
    #[serde(flatten)]
    pub(crate) total: Dispatched,
    /// The job ids, in request order.
    ids: Vec<JobId>,
}

impl DispatchMany {
    pub(crate) fn from_jobs(
        jobs: impl Iterator<Item = std::result::Result<NewJob, Invalid>>,
    ) -> Result<Self> {
        let (mut request, mut byte_count) = (Self { jobs: Vec::new() }, 0);
        // Reading stops just past either limit, because such a request is rejected anyway.
        for job in jobs.take(MAX_BULK_JOBS + 1) {
            let json = to_raw_value(&job?).expect("a job has only string keys");
            byte_count += request.jobs.push_mut(json).get().len();
            if byte_count > MAX_BODY_BYTES {
                break;
            }
        }
        Ok(request)
    }
}

define_operations!(
    /// Enqueue a job. The response is sent after the job is committed.
    pub(crate) struct Dispatch(pub(crate) NewJob);
    #[route(new_create("dispatch", "/jobs", Role::Submitter).with_queue_check())]
    async fn run(mut self, call: &Call<'_>) -> Result<Receipt> {
        call.pin_queue(&mut self.0)?;
        match call.batcher {
            Some(batcher) => batcher.dispatch_job(self.0).await,
            None => operations::dispatch_job(&call.store, &call.config.policy, self.0).await,
        }
    }

    /// Enqueue up to 100,000 jobs atomically.
    pub(crate) struct DispatchMany {
        #[schemars(with = "Vec<NewJob>")]
        pub(crate) jobs: Vec<Box<RawValue>>,
    }
    #[route(new_create("dispatch_many", "/jobs/bulk", Role::Submitter).with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<Receipts> {
        static SCHEMA: LazyLock<Schema> = LazyLock::new(build_schema::<NewJob>);
        if self.jobs.len() > MAX_BULK_JOBS {
            return Err(Invalid(format!("one request holds at most {MAX_BULK_JOBS} jobs")).into());
        }
        let mut jobs = Vec::with_capacity(self.jobs.len());
        for (index, job) in self.jobs.into_iter().enumerate() {
            let job = Fields::from_json(job.get().as_bytes())
                .and_then(|fields| fields.deserialize_request::<NewJob>(&SCHEMA))
                .and_then(|job| job.validate_keys().map(|()| job))
                .map_err(|error| Invalid(format!("job {index}: {error}")))?;
            call.pin_queue(jobs.push_mut(job))?;
        }
        let receipts = operations::dispatch_jobs(&call.store, &call.config.policy, &jobs).await?;
        let skipped = receipts.iter().filter(|receipt| receipt.deduplicated).count();
        let total = Dispatched { added: receipts.len() - skipped, skipped };
        Ok(Receipts { total, ids: receipts.iter().map(|receipt| receipt.id).collect() })
    }

    /// List jobs, newest first.
    #[derive(Debug, Clone, clap::Args)]
    pub(crate) struct List {
        /// Only this queue's jobs.
        #[arg(long)]
        pub(crate) queue: Option<Name>,
        #[arg(long, help = STATUS_HELP)]
        pub(crate) status: Option<Status>,
        #[arg(long, help = "Only this handler's jobs")]
        pub(crate) handler: Option<Name>,
        /// Only jobs enqueued by this schedule.
        #[arg(long, value_name = "NAME")]
        pub(crate) schedule: Option<Name>,
        #[arg(long, help = "Show each job's attempts too")]
        #[serde(default)]
        pub(crate) with_attempts: bool,
        /// Omit a job's attempts if they exceed 4 MiB. The operation `attempts` lists them in pages.
        #[arg(skip = true)]
        #[serde(default)]
        pub(crate) paged: bool,
        #[arg(skip)]
        #[serde(flatten)]
        pub(crate) page: PageRequest,
    }
    #[route(new_get("list", "/jobs").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<PageReply<JobRecord>> {
        let Self { queue, status, handler, schedule, with_attempts, page, .. } = self;
        call.check_queue(queue.as_ref())?;
        let filter = JobFilter { queue, handler, status, schedule, ..JobFilter::default() };
        let paging = page.to_paging()?;
        Ok(operations::list_jobs(&call.store, &filter, with_attempts, paging).await?.into())
    }

    /// Show a job with its payload, result and attempts.
    #[derive(Debug, clap::Args)]
    pub(crate) struct Inspect {
        #[arg(help = "A job's id, or i123 for row 123 of the inbox")]
        pub(crate) id: JobRef,
        /// Omit the attempts if they exceed 4 MiB. The operation `attempts` lists them in pages.
        #[arg(skip = true)]
        #[serde(default)]
        pub(crate) paged: bool,
    }
    #[route(new_get("inspect", "/jobs/{id}").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<Inspected> {
        call.inspect_job(self.id).await
    }

    /// List a job's attempts, oldest first.
    pub(crate) struct Attempts {
        pub(crate) id: JobId,
        #[serde(flatten)]
        pub(crate) page: PageRequest,
    }
    #[route(new_get("attempts", "/jobs/{id}/attempts").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<PageReply<AttemptRecord>> {
        call.check_queue(Some(&operations::get_job_record(&call.store, self.id).await?.queue))?;
        Ok(operations::list_attempts(&call.store, self.id, self.page.to_paging()?).await?.into())
    }

    /// Delete the completed jobs past retention, or others by status and age.
    #[derive(Debug, clap::Args)]
    pub(crate) struct Purge {
        /// Only this queue's jobs.
        #[arg(long)]
        queue: Option<Name>,
        /// Jobs that are completed, cancelled, buried, pending or failed [default: completed]
        #[arg(long)]
        status: Option<Status>,
        /// Jobs whose end time, or else creation time, is older than this; the default unit is days.
        #[arg(long, value_name = "AGE", value_parser = TimeFilter::from_age)]
        #[serde(default, deserialize_with = "TimeFilter::deserialize_age")]
        #[serde(skip_serializing_if = "Option::is_none")]
        older_than: Option<TimeFilter>,
        /// Confirm removing more than the completed jobs past retention.
        #[arg(long)]
        #[serde(default)]
        yes: bool,
    }
    #[route(new_post("purge", "/jobs/purge").with_queue_check())]
    async fn run(self, call: &Call<'_>) -> Result<BulkResult> {
        let Self { queue, status, older_than, yes } = self;
        call.check_queue(queue.as_ref())?;
        let request = operations::Purge { queue, status, older_than, confirmed: yes };
        operations::purge_jobs(&call.store, &request, call.progress).await
    }
);

impl StreamedOperation for List {
    async fn open_stream(self, call: &Call<'_>) -> Result<ReplyStream> {
        let (is_paged, page) = (self.paged, self.run(call).await?);
        let stream = ReplyStream::from_reply(&page);
        // A job whose attempts are omitted ends its page. No object inside a record has an `id`.
        Ok(match page.items.last().filter(|job| !is_paged && job.has_omitted_attempts()) {
            Some(job) => {
                let start = stream.head.rfind(r#"{"id":"#).expect("a record starts with `id`");
                stream.with_attempts(job, start)
            }
            None => stream,
        })
    }
}

impl StreamedOperation for Inspect {
    async fn open_stream(self, call: &Call<'_>) -> Result<ReplyStream> {
        let (is_paged, inspected) = (self.paged, self.run(call).await?);
        let stream = ReplyStream::from_reply(&inspected);
        Ok(match inspected {
            Inspected::Job(job) if !is_paged && job.has_omitted_attempts() => {
                stream.with_attempts(&job, 0)
            }
            _ => stream,
        })
    }
}

macro_rules! define_job_mutations {
    ($($(#[$doc:meta])* $mutation:ident $name:literal,)*) => {define_operations!($(
        $(#[$doc])*
        pub(crate) struct $mutation {
            /// If any job is missing or has the wrong status, no job is changed.
            pub(crate) ids: Vec<JobRef>,
            #[serde(flatten)]
            pub(crate) precondition: Precondition,
        }
        #[route(new_post($name, concat!("/jobs/", $name)).with_queue_check())]
        async fn run(self, call: &Call<'_>) -> Result<Vec<Changed>> {
            call.check_jobs(&self.ids).await?;
            let mutation = Change::$mutation;
            operations::change_jobs(&call.store, mutation, &self.ids, self.precondition).await
        }
    )*);};
}

define_job_mutations! {
    /// Requeue jobs immediately, and reset their attempt counts.
    Retry "retry",
    /// Cancel jobs, and stop those that are running.
    Cancel "cancel",
    /// Move jobs to the dead-letter queue, and stop those that are running.
    Bury "bury",
    /// Delete jobs that are not running, with their history.
    Delete "delete",
}
