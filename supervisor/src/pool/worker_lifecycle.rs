//! Spawning, retiring and recycling workers, and switching generations.
//!
//! Scaling down, recycling and reloading use the same drain: the worker enters `Stage::Retiring`,
//! finishes its jobs, and then has its input closed.

use std::{rc::Rc, time::Duration};

use shiftboss_shared::model::Moment;

use super::attempts::build_interruption;
use super::termination::stop_worker;
use super::types::{Action, CanaryStatus, KILL_TIMEOUT, Notice, WorkerId};
use super::worker::{MIN_STABLE_UPTIME, Stage, Worker};
use super::worker_set::WorkerSet;

/// The time that a worker has to exit after its input is closed.
const WORKER_EXIT_TIMEOUT: Duration = Duration::from_secs(5);

impl WorkerSet {
    pub(super) fn promote_canary(&mut self) {
        let Some((settings, CanaryStatus::Passed(handlers))) = self.canary.take() else { return };
        self.emit_notice(Notice::HandlersAnnounced(handlers));
        (self.settings, self.generation) = (settings, self.generation + 1);
        (self.failure_streak, self.has_job_result) = (None, false);
        for worker in self.by_id.values_mut().filter(|worker| worker.is_canary) {
            worker.is_canary = !matches!(worker.stage, Stage::Booting | Stage::Serving);
            if worker.stage == Stage::Serving {
                self.handlers = Some(Rc::clone(&worker.handlers));
            }
        }
        self.retire_obsolete_workers();
    }

    /// Retires rejected canaries and earlier generations, or all workers if `is_draining`.
    pub(super) fn retire_obsolete_workers(&mut self) {
        let mut booting = Vec::new();
        for (&id, worker) in &mut self.by_id {
            let is_rejected = worker.is_canary && self.canary.is_none();
            match worker.stage {
                _ if !self.is_draining && !is_rejected && worker.generation >= self.generation => {}
                Stage::Serving => worker.stage = Stage::Retiring,
                Stage::Booting => booting.push(id),
                _ => {}
            }
        }
        let attribute = |_: &_, _| build_interruption("shutdown", "its worker was retired");
        booting.into_iter().for_each(|id| stop_worker(self, id, KILL_TIMEOUT, attribute));
    }

    /// Retires at most one worker that exceeds `recycle.memory` or `recycle.age`, and none while
    /// workers are booting or failing.
    pub(super) fn recycle_worker(&mut self, now: Moment) {
        let is_booting = |worker: &Worker| worker.stage == Stage::Booting;
        if self.failure_streak.is_some() || self.iter().any(is_booting) {
            return;
        }
        let max_memory = self.settings.recycle.memory.unwrap_or(u64::MAX);
        for worker in self.by_id.values_mut().filter(|worker| worker.is_accepting_jobs()) {
            // A worker that exceeds `max_memory` at boot would otherwise be replaced in a loop.
            let is_stable =
                worker.has_responded || now.duration_since(worker.spawned_at) > MIN_STABLE_UPTIME;
            let setting = if worker.memory > max_memory && is_stable {
                "memory"
            } else if worker.recycle_at.is_some_and(|time| time <= now) {
                "age"
            } else {
                continue;
            };
            worker.stage = Stage::Retiring;
            return self.actions.push(Action::Notify(Notice::Recycling(setting)));
        }
    }

    /// Retires idle workers above `size.target`, longest idle first.
    pub(super) fn retire_idle_workers(&mut self, now: Moment) {
        let active_count = self.iter().filter(|worker| worker.is_active()).count();
        if active_count <= self.size.target {
            return;
        }
        let grace = if self.size.shed { Duration::ZERO } else { self.settings.idle_grace };
        let mut idle = Vec::from_iter(self.by_id.values_mut().filter(|worker| {
            worker.is_accepting_jobs()
                && !worker.is_busy()
                && now.duration_since(worker.idle_since) >= grace
        }));
        idle.sort_by_key(|worker| worker.idle_since);
        for worker in idle.into_iter().take(active_count - self.size.target) {
            worker.stage = Stage::Retiring;
        }
    }

    pub(super) fn close_drained_workers(&mut self, now: Moment) {
        for (&id, worker) in &mut self.by_id {
            if worker.stage == Stage::Retiring && worker.count_jobs() == 0 {
                worker.stage = Stage::Closed(now + WORKER_EXIT_TIMEOUT);
                self.actions.push(Action::Close(id));
            }
        }
    }

    /// Spawns workers up to `size.target`: one at a time, with backoff, during a failure streak.
    pub(super) fn spawn_missing_workers(&mut self, now: Moment) {
        let list_active = || self.iter().filter(|worker| worker.is_active());
        let mut missing_count = self.size.target.saturating_sub(list_active().count());
        if let Some(streak) = &self.failure_streak {
            let is_booting = list_active().any(|worker| worker.stage == Stage::Booting);
            missing_count = missing_count.min(usize::from(!is_booting && now >= streak.retry_at));
            if !is_booting && now.duration_since(streak.retry_at) > MIN_STABLE_UPTIME {
                self.failure_streak = None;
            }
        }
        for _ in 0..if self.is_draining { 0 } else { missing_count } {
            self.spawn_worker(false, now);
        }
    }

    pub(super) fn spawn_worker(&mut self, is_canary: bool, now: Moment) -> &mut Worker {
        let canary = self.canary.as_ref().filter(|_| is_canary);
        let settings = canary.map_or(&self.settings, |(settings, _)| settings);
        // Lowering the recycle limits by up to 10% keeps workers from retiring simultaneously.
        let (limits, jitter) = (settings.recycle, self.rng.f64() / 10.0);
        let worker = Worker {
            generation: self.generation + u32::from(is_canary),
            is_canary,
            spawned_at: now,
            boot_deadline: now + settings.boot_timeout,
            concurrency: settings.concurrency,
            idle_since: now,
            remaining_jobs: limits.jobs.map_or(u64::MAX, |max| max - (max as f64 * jitter) as u64),
            recycle_at: limits.age.map(|age| now + age.mul_f64(1.0 - jitter)),
            ..Worker::default()
        };
        self.last_id += 1;
        let id = WorkerId(self.last_id);
        self.actions.push(Action::Spawn { worker: id, is_canary });
        self.by_id.entry(id).or_insert(worker)
    }
}
