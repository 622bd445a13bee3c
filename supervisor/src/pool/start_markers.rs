//! The jobs that wait for their start markers to be stored.
//!
//! A marker is written only for a job that has a free slot, because a supervisor's death buries an
//! `at_most_once` job that has one. Throughput is thus one job per slot and commit, provided that
//! the markers of all slots share a commit.

use std::{sync::Arc, time::Duration};

use shiftboss_shared::model::{Job, JobId, JobTransition, Moment, Settlement};

use super::worker_set::WorkerSet;

/// How long a write waits for the jobs of the previous write to finish and free their slots.
const GROUP_DELAY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct MarkerQueue {
    /// Each job reserves a free slot, since the given time.
    jobs: Vec<(Arc<Job>, Moment)>,
    /// The number of leading `jobs` whose markers are being written.
    in_flight_count: usize,
    last_result_at: Moment,
}

impl MarkerQueue {
    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub(super) fn push_job(&mut self, job: Arc<Job>, now: Moment) {
        self.jobs.push((job, now));
    }

    /// Removes job `id` after the write of its marker, and returns it with its waiting time.
    pub(super) fn take_job(&mut self, id: JobId, now: Moment) -> Option<(Arc<Job>, Duration)> {
        let index = self.jobs[..self.in_flight_count].iter().position(|(job, _)| job.id == id)?;
        let (job, pushed_at) = self.jobs.remove(index);
        (self.in_flight_count, self.last_result_at) = (self.in_flight_count - 1, now);
        Some((job, now.duration_since(pushed_at)))
    }

    /// Returns the latest time of the next write, if one is pending and none is in flight.
    pub(super) fn get_deadline(&self) -> Option<Moment> {
        (self.in_flight_count == 0 && !self.is_empty()).then(|| self.last_result_at + GROUP_DELAY)
    }

    /// Emits all pending markers, unless another slot is likely to become free before the deadline.
    pub(super) fn emit_markers(&mut self, workers: &mut WorkerSet, now: Moment) {
        let Some(deadline) = self.get_deadline() else { return };
        let is_recent = |(_, job, age): (_, &Job, _)| {
            job.retry_state.start_marker.is_some() && age < GROUP_DELAY
        };
        if now < deadline && workers.list_running_jobs(now).any(is_recent) {
            return;
        }
        self.in_flight_count = self.jobs.len();
        for (job, _) in &self.jobs {
            let (job, transition) = (Arc::clone(job), JobTransition::Begin);
            workers.emit_settlement(Settlement { job, attempt: None, transition });
        }
    }
}

#[cfg(test)]
mod tests {
    use shiftboss_shared::model::{AttemptResult, ClaimNumber, Name, Settings, Timestamp};
    use shiftboss_shared::protocol::Ready;

    use super::super::{Action, Pool, PoolSettings, PoolSize, WorkerId, WorkerResponse};
    use super::*;

    /// Runs a step, and returns the ids of the jobs whose markers it writes and of those it starts.
    fn run_step(pool: &mut Pool, now: Moment) -> (Vec<i64>, Vec<i64>) {
        let (mut actions, mut marked_ids, mut started_ids) = (Vec::new(), Vec::new(), Vec::new());
        pool.run_step(now);
        pool.take_actions(&mut actions);
        for action in actions {
            match action {
                Action::Settle(Settlement { job, transition: JobTransition::Begin, .. }) => {
                    marked_ids.push(job.id.0)
                }
                Action::Send { job, .. } => started_ids.push(job.id.0),
                _ => {}
            }
        }
        (marked_ids, started_ids)
    }

    fn complete_job(pool: &mut Pool, id: i64, now: Moment) {
        let (worker, ..) = pool.list_running_jobs(now).find(|(_, job, _)| job.id.0 == id).unwrap();
        let seq = pool.workers.by_id[&worker].in_flight[0].seq;
        let result = AttemptResult::Done {
            result: Ok(None),
            follow_ups: Default::default(),
            artifacts: [].into(),
        };
        pool.handle_response(worker, seq, WorkerResponse::Ended(result, None), now);
    }

    /// Returns a pool of two workers that have started the first two of eight `at_most_once` jobs.
    fn start_pool(now: Moment) -> Pool {
        let defaults = Settings { at_most_once: Some(true), ..Settings::default() };
        let mut pool = Pool::new(PoolSettings { defaults, ..PoolSettings::default() }, 0);
        pool.set_size(PoolSize { target: 2, max_busy: 2, shed: false });
        pool.run_step(now);
        let ready = Ready { protocol: 1, clock: Some(now.0 as f64), ..Ready::default() };
        for id in [1, 2] {
            pool.handle_ready(WorkerId(id), &ready, &[], now);
        }
        let build_job = |id| Job {
            unloaded_bytes: 0,
            id: JobId(id),
            claim: ClaimNumber(1),
            claimed_at: Timestamp(0),
            due_at: Timestamp(0),
            handler: Name::get_default(),
            queue: Name::get_default(),
            priority: 0,
            payload: Default::default(),
            retry_state: Default::default(),
            expires_at: None,
            overrides: None,
            permit: None,
            progress: None,
        };
        pool.add_claimed_jobs((1..=8).map(build_job).map(Arc::new).collect(), now);
        assert_eq!(run_step(&mut pool, now), (vec![1, 2], vec![]));
        for id in [1, 2] {
            pool.handle_marker_result(JobId(id), true, now);
        }
        assert_eq!(run_step(&mut pool, now), (vec![], vec![1, 2]));
        pool
    }

    #[test]
    fn writes_markers_of_all_slots_together() {
        let started_at = Moment(1_000_000);
        let (mut pool, now) = (start_pool(started_at), started_at + GROUP_DELAY / 10);
        complete_job(&mut pool, 1, now);
        assert_eq!(run_step(&mut pool, now), (vec![], vec![]));
        complete_job(&mut pool, 2, now);
        assert_eq!(run_step(&mut pool, now), (vec![3, 4], vec![]));
    }

    #[test]
    fn writes_marker_by_deadline_while_another_job_runs() {
        let started_at = Moment(1_000_000);
        let (mut pool, deadline) = (start_pool(started_at), started_at + GROUP_DELAY);
        complete_job(&mut pool, 1, started_at);
        assert_eq!(run_step(&mut pool, started_at), (vec![], vec![]));
        assert_eq!(pool.find_next_deadline(started_at), Some(deadline));
        assert_eq!(run_step(&mut pool, deadline), (vec![3], vec![]));
    }

    #[test]
    fn limits_prefetching_by_marker_latency() {
        let started_at = Moment(1_000_000);
        let mut pool = start_pool(started_at);
        let mut now = started_at;
        for ids in [[1, 2], [3, 4], [5, 6]] {
            ids.into_iter().for_each(|id| complete_job(&mut pool, id, now));
            let (marked_ids, _) = run_step(&mut pool, now);
            now = now + Duration::from_millis(10);
            marked_ids.into_iter().for_each(|id| pool.handle_marker_result(JobId(id), true, now));
            run_step(&mut pool, now);
        }
        // Two slots finish 6 jobs in the 30 ms of `PREFETCH_TIME`.
        assert!((4..=6).contains(&pool.compute_demand(now).prefetch_count));
    }
}
