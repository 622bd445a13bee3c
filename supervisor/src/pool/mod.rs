//! A pool of workers as a pure state machine.
//!
//! The caller reports events, calls [`Pool::run_step`] with the current time, and executes the
//! [`Action`]s. This module does no I/O and reads no clock, so its tests run in virtual time.
//!
//! Until it is settled, a claimed job is in exactly one of the [`PrefetchBuffer`], a worker of the
//! [`WorkerSet`], and the [`AttemptSettler`].

mod assignment;
mod attempts;
#[cfg(test)]
mod backpressure_tests;
mod demand;
mod handler_registry;
mod isolation;
#[cfg(test)]
mod simulation;
mod start_markers;
mod termination;
mod throughput;
mod types;
mod worker;
mod worker_events;
mod worker_lifecycle;
mod worker_set;

use std::{sync::Arc, time::Duration};

use assignment::PrefetchBuffer;
use attempts::{AttemptSettler, build_interruption};
use demand::DemandEstimator;
use shiftboss_shared::model::{AttemptResult, Job, JobId, Moment, Name};
use shiftboss_shared::store::HandlerSet;
pub(crate) use types::*;
use worker::{Stage, Worker};
use worker_set::WorkerSet;

#[derive(Default)]
pub(crate) struct Pool {
    workers: WorkerSet,
    buffer: PrefetchBuffer,
    settler: AttemptSettler,
    demand: DemandEstimator,
    /// The number of workers that exited unexpectedly.
    pub(crate) restart_count: usize,
}

impl Pool {
    pub(crate) fn new(settings: PoolSettings, seed: u64) -> Self {
        Self { workers: WorkerSet::new(settings, seed), ..Self::default() }
    }

    /// Performs all work that is due at `now`.
    ///
    /// Every response that workers wrote before `now` must have been passed to the pool, unless
    /// their reads are paused. Otherwise a pipelined job could be revoked after it has started.
    pub(crate) fn run_step(&mut self, now: Moment) {
        let Self { workers, buffer, settler, demand, .. } = self;
        demand.throughput.update_means(now);
        buffer.revoke_expired_jobs(workers, now);
        termination::enforce_deadlines(workers, now);
        settler.settle_deferred_attempts(workers, now);
        buffer.assign_suspects(workers, now);
        buffer.assign_jobs(workers, &demand.throughput, now);
        buffer.awaiting_marker.emit_markers(workers, now);
        buffer.release_expired_jobs(workers, now);
        workers.recycle_worker(now);
        // Jobs that await their start marker have reserved slots in idle workers.
        if buffer.awaiting_marker.is_empty() {
            workers.retire_idle_workers(now);
        }
        buffer.resize_isolation(workers, now);
        workers.retire_obsolete_workers();
        workers.close_drained_workers(now);
        workers.spawn_missing_workers(now);
    }

    /// Swaps the pending actions into `empty`, so that both allocations are reused.
    pub(crate) fn take_actions(&mut self, empty: &mut Vec<Action>) {
        std::mem::swap(&mut self.workers.actions, empty);
    }

    /// Returns the next time after `now` at which [`Pool::run_step`] may have work.
    pub(crate) fn find_next_deadline(&self, now: Moment) -> Option<Moment> {
        let first_unmarked = self.buffer.jobs.iter().find(|buffered| !buffered.has_start_marker());
        let deadlines = [
            self.buffer.jobs.front().map(|buffered| buffered.release_at),
            first_unmarked.map(|buffered| buffered.release_at),
            self.settler.deferred.front().map(|deferred| deferred.settle_at),
            self.get_failure_streak().map(|streak| streak.retry_at),
            self.buffer.suspects.first().map(|suspect| suspect.release_at),
            Some(self.buffer.isolation_idle_until),
            self.buffer.awaiting_marker.get_deadline(),
        ];
        let settings = &self.workers.settings;
        let by_worker = self.workers.iter().flat_map(|worker| worker.list_deadlines(settings));
        by_worker.chain(deadlines).flatten().filter(|&deadline| deadline > now).min()
    }

    pub(crate) fn set_size(&mut self, size: PoolSize) {
        self.workers.size = size;
    }

    pub(crate) fn add_claimed_jobs(&mut self, jobs: Vec<Arc<Job>>, now: Moment) {
        self.demand.record_claim(&self.workers, &jobs, now);
        self.buffer.push_claimed_jobs(jobs, now);
        self.buffer.separate_suspects(&self.workers, now);
    }

    /// Handles the write of job `id`'s start marker. Unless `is_stored`, its claim is lost.
    pub(crate) fn handle_marker_result(&mut self, id: JobId, is_stored: bool, now: Moment) {
        if let Some((job, delay)) = self.buffer.awaiting_marker.take_job(id, now)
            && is_stored
        {
            self.demand.throughput.record_marker_delay(delay);
            self.buffer.insert_marked_job(job, now);
            self.buffer.separate_suspects(&self.workers, now);
        }
    }

    /// Stops the running jobs among `sorted_ids`. An unstarted job is either released within
    /// `MAX_BUFFER_TIME`, or is running at the next call.
    pub(crate) fn cancel_jobs(&mut self, sorted_ids: &[JobId], now: Moment) {
        let running = self.workers.by_id.values_mut().flat_map(Worker::list_running_jobs_mut);
        for entry in running.filter(|entry| !entry.is_stopping) {
            if entry.job.as_ref().is_some_and(|job| sorted_ids.binary_search(&job.id).is_ok()) {
                (entry.is_cancelled, entry.deadline) = (true, Some(now));
            }
        }
    }

    /// Spawns one worker of the next generation. The current generation keeps running jobs.
    pub(crate) fn start_canary(&mut self, settings: PoolSettings, now: Moment) {
        self.workers.canary = Some((settings, CanaryStatus::Booting));
        self.workers.spawn_worker(true, now);
    }

    /// Makes the canary's generation the current one, and retires every older worker.
    pub(crate) fn accept_generation(&mut self) {
        self.workers.promote_canary();
    }

    pub(crate) fn reject_generation(&mut self) {
        self.workers.canary = None;
        self.workers.retire_obsolete_workers();
    }

    /// Stops accepting jobs. Every worker exits after its running jobs finish.
    pub(crate) fn start_drain(&mut self) {
        (self.workers.is_draining, self.workers.canary) = (true, None);
    }

    /// Drains the pool because the supervisor received a stop signal.
    pub(crate) fn start_shutdown(&mut self) {
        self.settler.is_shutting_down = true;
        self.start_drain();
    }

    /// Stops every running job without counting its attempt, and releases the unstarted jobs.
    pub(crate) fn abort_jobs(&mut self, message: &str, now: Moment) {
        self.interrupt_jobs(|_| true, &build_interruption("shutdown", message), KILL_TIMEOUT, now);
    }

    /// Like [`Pool::abort_jobs`], but skips workers whose jobs may outlast the lease.
    pub(crate) fn handle_disconnect(&mut self, message: &str, kill_timeout: Duration, now: Moment) {
        let result = build_interruption("disconnected", message);
        self.interrupt_jobs(|worker| !worker.can_outlast_lease(), &result, kill_timeout, now);
    }

    fn interrupt_jobs(
        &mut self,
        filter: impl Fn(&Worker) -> bool,
        result: &AttemptResult,
        kill_timeout: Duration,
        now: Moment,
    ) {
        let Self { workers, buffer, .. } = self;
        let is_affected = |worker: &Worker| workers.is_draining || worker.is_busy();
        for id in workers.find_ids(|worker| is_affected(worker) && filter(worker)) {
            termination::stop_worker(workers, id, kill_timeout, |_, _| result.clone());
        }
        buffer.jobs.iter_mut().for_each(|buffered| buffered.release_at = now);
        buffer.suspects.drain(..).for_each(|suspect| workers.emit_release(suspect.job));
        buffer.release_expired_jobs(workers, now);
    }

    /// Counts the claimed jobs that are not yet settled.
    pub(crate) fn count_claimed_jobs(&self) -> usize {
        let buffered = self.buffer.jobs.len() + self.buffer.awaiting_marker.len();
        let in_flight: usize = self.workers.iter().map(Worker::count_jobs).sum();
        buffered + in_flight + self.buffer.suspects.len() + self.settler.deferred.len()
    }

    /// Returns the size of the payloads that wait for a worker, except for the prefetched ones.
    pub(crate) fn count_unsent_bytes(&self) -> usize {
        let suspects = self.buffer.suspects.iter().map(|suspect| suspect.job.estimate_bytes());
        self.workers.iter().map(|worker| worker.unsent_bytes).chain(suspects).sum()
    }

    /// Returns whether any claimed job must not outlast the supervisor's lease.
    pub(crate) fn has_leased_jobs(&self) -> bool {
        let exempt = self.workers.iter().filter(|worker| worker.can_outlast_lease());
        self.count_claimed_jobs() > exempt.map(Worker::count_jobs).sum()
    }

    /// Returns whether the pool has no claimed job and no pending action.
    pub(crate) fn is_idle(&self) -> bool {
        self.count_claimed_jobs() == 0 && self.workers.actions.is_empty()
    }

    /// Returns whether the pool has drained, and can be dropped without losing a settlement.
    pub(crate) fn is_finished(&self) -> bool {
        self.workers.is_draining && self.workers.by_id.is_empty() && self.is_idle()
    }

    /// Returns whether no worker has sent a job result since the current generation started.
    pub(crate) fn has_no_job_result(&self) -> bool {
        !self.workers.has_job_result
    }

    pub(crate) fn has_finished_jobs(&self) -> bool {
        self.demand.throughput.get_mean_run_time().is_some()
    }

    pub(crate) fn has_no_ready_worker(&self) -> bool {
        !self.workers.iter().any(Worker::is_accepting_jobs)
    }

    pub(crate) fn get_generation(&self) -> u32 {
        self.workers.generation
    }

    pub(crate) fn get_failure_streak(&self) -> Option<&WorkerFailureStreak> {
        self.workers.failure_streak.as_ref()
    }

    pub(crate) fn get_canary_status(&self) -> Option<&CanaryStatus> {
        self.workers.canary.as_ref().map(|(_, status)| status)
    }

    pub(crate) fn get_slots_per_worker(&self) -> usize {
        self.workers.get_max_capacity()
    }

    /// Yields each running job with its worker and the time since it started.
    pub(crate) fn list_running_jobs(
        &self,
        now: Moment,
    ) -> impl Iterator<Item = (WorkerId, &Job, Duration)> {
        self.workers.list_running_jobs(now)
    }

    /// Returns whether the current generation announced its handlers, and `handler` is not one.
    pub(crate) fn is_handler_missing(&self, handler: &Name) -> bool {
        self.workers.handlers.as_ref().is_some_and(|registry| registry.get(handler).is_none())
    }

    /// Returns `None` if the workers accept every handler, or if none has booted.
    pub(crate) fn list_handlers(&self) -> Option<Vec<Name>> {
        self.workers.handlers.as_ref()?.list_handlers()
    }

    pub(crate) fn compute_demand(&self, now: Moment) -> ClaimDemand {
        self.demand.compute_demand(&self.workers, &self.buffer, None, self.buffer.jobs.len(), now)
    }

    /// Returns the demand per set of handlers, or `None` unless demand is split by slot group.
    pub(crate) fn list_split_demand(&self, now: Moment) -> Option<Vec<(HandlerSet, ClaimDemand)>> {
        self.demand.compute_split(&self.workers, &self.buffer, now)
    }

    pub(crate) fn compute_load(&self, now: Moment) -> PoolLoad {
        let mut load = PoolLoad {
            free_slots: self.buffer.count_unreserved_slots(&self.workers),
            slots_per_worker: self.get_slots_per_worker(),
            unstarted: self.buffer.jobs.len() + self.buffer.suspects.len(),
            run_time: self.demand.throughput.get_mean_run_time(),
            min_job_age: self.list_running_jobs(now).map(|(.., age)| age).min().unwrap_or_default(),
            boot_time: self.workers.boot_time,
            ..PoolLoad::default()
        };
        for worker in self.workers.iter() {
            let (is_busy, is_active) = (worker.is_busy(), worker.is_active());
            load.workers += usize::from(is_active);
            load.booting += usize::from(is_active && worker.stage == Stage::Booting);
            load.busy += usize::from(is_busy);
            load.running += if is_active { worker.list_running_jobs().len() } else { 0 };
            load.draining += usize::from(is_busy && !is_active);
            load.outdated += usize::from(is_busy && worker.generation < self.workers.generation);
            load.unstarted += worker.count_pipelined_jobs();
        }
        // While demand is split, the backlog probably has grouped handlers, which can use only
        // their group's slots.
        if let Some(slot_count) = self.demand.find_min_group_slots(&self.workers, now) {
            load.slots_per_worker = slot_count;
            load.free_slots = (load.workers * slot_count).saturating_sub(load.running);
        }
        load
    }
}
