//! Claim requests and their results.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;

use super::jobs::FastPathJob;
use super::policy::VersionedPolicy;
use crate::model::{
    ClaimNumber, InstanceId, Job, JobId, Json, Name, Permit, RetryState, Settlement, Timestamp,
};

/// Maximum total size of the payloads that one claim reads for jobs without a free slot.
pub const MAX_PREFETCH_BYTES: usize = 7 << 20;

#[derive(Debug, Clone)]
pub struct ClaimRequest {
    pub instance: InstanceId,
    pub number: ClaimNumber,
    /// Index of the claiming pool within `instance`.
    pub pool: u32,
    /// Maximum number of jobs that the pool can run concurrently.
    pub slots: usize,
    /// Queues in strict priority order.
    pub queues: Vec<Name>,
    pub limit: usize,
    /// Number of claimed jobs that can start immediately.
    pub free_slots: usize,
    /// Maximum total size of the large payloads to read, which only the first may exceed.
    pub max_payload_bytes: usize,
    /// Skips the index entries of recently claimed jobs. It also skips jobs inserted before this
    /// position since then, so the caller must regularly claim with `None`.
    pub after: Option<ClaimCursor>,
    /// Applies to limited jobs and, if `scan` is set, to all jobs.
    pub filter: Option<HandlerFilter>,
    /// Replaces the fast path with a scan from this cursor, which the claim advances.
    pub scan: Option<Arc<ScanCursor>>,
}

impl ClaimRequest {
    /// Returns the payload size at which `limit` payloads still fit in `MAX_PREFETCH_BYTES`.
    pub(crate) fn get_small_payload_limit(&self) -> i64 {
        (MAX_PREFETCH_BYTES / self.limit.max(1)) as i64
    }
}

/// A position in a queue.
#[derive(Debug, Clone)]
pub struct ClaimCursor {
    pub(crate) queue: Name,
    pub(crate) priority_rank: i64,
    pub(crate) job_id: i64,
}

#[derive(Debug, Default)]
pub struct Claim {
    /// Runnable jobs, in start order.
    pub jobs: Vec<Arc<Job>>,
    /// Settlements for claimed jobs that are expired, corrupt, over the prefetch budget or missing
    /// a required permit. The caller must submit them.
    pub unrunnable: Vec<Settlement>,
    /// More jobs may be claimable, even if this claim returned fewer than the requested `limit`.
    pub has_more: bool,
}

impl Claim {
    pub fn count_jobs(&self) -> usize {
        self.jobs.len() + self.unrunnable.len()
    }

    /// Returns the position of the last job, or `None` if that job is under a limit.
    pub fn get_end_cursor(&self) -> Option<ClaimCursor> {
        let last = self.jobs.last().filter(|job| job.permit.is_none())?;
        let priority_rank = -i64::from(last.priority);
        Some(ClaimCursor { queue: last.queue.clone(), priority_rank, job_id: last.id.0 })
    }
}

/// One attempt at `request`, narrowed to the queues that `policy` allows.
#[derive(Clone, Copy)]
pub(crate) struct ClaimQuery<'a> {
    pub(crate) request: &'a ClaimRequest,
    pub(crate) queues: &'a [&'a Name],
    pub(crate) limit: usize,
    pub(crate) after: Option<&'a ClaimCursor>,
    pub(crate) policy: &'a VersionedPolicy,
}

/// The jobs of one fast-path enqueue. Either all or none of them have an `inbox_row`.
pub(crate) struct FastPathBatch<'a> {
    pub(crate) policy_version: i64,
    pub(crate) jobs: &'a [FastPathJob<'a>],
    /// Receives the jobs instead of `ready`. They must then share one queue.
    pub(crate) claim: Option<&'a ClaimRequest>,
}

/// The result of a [`ClaimQuery`], before the jobs in `unloaded` are loaded.
#[derive(Default)]
pub(crate) struct ClaimedRows {
    pub(crate) number: ClaimNumber,
    pub(crate) claimed_at: Timestamp,
    pub(crate) jobs: Vec<Arc<Job>>,
    /// The id of each job that is not loaded yet, and its payload size if known.
    pub(crate) unloaded: Vec<(i64, Option<i64>)>,
    pub(crate) permits: HashMap<i64, Arc<Permit>>,
    pub(crate) has_more: bool,
}

impl ClaimedRows {
    pub(crate) fn new(query: &ClaimQuery) -> Self {
        Self { number: query.request.number, ..Self::default() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.unloaded.is_empty()
    }

    /// Calls `push_job`, or adds the job to `unloaded` if its stored `payload` is invalid.
    pub(crate) fn push_fast_path_job(
        &mut self,
        queue: &Name,
        integers @ [id, ..]: [i64; 3],
        handler: &str,
        payload: &[u8],
    ) {
        let Ok(json) = Json::from_stored(payload) else {
            return self.unloaded.push((id, Some(payload.len() as i64)));
        };
        let handler = match self.jobs.last() {
            Some(previous) if *previous.handler == *handler => previous.handler.clone(),
            _ => Name::from_stored(handler),
        };
        self.push_job(queue, integers, handler, json);
    }

    /// Adds a job that has no retry state and no overrides.
    pub(crate) fn push_job(
        &mut self,
        queue: &Name,
        [id, priority, due_at]: [i64; 3],
        handler: Name,
        payload: Json,
    ) {
        self.jobs.push(Arc::new(Job {
            id: JobId(id),
            claim: self.number,
            claimed_at: self.claimed_at,
            due_at: Timestamp(due_at),
            handler,
            queue: queue.clone(),
            priority: priority as i16,
            payload,
            retry_state: RetryState::default(),
            expires_at: None,
            overrides: None,
            progress: None,
            permit: None,
            unloaded_bytes: 0,
        }));
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum HandlerSet {
    Only(BTreeSet<Name>),
    Except(BTreeSet<Name>),
}

impl HandlerSet {
    pub const ALL: Self = Self::Except(BTreeSet::new());

    pub fn contains(&self, handler: &Name) -> bool {
        match self {
            Self::Only(names) => names.contains(handler),
            Self::Except(names) => !names.contains(handler),
        }
    }
}

/// Selects the jobs that a claim may return.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HandlerFilter {
    pub handlers: HandlerSet,
    /// `(queue, handler)` pairs that other pools run.
    pub excluded: BTreeSet<(Name, Name)>,
}

/// The position in `ready` that successive claims with one filter have reached. Only a new cursor
/// finds a job that is requeued before this position.
#[derive(Debug, Default)]
pub struct ScanCursor(pub(crate) Mutex<ScanState>);

#[derive(Debug, Default)]
pub(crate) struct ScanState {
    /// The last job id that was read, by queue and priority rank.
    pub(crate) last_ids: BTreeMap<(Name, i64), i64>,
    pub(crate) is_truncated: bool,
}

impl ScanCursor {
    /// Returns whether the last claim stopped at `MAX_SKIPPED_JOBS`, before the end of its queues,
    /// and resets that flag.
    pub fn take_truncated_flag(&self) -> bool {
        std::mem::take(&mut self.0.lock().is_truncated)
    }
}
