//! The prefetch buffer, and the assignment of its jobs to workers.
//!
//! Pipelining is bounded by time: a worker receives only as many jobs as the measured throughput
//! finishes in `PIPELINE_TIME`. A job that has not started within `MAX_BUFFER_TIME` is released, so
//! that it does not wait behind a slow job.

use std::{cmp::Reverse, collections::VecDeque, sync::Arc, time::Duration};

use shiftboss_shared::model::{Job, JobError, Moment};

use super::start_markers::MarkerQueue;
use super::throughput::ThroughputEstimator;
use super::types::WorkerId;
use super::worker::Worker;
use super::worker_set::WorkerSet;

pub(super) const MAX_BUFFER_TIME: Duration = Duration::from_millis(100);
const PIPELINE_TIME: Duration = Duration::from_millis(10);
/// Below this mean run time, a start marker's commit is a significant part of a job's cost.
const SHORT_RUN_TIME: Duration = Duration::from_millis(100);
/// The maximum pipelined bytes, below the pipe capacity.
const MAX_PIPELINE_BYTES: usize = 60 << 10;
/// Pipelining to a worker pauses for this long after it writes output, so that its output can be
/// attributed to one attempt.
const PIPELINE_PAUSE: Duration = Duration::from_secs(1);

/// A claimed job that is not assigned to a worker.
pub(super) struct BufferedJob {
    pub(super) job: Arc<Job>,
    pub(super) release_at: Moment,
}

impl BufferedJob {
    pub(super) fn has_start_marker(&self) -> bool {
        self.job.retry_state.start_marker.is_some()
    }
}

#[derive(Default)]
pub(super) struct PrefetchBuffer {
    pub(super) jobs: VecDeque<BufferedJob>,
    pub(super) awaiting_marker: MarkerQueue,
    /// Whether the pool's mean run time is known, and below `SHORT_RUN_TIME`.
    has_short_jobs: bool,
    /// Jobs that may run only in an isolation worker.
    pub(super) suspects: Vec<BufferedJob>,
    /// Idle isolation workers retire at this time.
    pub(super) isolation_idle_until: Moment,
}

impl PrefetchBuffer {
    pub(super) fn push_claimed_jobs(&mut self, jobs: Vec<Arc<Job>>, now: Moment) {
        let release_at = now + MAX_BUFFER_TIME;
        self.jobs.extend(jobs.into_iter().map(|job| BufferedJob { job, release_at }));
    }

    /// Prepends unstarted `jobs`. The next step releases those for which no slot is free.
    pub(super) fn requeue_jobs(&mut self, jobs: Vec<Arc<Job>>, now: Moment) {
        for job in jobs.into_iter().rev() {
            self.jobs.push_front(BufferedJob { job, release_at: now });
        }
    }

    /// Inserts `job` before the first job that has no start marker.
    pub(super) fn insert_marked_job(&mut self, job: Arc<Job>, now: Moment) {
        let index = self.jobs.iter().take_while(|buffered| buffered.has_start_marker()).count();
        self.jobs.insert(index, BufferedJob { job, release_at: now + MAX_BUFFER_TIME });
    }

    pub(super) fn count_unreserved_slots(&self, workers: &WorkerSet) -> usize {
        let free_slots: usize =
            workers.list_available_workers().iter().map(|(_, slots)| slots).sum();
        free_slots.saturating_sub(self.awaiting_marker.len())
    }

    pub(super) fn assign_jobs(
        &mut self,
        workers: &mut WorkerSet,
        throughput: &ThroughputEstimator,
        now: Moment,
    ) {
        self.has_short_jobs =
            throughput.get_mean_run_time().is_some_and(|time| time < SHORT_RUN_TIME);
        if !workers.is_draining && !self.jobs.is_empty() && self.fill_free_slots(workers, now) {
            let depth = throughput.estimate_jobs(PIPELINE_TIME, 1, MAX_PIPELINE_BYTES);
            self.pipeline_jobs(workers, depth, now);
        }
    }

    /// Returns whether every free slot was filled.
    fn fill_free_slots(&mut self, workers: &mut WorkerSet, now: Moment) -> bool {
        let mut available = workers.list_available_workers();
        let mut free: usize = available.iter().map(|(_, slots)| slots).sum();
        let mut running = workers.list_running_jobs(now).count();
        // Workers with slots share the jobs evenly, but only `size.target` of them.
        let spread = if workers.get_max_capacity() > 1 { workers.size.target.max(1) } else { 1 };
        // Jobs whose slot groups are full are skipped.
        let (mut index, mut blocked_handlers) = (0, Vec::new());
        while let Some(buffered @ BufferedJob { job, .. }) = self.jobs.get(index)
            && let reserved =
                if buffered.has_start_marker() { 0 } else { self.awaiting_marker.len() }
            && free > reserved
        {
            let is_blocked = blocked_handlers.contains(&job.handler)
                || (reserved > 0 && workers.count_free_slots_for(&job.handler) <= reserved);
            let candidates = available.iter_mut().filter(|(id, slots)| {
                !is_blocked && *slots > 0 && can_start_job(&workers.by_id[id], job)
            });
            let Some((id, slots)) = candidates.take(spread).min_by_key(|entry| Reverse(entry.1))
            else {
                blocked_handlers.extend((!is_blocked).then(|| job.handler.clone()));
                index += 1;
                continue;
            };
            let Some(BufferedJob { job, .. }) = self.jobs.remove(index) else { break };
            if self.start_job(workers, *id, job, running, now) {
                let used = if workers.by_id[id].blocked_by.is_some() { *slots } else { 1 };
                (*slots, free, running) = (*slots - used, free - used, running + 1);
            }
        }
        free == 0
    }

    /// Sends `job` to a free slot of worker `id` and returns true, unless the job needs a start
    /// marker first or cannot run in this pool. `running_count` is the pool's running job count.
    pub(super) fn start_job(
        &mut self,
        workers: &mut WorkerSet,
        id: WorkerId,
        mut job: Arc<Job>,
        running_count: usize,
        now: Moment,
    ) -> bool {
        let settings = workers.by_id[&id].handlers.get(&job.handler);
        match settings.map(|settings| job.get_start_marker(settings, self.has_short_jobs)) {
            None => {
                let message = format!("this pool has no handler named {:?}", &*job.handler);
                workers.emit_deferral(job, JobError::new(JobError::UNKNOWN_HANDLER, message));
            }
            // The pool has grown beyond the slot count for which the permit was granted.
            Some(_) if job.permit.as_ref().is_some_and(|permit| running_count >= permit.slots) => {
                workers.emit_release(job);
            }
            Some(Some(marker)) if job.retry_state.start_marker.is_none() => {
                Arc::make_mut(&mut job).retry_state.start_marker = Some(marker);
                self.awaiting_marker.push_job(job, now);
            }
            Some(_) => {
                workers.send_job(id, job, None, now);
                return true;
            }
        }
        false
    }

    /// Queues up to `depth` jobs behind each busy sequential worker's running job.
    fn pipeline_jobs(&mut self, workers: &mut WorkerSet, depth: usize, now: Moment) {
        let busy_count = workers.iter().filter(|worker| worker.is_busy()).count();
        if depth == 0 || busy_count > workers.size.max_busy {
            return;
        }
        let ids = workers.find_ids(|worker| {
            worker.can_pipeline
                && worker.is_busy()
                && worker.is_responsive(now, PIPELINE_TIME)
                && worker.count_pipelined_jobs() <= depth / 2
                && worker.printed_at.is_none_or(|time| now.duration_since(time) > PIPELINE_PAUSE)
        });
        let jobs_per_worker = self.jobs.len().div_ceil(ids.len().max(1));
        for id in ids {
            for _ in 0..jobs_per_worker.min(depth - workers.by_id[&id].count_pipelined_jobs()) {
                let worker = &workers.by_id[&id];
                let next =
                    self.jobs.pop_front_if(|job| can_queue_job(worker, job, busy_count, now));
                let Some(BufferedJob { job, release_at }) = next else { break };
                workers.send_job(id, job, Some(release_at), now);
            }
        }
    }

    /// Requeues the pipelined jobs whose `start_by` has passed. Their worker will respond with
    /// `skip`, because it reads its clock only after sending the previous job's result.
    pub(super) fn revoke_expired_jobs(&mut self, workers: &mut WorkerSet, now: Moment) {
        let mut jobs = Vec::new();
        for worker in workers.by_id.values_mut().filter(|worker| worker.paused_at.is_none()) {
            let (capacity, previous_count) = (worker.get_capacity(), jobs.len());
            let queued =
                worker.in_flight.iter_mut().skip(capacity).filter(|entry| entry.job.is_some());
            let expired = queued.take_while(|entry| entry.start_by < Some(now));
            jobs.extend(expired.filter_map(|entry| entry.job.take()));
            worker.revoked_count += jobs.len() - previous_count;
        }
        self.requeue_jobs(jobs, now);
    }

    /// Releases the leading jobs whose `release_at` has passed, or all jobs during a drain.
    pub(super) fn release_expired_jobs(&mut self, workers: &mut WorkerSet, now: Moment) {
        let mut index = 0;
        while let Some(buffered) = self.jobs.get(index) {
            if workers.is_draining || buffered.release_at <= now {
                self.jobs
                    .remove(index)
                    .into_iter()
                    .for_each(|entry| workers.emit_release(entry.job));
            } else if buffered.has_start_marker() {
                // A marked job is inserted before jobs that have an earlier `release_at`.
                index += 1;
            } else {
                break;
            }
        }
    }
}

/// Returns whether `job` may use a free slot of `worker`, which is not an isolation worker.
fn can_start_job(worker: &Worker, job: &Job) -> bool {
    worker.count_free_group_slots(&job.handler) > 0
        && (worker.get_capacity() == 1 || job.retry_state.get_isolation_limit().is_none())
}

/// Returns whether `buffered` may be pipelined to `worker` while `busy_count` workers are busy.
fn can_queue_job(worker: &Worker, buffered: &BufferedJob, busy_count: usize, now: Moment) -> bool {
    let job = &buffered.job;
    let needs_no_marker = |settings| job.get_start_marker(settings, true).is_none();
    worker.is_accepting_jobs()
        && buffered.release_at > now + PIPELINE_TIME
        && worker.in_flight_bytes + job.estimate_bytes() <= MAX_PIPELINE_BYTES
        && job.retry_state.get_isolation_limit().is_none()
        && job.permit.as_ref().is_none_or(|permit| busy_count <= permit.slots)
        && worker.handlers.get(&job.handler).is_some_and(needs_no_marker)
}
