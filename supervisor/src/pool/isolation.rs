//! Isolation workers: extra workers that run only suspects, which are the jobs that were running
//! when a worker with slots crashed.
//!
//! A suspect never waits for a regular worker to drain, and never uses its slots. Each crash halves
//! the suspects per worker, until the faulty job runs alone and its attempt is counted.

use std::time::Duration;

use shiftboss_shared::model::{Job, Moment};

use super::assignment::{BufferedJob, MAX_BUFFER_TIME, PrefetchBuffer};
use super::worker::{Stage, Worker};
use super::worker_set::WorkerSet;

/// How long a suspect stays claimed without a worker. Other hosts can then claim it.
pub(super) const MAX_SUSPECT_WAIT: Duration = Duration::from_secs(1);
/// How long an idle isolation worker waits for a released suspect to be claimed again.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Replaces `IDLE_TIMEOUT` if the suspect is under a limit, whose rate may delay that claim.
const LIMITED_IDLE_TIMEOUT: Duration = Duration::from_mins(10);
const MIN_WORKER_LIMIT: usize = 4;

impl PrefetchBuffer {
    /// Moves the suspects out of `jobs`, unless the workers run only one job at a time.
    pub(super) fn separate_suspects(&mut self, workers: &WorkerSet, now: Moment) {
        let is_suspect =
            |buffered: &BufferedJob| buffered.job.retry_state.get_isolation_limit().is_some();
        if workers.get_max_capacity() > 1 && self.jobs.iter().any(is_suspect) {
            let (suspects, others): (Vec<_>, Vec<_>) = self.jobs.drain(..).partition(is_suspect);
            self.jobs = others.into();
            for mut suspect in suspects {
                // The wait counts from the claim, so a requeued suspect does not wait a second time.
                if suspect.release_at > now {
                    suspect.release_at = suspect.release_at + (MAX_SUSPECT_WAIT - MAX_BUFFER_TIME);
                }
                self.suspects.push(suspect);
            }
        }
    }

    pub(super) fn assign_suspects(&mut self, workers: &mut WorkerSet, now: Moment) {
        for BufferedJob { job, release_at } in std::mem::take(&mut self.suspects) {
            let is_limited = job.permit.is_some();
            let worker = workers.by_id.iter().find(|(_, worker)| can_start_suspect(worker, &job));
            // A rate limit assumes that a job starts within `MAX_BUFFER_TIME` of its claim.
            let is_stale = is_limited && release_at + MAX_BUFFER_TIME < now + MAX_SUSPECT_WAIT;
            self.isolation_idle_until = now + IDLE_TIMEOUT;
            match worker.filter(|_| !workers.is_draining && !is_stale) {
                Some((&id, _)) => {
                    self.start_job(workers, id, job, workers.list_running_jobs(now).count(), now);
                }
                None if workers.is_draining || worker.is_some() || release_at <= now => {
                    if is_limited {
                        self.isolation_idle_until = now + LIMITED_IDLE_TIMEOUT;
                    }
                    workers.emit_release(job);
                }
                None => self.suspects.push(BufferedJob { job, release_at }),
            }
        }
    }

    /// Spawns the isolation workers that `suspects` need, and retires idle ones.
    pub(super) fn resize_isolation(&self, workers: &mut WorkerSet, now: Moment) {
        let (mut worker_count, mut booting_count) = (0, 0);
        let is_expired = self.isolation_idle_until <= now;
        for worker in workers.by_id.values_mut().filter(|worker| worker.is_isolated) {
            if worker.stage == Stage::Serving && !worker.is_busy() && is_expired {
                worker.stage = Stage::Retiring;
            }
            worker_count += usize::from(worker.stage != Stage::Stopping);
            booting_count += usize::from(worker.stage == Stage::Booting);
        }
        let streak = workers.failure_streak.as_ref();
        if self.suspects.is_empty() || streak.is_some_and(|streak| now < streak.retry_at) {
            return;
        }
        let jobs = self.suspects.iter().map(|suspect| &suspect.job);
        let limits = jobs.filter_map(|job| job.retry_state.get_isolation_limit());
        // The epsilon absorbs the rounding error of a sum that is an integer.
        let required = (limits.map(|limit| 1.0 / limit as f64).sum::<f64>() - 1e-6).ceil() as usize;
        // Twice `size.target` is enough to run both halves of every worker's jobs.
        let limit =
            if workers.size.shed { 1 } else { MIN_WORKER_LIMIT.max(2 * workers.size.target) };
        for _ in 0..required.saturating_sub(booting_count).min(limit.saturating_sub(worker_count)) {
            workers.spawn_worker(false, now).is_isolated = true;
        }
    }
}

fn can_start_suspect(worker: &Worker, job: &Job) -> bool {
    let limits =
        [worker.get_isolation_limit(), job.retry_state.get_isolation_limit()].into_iter().flatten();
    worker.is_isolated
        && worker.stage == Stage::Serving
        && worker.blocked_by.is_none()
        && worker.in_flight.len() < limits.fold(worker.get_capacity(), usize::min)
        && worker.count_free_group_slots(&job.handler) > 0
}
