//! The pool's inputs and outputs.

use std::{collections::BTreeMap, num::NonZeroUsize, sync::Arc, time::Duration};

use shiftboss_shared::model::{
    AttemptResult, Job, JobError, Json, Moment, Name, Settings, Settlement,
};
use shiftboss_shared::protocol::Seq;

/// The time between SIGTERM and SIGKILL.
pub(crate) const KILL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct WorkerId(pub(crate) u32);

/// The settings of one generation of workers.
#[derive(Debug, Clone, Default)]
pub(crate) struct PoolSettings {
    pub(crate) idle_grace: Duration,
    pub(crate) boot_timeout: Duration,
    /// Caps the slot count that a worker announces.
    pub(crate) concurrency: Option<NonZeroUsize>,
    pub(crate) recycle: RecycleLimits,
    pub(crate) handlers: BTreeMap<Name, Settings>,
    pub(crate) defaults: Settings,
    /// The limit names that a worker's handlers may reference.
    pub(crate) limits: Vec<Name>,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RecycleLimits {
    pub(crate) jobs: Option<u64>,
    pub(crate) memory: Option<u64>,
    pub(crate) age: Option<Duration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct PoolSize {
    /// The worker count to maintain. Excess workers retire after being idle for `idle_grace`.
    pub(crate) target: usize,
    /// The maximum number of busy workers, across all generations.
    pub(crate) max_busy: usize,
    /// If true, idle workers above `target` retire immediately.
    pub(crate) shed: bool,
}

#[derive(Debug)]
pub(crate) enum WorkerResponse {
    /// `done`, `fail` or `snooze`, with the output if the worker captured it.
    Ended(AttemptResult, Option<String>),
    Skip,
    Progress(Json),
    Log(String),
    /// All output so far, from a worker that may be killed before it sends a result.
    Output(String),
}

#[derive(Debug)]
pub(crate) enum Action {
    /// If `is_canary`, the worker is started with the next generation's settings.
    Spawn { worker: WorkerId, is_canary: bool },
    /// If `start_by` is set, the job is pipelined, and the worker must skip it after that time.
    Send { worker: WorkerId, seq: Seq, job: Arc<Job>, start_by: Option<Moment> },
    /// Stop one job of a worker that has slots.
    Cancel { worker: WorkerId, seq: Seq },
    /// Close the worker's input, which makes it exit.
    Close(WorkerId),
    /// Terminate the worker's process tree, then call `Pool::remove_worker`.
    Stop { worker: WorkerId, kill_timeout: Duration },
    /// Write the settlement to the store.
    Settle(Settlement),
    /// Log or publish a change in the pool.
    Notify(Notice),
}

#[derive(Debug)]
pub(crate) enum Notice {
    /// The handlers that a generation's workers announce, with the config's overrides applied.
    HandlersAnnounced(BTreeMap<Name, Settings>),
    WorkerFailed(WorkerFailureStreak),
    JobDeferred(Name, JobError),
    /// Holds the key of the `recycle` limit that a worker reached.
    Recycling(&'static str),
}

/// Consecutive worker failures that no job caused.
#[derive(Debug, Clone)]
pub(crate) struct WorkerFailureStreak {
    pub(crate) message: String,
    /// The number of consecutive spawn rounds that failed.
    pub(crate) rounds: u32,
    /// The spawn time of the first worker that failed.
    pub(crate) since: Moment,
    pub(crate) retry_at: Moment,
    pub(super) is_boot_failure: bool,
    pub(super) failed_at: Moment,
}

/// The status of a new generation's first worker, which must boot before the old workers retire.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum CanaryStatus {
    Booting,
    /// Holds the handlers that the worker announced.
    Passed(BTreeMap<Name, Settings>),
    Failed(String),
}

/// The number of jobs to claim: `free_slots` to start immediately, plus `prefetch_count`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ClaimDemand {
    pub(crate) free_slots: usize,
    pub(crate) prefetch_count: usize,
}

/// A snapshot of worker and job counts, for scaling and status reports.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct PoolLoad {
    /// Workers of the current generation that accept jobs or are booting.
    pub(crate) workers: usize,
    pub(crate) booting: usize,
    /// Workers that have a job, of any generation.
    pub(crate) busy: usize,
    /// Busy workers that will accept no further job.
    pub(crate) draining: usize,
    /// Busy workers of earlier generations.
    pub(crate) outdated: usize,
    /// Jobs running in workers that are not draining.
    pub(crate) running: usize,
    pub(crate) free_slots: usize,
    pub(crate) slots_per_worker: usize,
    /// Claimed jobs that have not started.
    pub(crate) unstarted: usize,
    pub(crate) run_time: Option<Duration>,
    /// The time since the newest running job started.
    pub(crate) min_job_age: Duration,
    pub(crate) boot_time: Option<Duration>,
}
