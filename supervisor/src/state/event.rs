//! The inputs and outputs of the state machine.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use shiftboss_shared::model::{
    ClaimNumber, Declaration, InstanceId, Invalid, JobId, Moment, Name, Policy, Settlement,
};
use shiftboss_shared::operations::RecoveryScan;
use shiftboss_shared::store::{Claim, ClaimRequest, InboxHead, StoreSnapshot};

use super::{inbox::InboxRead, outage::Task};
use crate::config::Plan;
use crate::host::{HostReading, ResourceUsage};
use crate::process::WorkerKey;

/// Values that are too costly to pass in on every iteration, and are read on demand.
pub(crate) trait StateInputs {
    /// Reads the config again, for a reload.
    fn load_plan(&self) -> Result<Plan, Invalid>;
    /// Whether the cached policy has limits.
    fn has_limits(&self) -> bool;
    /// Whether the database sends a notification when a job is enqueued.
    fn has_wakeups(&self) -> bool;
}

pub(crate) enum Event {
    ClaimFinished(ClaimRequest, Result<Claim, String>),
    SettlementsWritten {
        /// Each job whose start marker was in the batch, and whether the marker was stored.
        start_markers: Vec<(JobId, bool)>,
        may_unblock_jobs: bool,
        /// Jobs that were buried because the database rejected their settlements.
        rejected_count: u64,
    },
    PollFinished(Result<PollResult, String>),
    /// Includes the time at which the successful heartbeat was sent.
    LeaseRenewed(InstanceId, Moment),
    /// Recovery deleted this instance. The heartbeat task registers a new one.
    LeaseRevoked,
    /// Includes the time at which the scan started.
    RecoveryScanned(RecoveryScan, Moment),
    /// New jobs may be claimable.
    Wakeup,
    /// The inbox may have new rows.
    InboxWakeup,
    /// The head is empty if the read failed.
    InboxRead(Box<InboxHead>),
    InboxAdmitted {
        row_count: usize,
        /// Another transaction had taken or locked some of the rows.
        is_contended: bool,
    },
    Published,
    /// No row is past its retention.
    Pruned,
    TaskSucceeded(Task),
    TaskFailed(Task, String),
    ProcessTreeKilled(WorkerKey),
    ResourcesSampled(Box<ResourceSample>),
}

/// I/O for the runtime to start. Each pool has its own actions, for its workers.
pub(crate) enum Action {
    Claim(ClaimRequest),
    /// The claim failed but may still commit, so heartbeats must release its jobs.
    AbandonClaim(ClaimNumber),
    WriteSettlements(InstanceId, Vec<Settlement>),
    /// Polls the store, and reads the top priority of each listed queue.
    Poll(Vec<Name>),
    ReadInbox(InboxRead),
    /// With a request, also claims the jobs, and sends [`Event::ClaimFinished`] first.
    AdmitInbox(Box<InboxHead>, Option<ClaimRequest>),
    Publish(Vec<Declaration>),
    /// Includes the age of each busy worker's job.
    SampleResources(HashMap<WorkerKey, Duration>),
    NotifyTicker,
    NotifyWebhooks(Arc<Policy>),
    /// A peer has exited, so its declarations may be obsolete.
    WithdrawObsoleteDeclarations,
    /// A reload replaced the plan, including its schedules and webhook settings.
    ApplyPlan,
    /// The number of the reload request, and the error if it failed.
    AcknowledgeReload(i64, Option<String>),
}

#[derive(Debug, Default)]
pub(crate) struct PollResult {
    pub(crate) started_at: Moment,
    pub(crate) snapshot: StoreSnapshot,
    /// The first admissible inbox row, before the poll admitted any.
    pub(crate) oldest_inbox_id: Option<i64>,
    /// Claimed jobs to cancel, sorted.
    pub(crate) cancelled_ids: Vec<JobId>,
    /// The time until a maintenance task that this supervisor can start is due.
    pub(crate) next_due: Option<Duration>,
    /// The priority of the next job in each queue of [`Action::Poll`].
    pub(crate) top_priorities: BTreeMap<Name, i16>,
}

pub(crate) struct ResourceSample {
    pub(crate) reading: HostReading,
    pub(crate) started_at: Moment,
    /// Each worker, with the age of its job.
    pub(crate) workers: Vec<(WorkerKey, Option<Duration>, ResourceUsage)>,
    pub(crate) total: ResourceUsage,
}
