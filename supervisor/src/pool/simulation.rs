//! Tests the pool against simulated workers and a simulated store, with thousands of seeded event
//! orders. Workers lag, crash, hang and ignore signals, and the pool is resized and reloaded.
//!
//! The invariants are:
//! - every job ends exactly once, and never runs concurrently with itself or after its release;
//! - only a job's own failure, crash or timeout counts toward `max_attempts`;
//! - a claimed job starts within `MAX_BUFFER_TIME`, or is released.

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use shiftboss_shared::model::{
    AttemptResult, Backoff, ClaimNumber, Failure, Job, JobError, JobId, JobTransition, Moment,
    Name, Outcome, RetryState, Settings, Settlement, Span, Timeout, Timestamp,
};
use shiftboss_shared::protocol::{Ready, Seq, SlotGroup, Slots};

use super::assignment::MAX_BUFFER_TIME;
use super::isolation::MAX_SUSPECT_WAIT;
use super::{
    Action, CanaryStatus, Pool, PoolSettings, PoolSize, RecycleLimits, WorkerId, WorkerResponse,
};

const TIMEOUT: Duration = Duration::from_millis(900);
/// The maximum scheduling delay of the supervisor.
const MAX_LAG: Duration = Duration::from_millis(30);

#[derive(Debug, Clone, Copy, PartialEq)]
enum JobBehavior {
    Completes(Duration),
    Fails,
    Crashes,
    Hangs,
}

#[derive(Debug, PartialEq)]
enum JobState {
    Due(Moment),
    Claimed { since: Moment, started: bool },
    Ended,
}

struct JobRow {
    behavior: JobBehavior,
    is_at_most_once: bool,
    retry_state: RetryState,
    state: JobState,
    start_count: u32,
    /// True if the job's worker was killed while this was its only running job.
    was_killed_alone: bool,
    is_cancelled: bool,
}

#[derive(Default)]
struct FakeWorker {
    ready_at: Option<Moment>,
    slots: Option<usize>,
    unread_jobs: VecDeque<(Seq, JobId, Option<Moment>)>,
    /// Each running job, with its end time.
    running: Vec<(Seq, JobId, Moment)>,
    responses: Vec<(Seq, WorkerResponse)>,
    is_input_closed: bool,
    exits_at: Option<Moment>,
    is_reaped: bool,
    is_stop_requested: bool,
}

struct Simulation {
    rng: Rng,
    now: Moment,
    pool: Pool,
    settings: PoolSettings,
    slots: Option<usize>,
    slot_groups: Vec<SlotGroup>,
    rows: Vec<JobRow>,
    processes: BTreeMap<WorkerId, FakeWorker>,
    pending_markers: Vec<JobId>,
    /// Outcomes and other events that occurred, to verify the simulation's coverage.
    observed_events: Vec<&'static str>,
}

fn get_handler(id: JobId, row: &JobRow) -> &'static str {
    match (row.is_at_most_once, id.0 % 3) {
        (true, _) => "once",
        (_, 0) => "grouped",
        _ => "ungrouped",
    }
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let at_most_once = Settings { at_most_once: Some(true), ..Settings::default() };
        let settings = PoolSettings {
            idle_grace: Duration::from_millis(50),
            boot_timeout: Duration::from_millis(500),
            concurrency: None,
            limits: Vec::new(),
            recycle: RecycleLimits {
                jobs: rng.bool().then(|| rng.u64(1..40)),
                ..RecycleLimits::default()
            },
            handlers: [("once".parse().unwrap(), at_most_once)].into(),
            defaults: Settings {
                timeout: Some(Timeout(Some(TIMEOUT))),
                backoff: Some(Backoff::Steps(vec![Span(Duration::from_millis(5))])),
                ..Settings::default()
            },
        };
        let row = |_| JobRow {
            behavior: match rng.u8(..60) {
                0 => JobBehavior::Crashes,
                1 => JobBehavior::Hangs,
                2 | 3 => JobBehavior::Fails,
                4 | 5 => JobBehavior::Completes(Duration::from_millis(rng.u64(50..400))),
                _ => JobBehavior::Completes(Duration::from_micros(rng.u64(10..300))),
            },
            is_at_most_once: rng.u8(..25) == 0,
            retry_state: RetryState::default(),
            state: JobState::Due(Moment(0)),
            start_count: 0,
            was_killed_alone: false,
            is_cancelled: false,
        };
        Self {
            rows: (0..60).map(row).collect(),
            now: Moment(1_000_000),
            pool: Pool::new(settings.clone(), seed),
            settings,
            slots: (rng.u8(..5) == 0).then_some(6),
            slot_groups: Vec::from_iter(rng.bool().then(|| SlotGroup {
                handlers: vec!["grouped".parse().unwrap()],
                slots: NonZeroUsize::MIN,
                blocking: rng.bool(),
            })),
            processes: BTreeMap::new(),
            pending_markers: Vec::new(),
            observed_events: Vec::new(),
            rng,
        }
    }

    fn run_to_completion(&mut self) {
        self.resize_pool();
        while self.rows.iter().any(|row| row.state != JobState::Ended) {
            assert!(self.now < Moment(300_000_000), "a job did not end");
            self.run_iteration();
        }
        self.pool.start_drain();
        while !self.pool.is_finished() {
            assert!(self.now < Moment(400_000_000), "a worker did not exit");
            self.run_iteration();
        }
        assert!(self.processes.is_empty());
    }

    fn run_iteration(&mut self) {
        let ends_soon = |job: &(Seq, JobId, Moment)| job.2 < self.now + Duration::from_millis(1);
        let has_short_job =
            self.processes.values().flat_map(|process| &process.running).any(ends_soon);
        let max_step =
            if has_short_job && self.rng.u8(..30) > 0 { 300 } else { MAX_LAG.as_micros() as u64 };
        self.now = Moment(self.now.0 + self.rng.u64(1..max_step));
        self.run_workers();
        // The supervisor reads its clock first. Workers keep running while it reads their pipes.
        let clock = self.now;
        self.now = Moment(self.now.0 + self.rng.u64(..200));
        self.run_workers();
        self.deliver_events(clock);
        self.inject_faults(clock);
        self.claim_jobs(clock);
        self.pool.run_step(clock);
        let mut actions = Vec::new();
        self.pool.take_actions(&mut actions);
        actions.into_iter().for_each(|action| self.execute_action(action));
        self.assert_buffer_time();
    }

    /// Each scheduled worker responds for its finished jobs, then reads and starts new ones.
    fn run_workers(&mut self) {
        let now = self.now;
        for process in self.processes.values_mut().filter(|process| !process.is_reaped) {
            if process.exits_at.is_some_and(|time| time <= now) || self.rng.u8(..8) == 0 {
                continue;
            }
            for (seq, id, _) in process.running.extract_if(.., |job| job.2 <= now) {
                let error = JobError::new("E", "no");
                let result = match self.rows[id.0 as usize].behavior {
                    JobBehavior::Fails => {
                        AttemptResult::Failed(Failure { error, retry: true, retry_in: None })
                    }
                    _ => AttemptResult::Done {
                        result: Ok(None),
                        follow_ups: Default::default(),
                        artifacts: [].into(),
                    },
                };
                process.responses.push((seq, WorkerResponse::Ended(result, None)));
            }
            while process.running.len() < process.slots.unwrap_or(1)
                && let Some((seq, id, start_by)) = process.unread_jobs.pop_front()
            {
                if start_by.is_some_and(|start_by| now > start_by) {
                    self.observed_events.push("skip");
                    process.responses.push((seq, WorkerResponse::Skip));
                    continue;
                }
                let jobs = || {
                    process
                        .running
                        .iter()
                        .map(|job| job.1)
                        .chain([id])
                        .map(|id| (id, &self.rows[id.0 as usize]))
                };
                let grouped_count =
                    jobs().filter(|(id, row)| get_handler(*id, row) == "grouped").count();
                assert!(
                    self.slot_groups.is_empty() || grouped_count <= 1,
                    "job {id} exceeds its slot group's capacity"
                );
                let isolation_limit =
                    jobs().filter_map(|(_, row)| row.retry_state.get_isolation_limit()).min();
                assert!(
                    isolation_limit.is_none_or(|limit| jobs().count() <= limit),
                    "job {id} is not isolated"
                );
                self.observed_events
                    .extend(isolation_limit.filter(|_| jobs().count() > 1).map(|_| "cohort"));
                let row = &mut self.rows[id.0 as usize];
                let JobState::Claimed { started: started @ false, .. } = &mut row.state else {
                    panic!("job {id} started while {:?}", row.state);
                };
                (*started, row.start_count) = (true, row.start_count + 1);
                assert!(!row.is_at_most_once || row.start_count == 1, "job {id} is at_most_once");
                self.observed_events.extend(start_by.map(|_| "pipelined"));
                let time = match row.behavior {
                    JobBehavior::Completes(time) => time,
                    JobBehavior::Fails => Duration::ZERO,
                    JobBehavior::Crashes | JobBehavior::Hangs => Duration::from_secs(9999),
                };
                process.running.push((seq, id, now + time));
                if row.behavior == JobBehavior::Crashes {
                    process.exits_at = Some(now);
                    break;
                }
            }
            if process.is_input_closed
                && process.running.is_empty()
                && process.unread_jobs.is_empty()
            {
                process.exits_at = Some(now);
            }
        }
    }

    fn deliver_events(&mut self, clock: Moment) {
        let mut removed_ids = Vec::new();
        for (&id, process) in &mut self.processes {
            if process.ready_at.take_if(|time| *time <= clock).is_some() {
                let slots = process.slots.and_then(NonZeroUsize::new);
                let ready =
                    Ready { protocol: 1, handlers: None, clock: Some(clock.0 as f64), slots };
                self.pool.handle_ready(id, &ready, &self.slot_groups, clock);
            }
            for (seq, response) in process.responses.drain(..) {
                self.pool.handle_response(id, seq, response, clock);
            }
            if !process.is_reaped && process.exits_at.is_some_and(|time| time <= clock) {
                (process.is_reaped, process.ready_at) = (true, None);
                let unread =
                    process.unread_jobs.iter().find(|job| job.2.is_none()).map(|job| job.0);
                let error = JobError::new("signal:SIGKILL", "killed");
                self.pool.handle_exit(id, error, unread, clock);
            } else if process.is_reaped && process.is_stop_requested && self.rng.bool() {
                removed_ids.push(id);
            }
        }
        for id in removed_ids {
            self.processes.remove(&id);
            self.pool.remove_worker(id, clock);
        }
        for id in self.pending_markers.extract_if(.., |_| self.rng.bool()) {
            self.pool.handle_marker_result(id, true, clock);
        }
    }

    fn resize_pool(&mut self) {
        let target = self.rng.usize(1..5);
        self.pool.set_size(PoolSize {
            target,
            max_busy: self.rng.usize(target..6),
            shed: self.rng.bool(),
        });
    }

    fn inject_faults(&mut self, clock: Moment) {
        match self.pool.get_canary_status() {
            Some(CanaryStatus::Passed(_)) => self.pool.accept_generation(),
            Some(CanaryStatus::Failed(_)) => self.pool.reject_generation(),
            _ => {}
        }
        match self.rng.u16(..400) {
            0..4 => self.resize_pool(),
            4 if self.pool.get_canary_status().is_none() && !self.pool.workers.is_draining => {
                self.pool.start_canary(self.settings.clone(), clock);
            }
            5 => self.pool.handle_disconnect("fenced", Duration::from_millis(50), clock),
            8 => {
                let running = self
                    .pool
                    .list_running_jobs(clock)
                    .map(|(_, job, _)| job.id)
                    .collect::<Vec<_>>();
                if let Some(id) = self.rng.choice(running) {
                    self.rows[id.0 as usize].is_cancelled = true;
                    self.pool.cancel_jobs(&[id], clock);
                }
            }
            6 | 7 if !self.processes.is_empty() => {
                let index = self.rng.usize(..self.processes.len());
                let killed = self.processes.values_mut().nth(index).unwrap();
                killed.exits_at = Some(self.now);
                // An external kill is indistinguishable from a crash that the job caused.
                if let [(_, id, _)] = killed.running[..] {
                    self.rows[id.0 as usize].was_killed_alone = true;
                }
            }
            _ => {}
        }
    }

    fn claim_jobs(&mut self, clock: Moment) {
        let demand = self.pool.compute_demand(clock);
        let is_due = |row: &JobRow| matches!(row.state, JobState::Due(time) if time <= clock);
        let rows = (0..).zip(&mut self.rows).filter(|(_, row)| is_due(row));
        let jobs = rows.take(demand.free_slots + demand.prefetch_count).map(|(id, row)| {
            (row.state, row.was_killed_alone) =
                (JobState::Claimed { since: clock, started: false }, false);
            Arc::new(Job {
                id: JobId(id),
                claim: ClaimNumber(1),
                claimed_at: Timestamp(0),
                due_at: Timestamp(0),
                handler: get_handler(JobId(id), row).parse().unwrap(),
                queue: Name::get_default(),
                priority: 0,
                payload: Default::default(),
                retry_state: row.retry_state,
                expires_at: None,
                overrides: None,
                permit: None,
                progress: None,
                unloaded_bytes: 0,
            })
        });
        self.pool.add_claimed_jobs(jobs.collect(), clock);
    }

    fn execute_action(&mut self, action: Action) {
        let now = self.now;
        match action {
            Action::Spawn { worker, .. } => {
                let boot = if self.rng.u8(..30) == 0 { 9999 } else { self.rng.u64(..40) };
                let (ready_at, slots) = (Some(now + Duration::from_millis(boot)), self.slots);
                self.processes
                    .insert(worker, FakeWorker { ready_at, slots, ..FakeWorker::default() });
            }
            Action::Send { worker, seq, job, start_by } => {
                self.get_process(worker).unread_jobs.push_back((seq, job.id, start_by));
            }
            Action::Cancel { worker, seq } if self.rng.bool() => {
                let job = self.get_process(worker).running.iter_mut().find(|job| job.0 == seq);
                job.into_iter().for_each(|job| job.2 = now);
            }
            Action::Close(worker) => self.get_process(worker).is_input_closed = true,
            Action::Stop { worker, kill_timeout } => {
                // The worker may ignore SIGTERM and keep running until SIGKILL.
                let end = now + if self.rng.bool() { kill_timeout } else { Duration::ZERO };
                let process = self.get_process(worker);
                process.is_stop_requested = true;
                process.exits_at = Some(process.exits_at.map_or(end, |time| time.min(end)));
            }
            Action::Settle(settlement) => self.apply_settlement(settlement),
            Action::Cancel { .. } | Action::Notify(_) => {}
        }
    }

    fn get_process(&mut self, id: WorkerId) -> &mut FakeWorker {
        self.processes.get_mut(&id).expect("the action refers to a removed worker")
    }

    fn apply_settlement(&mut self, Settlement { job, attempt, transition }: Settlement) {
        let (id, row) = (job.id, &mut self.rows[job.id.0 as usize]);
        let JobState::Claimed { started, .. } = row.state else {
            panic!("job {id} was settled while {:?}", row.state);
        };
        if matches!(transition, JobTransition::Begin) {
            return self.pending_markers.push(id);
        }
        let mut running = self.processes.values().flat_map(|process| &process.running);
        assert!(running.all(|job| job.1 != id), "job {id} was settled while it ran");
        let outcome = attempt.map(|attempt| attempt.outcome);
        let is_expected = match outcome {
            None => !started,
            Some(Outcome::Completed) => {
                started && matches!(row.behavior, JobBehavior::Completes(_))
            }
            Some(Outcome::Failed) => started && row.behavior == JobBehavior::Fails,
            Some(Outcome::Timeout) => started && row.behavior == JobBehavior::Hangs,
            Some(Outcome::Crashed) => {
                started && (row.behavior == JobBehavior::Crashes || row.was_killed_alone)
            }
            Some(Outcome::Cancelled) => row.is_cancelled,
            Some(other) => other == Outcome::Interrupted,
        };
        assert!(is_expected, "job {id}, {:?}, started: {started}, got {outcome:?}", row.behavior);
        self.observed_events.push(outcome.map_or("released", Outcome::as_str));
        let is_counted =
            matches!(outcome, Some(Outcome::Failed | Outcome::Timeout | Outcome::Crashed));
        row.state = match transition {
            JobTransition::Requeue { delay, retry_state } => {
                assert_eq!(
                    retry_state.counted_attempts,
                    row.retry_state.counted_attempts + u32::from(is_counted)
                );
                row.retry_state = RetryState { start_marker: None, ..retry_state };
                JobState::Due(self.now + delay)
            }
            JobTransition::Bury { retry_state, .. } => {
                assert!(
                    row.is_at_most_once || retry_state.counted_attempts == 3,
                    "job {id} was buried early"
                );
                JobState::Ended
            }
            _ => JobState::Ended,
        };
    }

    /// Asserts that no claimed job is late, unless it needs a start marker, or is the next job of a
    /// worker that is free but slow or exiting.
    fn assert_buffer_time(&self) {
        for (id, row) in (0..).map(JobId).zip(&self.rows).filter(|(_, row)| !row.is_at_most_once) {
            let JobState::Claimed { since, started: false } = row.state else { continue };
            let is_next = |process: &FakeWorker| {
                let free = process.slots.unwrap_or(1) - process.running.len();
                process.unread_jobs.iter().take(free).any(|job| job.1 == id)
            };
            let is_isolated =
                self.slots.is_some() && row.retry_state.get_isolation_limit().is_some();
            let max_wait =
                if is_isolated { MAX_SUSPECT_WAIT + MAX_BUFFER_TIME } else { 2 * MAX_BUFFER_TIME };
            let is_late = self.now.duration_since(since) > max_wait + 2 * MAX_LAG;
            assert!(
                !is_late || self.processes.values().any(is_next),
                "job {id} exceeded its buffer time"
            );
        }
    }
}

#[test]
fn upholds_invariants_in_any_event_order() {
    let mut observed_events = BTreeMap::new();
    for seed in 0..3000 {
        let mut simulation = Simulation::new(seed);
        let run = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            simulation.run_to_completion()
        }));
        assert!(run.is_ok(), "seed {seed}");
        simulation
            .observed_events
            .into_iter()
            .for_each(|event| *observed_events.entry(event).or_insert(0) += 1);
    }
    let events = [
        "pipelined",
        "skip",
        "released",
        "completed",
        "failed",
        "timeout",
        "crashed",
        "interrupted",
        "cancelled",
        "cohort",
    ];
    assert!(
        events.iter().all(|event| observed_events.get(event) > Some(&100)),
        "{observed_events:?}"
    );
}

#[test]
fn caps_slots_update_with_concurrency_of_worker_generation() {
    let build_settings = |concurrency| PoolSettings {
        concurrency: NonZeroUsize::new(concurrency),
        ..PoolSettings::default()
    };
    let (now, old_worker, canary) = (Moment(1_000_000), WorkerId(1), WorkerId(2));
    let ready = Ready { protocol: 1, slots: NonZeroUsize::new(1), ..Ready::default() };
    let update = Slots { slots: NonZeroUsize::new(16), slot_groups: Vec::new() };
    for (old_concurrency, new_concurrency) in [(2, 8), (8, 2)] {
        let mut pool = Pool::new(build_settings(old_concurrency), 0);
        pool.set_size(PoolSize { target: 1, max_busy: 1, shed: false });
        pool.run_step(now);
        pool.handle_ready(old_worker, &ready, &[], now);
        pool.start_canary(build_settings(new_concurrency), now);
        pool.handle_ready(canary, &ready, &[], now);
        pool.update_slots(canary, &update, now);
        pool.accept_generation();
        assert_eq!(pool.compute_demand(now).free_slots, new_concurrency);
        pool.update_slots(old_worker, &update, now);
        assert_eq!(pool.workers.by_id[&old_worker].get_capacity(), old_concurrency);
    }
}
