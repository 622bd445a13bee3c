//! The pool's workers, their generations, and the actions that the pool has emitted.

use std::{cmp::Reverse, collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use shiftboss_shared::model::{Job, JobError, Moment, Name, Settlement, Tail};
use shiftboss_shared::protocol::Seq;

use super::handler_registry::HandlerRegistry;
use super::types::{
    Action, CanaryStatus, Notice, PoolSettings, PoolSize, WorkerFailureStreak, WorkerId,
};
use super::worker::{InFlightJob, Stage, Worker};

const MIN_SPAWN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_SPAWN_BACKOFF: Duration = Duration::from_secs(5);
/// A larger job's payload is freed once it is sent, so that running jobs use no `payload_budget`.
const MAX_RETAINED_JOB_BYTES: usize = 4 << 10;

#[derive(Default)]
pub(super) struct WorkerSet {
    pub(super) by_id: BTreeMap<WorkerId, Worker>,
    pub(super) settings: PoolSettings,
    pub(super) generation: u32,
    /// The next generation's settings, and the status of its first worker.
    pub(super) canary: Option<(PoolSettings, CanaryStatus)>,
    pub(super) size: PoolSize,
    /// The handlers that the current generation announced.
    pub(super) handlers: Option<Rc<HandlerRegistry>>,
    pub(super) failure_streak: Option<WorkerFailureStreak>,
    /// True if a worker has sent a valid job result since the current generation started.
    pub(super) has_job_result: bool,
    pub(super) boot_time: Option<Duration>,
    pub(super) is_draining: bool,
    pub(super) last_id: u32,
    last_seq: Seq,
    pub(super) rng: fastrand::Rng,
    /// All parts of the pool append to this list, because actions must be executed in order.
    pub(super) actions: Vec<Action>,
}

impl WorkerSet {
    pub(super) fn new(settings: PoolSettings, seed: u64) -> Self {
        Self { settings, generation: 1, rng: fastrand::Rng::with_seed(seed), ..Self::default() }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Worker> + Clone {
        self.by_id.values()
    }

    pub(super) fn find_ids(&self, predicate: impl Fn(&Worker) -> bool) -> Vec<WorkerId> {
        self.by_id.iter().filter(|(_, worker)| predicate(worker)).map(|(&id, _)| id).collect()
    }

    pub(super) fn get_max_capacity(&self) -> usize {
        self.iter().map(Worker::get_capacity).max().unwrap_or(1)
    }

    pub(super) fn list_running_jobs(
        &self,
        now: Moment,
    ) -> impl Iterator<Item = (WorkerId, &Job, Duration)> {
        self.by_id.iter().flat_map(move |(&id, worker)| {
            let running = worker.list_running_jobs();
            running.filter_map(move |entry| {
                Some((id, entry.job.as_deref()?, now.duration_since(entry.started_at)))
            })
        })
    }

    /// Returns the workers that can start a job, with their free slot counts. The most loaded and
    /// most recently busy are first, so that at a low job rate the others stay idle and retire.
    pub(super) fn list_available_workers(&self) -> Vec<(WorkerId, usize)> {
        let mut available =
            Vec::from_iter(self.by_id.iter().filter(|(_, worker)| worker.count_free_slots() > 0));
        available.sort_by_key(|(_, worker)| Reverse((worker.in_flight.len(), worker.idle_since)));
        let busy = self.iter().filter(|worker| worker.is_busy() && !worker.is_isolated).count();
        let already_busy = available.iter().filter(|(_, worker)| worker.is_busy()).count();
        available.truncate(already_busy + self.size.max_busy.saturating_sub(busy));
        available.into_iter().map(|(&id, worker)| (id, worker.count_free_slots())).collect()
    }

    pub(super) fn count_free_slots_for(&self, handler: &Name) -> usize {
        let cap = |(id, slots)| self.by_id[&id].count_free_group_slots(handler).min(slots);
        self.list_available_workers().into_iter().map(cap).sum()
    }

    /// Sends `job` to worker `id`. If `start_by` is set, the job is pipelined behind another.
    /// A job that was unloaded when it was sent to another worker is released instead.
    pub(super) fn send_job(
        &mut self,
        id: WorkerId,
        job: Arc<Job>,
        start_by: Option<Moment>,
        now: Moment,
    ) {
        if job.unloaded_bytes > 0 {
            return self.emit_release(job);
        }
        let Some(worker) = self.by_id.get_mut(&id) else { return };
        self.last_seq += 1;
        let (seq, bytes) = (self.last_seq, job.estimate_bytes());
        let mut entry = InFlightJob { seq, bytes, start_by, started_at: now, ..Default::default() };
        let should_unload = start_by.is_none() && bytes > MAX_RETAINED_JOB_BYTES;
        entry.job = Some(if should_unload { job.to_unloaded().into() } else { Arc::clone(&job) });
        if start_by.is_none() {
            entry.start_timeout(&worker.handlers, now);
        }
        if !worker.is_busy() {
            worker.unattributed_output = Tail::default();
        }
        if worker.is_blocking(&job.handler) {
            worker.blocked_by = Some((seq, now));
        }
        worker.in_flight_bytes += bytes;
        worker.in_flight.push_back(entry);
        worker.remaining_jobs -= 1;
        if worker.remaining_jobs == 0 {
            worker.stage = Stage::Retiring;
            self.emit_notice(Notice::Recycling("jobs"));
        }
        self.actions.push(Action::Send { worker: id, seq, job, start_by });
    }

    /// Records a failure of worker `id`: it fails the canary, or extends `failure_streak`.
    pub(super) fn record_failure(&mut self, id: WorkerId, mut message: String, now: Moment) {
        let Some(worker) = self.by_id.get(&id) else { return };
        let output = worker.unattributed_output.clone().take_text().unwrap_or_default();
        if let Some(line) = output.lines().rfind(|line| !line.trim().is_empty()) {
            message = format!("{message}; it last printed: {line:.300}");
        }
        if worker.is_canary {
            if let Some((_, status)) = &mut self.canary {
                *status = CanaryStatus::Failed(message);
            }
            return;
        }
        // A worker that was spawned before the previous failure belongs to the same round.
        let previous = self.failure_streak.as_ref();
        if previous.is_some_and(|streak| worker.spawned_at < streak.failed_at) {
            return;
        }
        let (rounds, since) =
            previous.map_or((0, worker.spawned_at), |streak| (streak.rounds, streak.since));
        let streak = WorkerFailureStreak {
            message,
            rounds: rounds + 1,
            since,
            retry_at: now + (MIN_SPAWN_BACKOFF * (1 << rounds.min(10))).min(MAX_SPAWN_BACKOFF),
            is_boot_failure: worker.stage == Stage::Booting,
            failed_at: now,
        };
        self.failure_streak = Some(streak.clone());
        self.emit_notice(Notice::WorkerFailed(streak));
    }

    pub(super) fn emit_notice(&mut self, notice: Notice) {
        self.actions.push(Action::Notify(notice));
    }

    pub(super) fn emit_settlement(&mut self, settlement: Settlement) {
        self.actions.push(Action::Settle(settlement));
    }

    pub(super) fn emit_release(&mut self, job: Arc<Job>) {
        self.emit_settlement(Settlement::release_job(job));
    }

    pub(super) fn emit_deferral(&mut self, job: Arc<Job>, error: JobError) {
        self.emit_notice(Notice::JobDeferred(job.handler.clone(), error.clone()));
        self.emit_settlement(Settlement::defer_job(job, error));
    }
}
