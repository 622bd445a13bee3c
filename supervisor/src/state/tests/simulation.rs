//! Drives a [`SupervisorState`] against a simulated database and simulated workers.
//!
//! Time advances only to the state's own deadlines and to the status interval, as in the runtime.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use shiftboss_shared::model::{
    AttemptResult, ClaimNumber, InstanceId, Invalid, Job, JobError, JobId, JobTransition, Moment,
    Name, Settlement, Timestamp,
};
use shiftboss_shared::operations::RecoveryScan;
use shiftboss_shared::protocol::{self, Ready, Seq};
use shiftboss_shared::store::{
    Claim, ClaimRequest, InboxHead, Instance, Liveness, PublisherIdentity, Registration,
};

use crate::config::{Environment, PayloadBudget, Plan, PoolPlan, WebhookSettings};
use crate::log::JobLog;
use crate::pool::{self, Pool, PoolSettings, WorkerId, WorkerResponse};
use crate::process::{LaunchSpec, Program, WorkerKey};
use crate::scaling::Bounds;
use crate::state::{
    Action, Event, ExitConditions, InboxRead, Lease, PollResult, StateInputs, SupervisorState, Task,
};

pub(super) const INSTANCE: InstanceId = InstanceId(1);
pub(super) const LEASE_MILLIS: u64 = 60_000;
pub(super) const GRACE_MILLIS: u64 = 30_000;
const STATUS_INTERVAL: Duration = Duration::from_millis(500);
const START_TIME: Moment = Moment(1_000_000_000);

pub(super) fn parse_name(text: &str) -> Name {
    text.parse().unwrap()
}

/// Builds a plan with a pool of `worker_count` workers for each of `names`, on the queue of that name.
pub(super) fn build_plan(names: &[&str], worker_count: usize) -> Plan {
    let build_pool = |name: &&str| PoolPlan {
        queues: vec![parse_name(name)],
        follows_routes: false,
        bounds: Bounds { min: worker_count, max: worker_count },
        settings: PoolSettings { boot_timeout: Duration::from_secs(60), ..PoolSettings::default() },
        launch: LaunchSpec {
            pool: parse_name(name),
            program: Program::Worker("worker".into(), Vec::new()),
            directory: "/".into(),
            environment: BTreeMap::new(),
        },
    };
    Plan {
        pools: names.iter().map(build_pool).collect(),
        policy: Default::default(),
        schedules: BTreeMap::new(),
        grace: Duration::from_millis(GRACE_MILLIS),
        lease: Duration::from_millis(LEASE_MILLIS),
        reserve: Default::default(),
        payload_budget: PayloadBudget::default(),
        webhooks: WebhookSettings { allow_link_local: false, environment: Environment::default() },
        store: "simulated".into(),
    }
}

/// Builds this supervisor's row, with `requested` reload requests and none acknowledged.
pub(super) fn build_instance(requested: i64) -> Instance {
    Instance {
        id: INSTANCE,
        registration: Registration {
            host: "host".into(),
            pid: 1,
            config: String::new(),
            selection: String::new(),
            lock_token: "token".into(),
            lease: Duration::from_millis(LEASE_MILLIS),
        },
        started_at: Timestamp(0),
        heartbeat_at: Timestamp(0),
        heartbeat_age: Duration::ZERO,
        liveness: Liveness::Alive,
        report: Default::default(),
        reloads_requested: requested,
        reloads_completed: 0,
        reload_error: None,
    }
}

pub(super) struct Inputs {
    pub(super) next_plan: Result<Plan, String>,
    pub(super) has_limits: bool,
    pub(super) has_wakeups: bool,
}

impl StateInputs for Inputs {
    fn load_plan(&self) -> Result<Plan, Invalid> {
        self.next_plan.clone().map_err(Invalid)
    }

    fn has_limits(&self) -> bool {
        self.has_limits
    }

    fn has_wakeups(&self) -> bool {
        self.has_wakeups
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum BootBehavior {
    Succeed,
    Hang,
    Crash,
}

/// The supervisor's recorded actions. Times are milliseconds since its start.
#[derive(Default)]
pub(super) struct History {
    pub(super) claims: Vec<ClaimRequest>,
    pub(super) abandoned_claims: Vec<ClaimNumber>,
    pub(super) inbox_reads: Vec<(u64, InboxRead)>,
    pub(super) poll_times: Vec<u64>,
    /// The time and size of each batch of settlements.
    pub(super) writes: Vec<(u64, usize)>,
    pub(super) completed_ids: Vec<i64>,
    pub(super) requeued_ids: Vec<i64>,
    pub(super) started_ids: Vec<i64>,
    /// The time and kill timeout of each stop of a worker that had a job.
    pub(super) interruptions: Vec<(u64, Duration)>,
    pub(super) reload_results: Vec<(i64, Option<String>)>,
    pub(super) applied_plan_count: usize,
    pub(super) exited_at: Option<u64>,
}

pub(super) struct Simulation {
    pub(super) state: SupervisorState,
    pub(super) inputs: Inputs,
    pub(super) history: History,
    pub(super) boot_behavior: BootBehavior,
    /// Operations of these tasks stay in flight until the task is removed.
    pub(super) stalled_tasks: BTreeSet<Task>,
    /// Claims and polls return an error while their task is listed.
    pub(super) failing_tasks: BTreeSet<Task>,
    /// The id under which heartbeats renew the lease.
    pub(super) instance: InstanceId,
    /// Each live worker, by pool and worker id, with the `seq` of its job.
    pub(super) workers: BTreeMap<(u32, WorkerId), Option<Seq>>,
    /// The rows are for the queue `a`, and each has the id of its job.
    pub(super) inbox_row_count: usize,
    now: Moment,
    due_jobs: Vec<Arc<Job>>,
    last_job_id: i64,
    booting_workers: Vec<WorkerKey>,
    exiting_workers: Vec<WorkerKey>,
    in_flight: Vec<(Action, Moment)>,
}

impl Simulation {
    /// No iteration runs until the first call that advances time or sends an input.
    pub(super) fn new(plan: Plan, conditions: ExitConditions) -> Self {
        let now = START_TIME;
        let lease = Lease { instance: INSTANCE, duration: plan.lease, renewed_at: Some(now) };
        let publisher = PublisherIdentity {
            token: "token".into(),
            host: "host".into(),
            config_path: String::new(),
        };
        let inputs = Inputs { next_plan: Ok(plan.clone()), has_limits: false, has_wakeups: true };
        let job_log = JobLog::new(true);
        let mut state = SupervisorState::new(plan, conditions, lease, publisher, job_log, now);
        state.handle_event(Event::RecoveryScanned(RecoveryScan::default(), now), now);
        state.handle_event(Event::Pruned, now);
        Self {
            state,
            inputs,
            history: History::default(),
            boot_behavior: BootBehavior::Succeed,
            stalled_tasks: BTreeSet::new(),
            failing_tasks: BTreeSet::new(),
            instance: INSTANCE,
            workers: BTreeMap::new(),
            now,
            inbox_row_count: 0,
            due_jobs: Vec::new(),
            last_job_id: 0,
            booting_workers: Vec::new(),
            exiting_workers: Vec::new(),
            in_flight: Vec::new(),
        }
    }

    /// Starts one pool, named `a`, on a queue that has `job_count` jobs, and runs for a second.
    pub(super) fn with_jobs(worker_count: usize, job_count: usize, exit: ExitConditions) -> Self {
        let mut simulation = Self::new(build_plan(&["a"], worker_count), exit);
        simulation.enqueue_jobs("a", job_count);
        simulation.run_for_millis(1000);
        simulation
    }

    /// Sends no wakeup.
    pub(super) fn enqueue_jobs(&mut self, queue: &str, job_count: usize) {
        for _ in 0..job_count {
            self.last_job_id += 1;
            self.due_jobs.push(Arc::new(Job {
                id: JobId(self.last_job_id),
                claim: ClaimNumber(0),
                claimed_at: Timestamp(0),
                due_at: Timestamp(0),
                handler: parse_name("handler"),
                queue: parse_name(queue),
                priority: 0,
                payload: Default::default(),
                retry_state: Default::default(),
                expires_at: None,
                overrides: None,
                permit: None,
                progress: None,
                unloaded_bytes: 0,
            }));
        }
    }

    pub(super) fn get_elapsed_millis(&self) -> u64 {
        self.now.duration_since(START_TIME).as_millis() as u64
    }

    pub(super) fn send_event(&mut self, event: Event) {
        self.state.handle_event(event, self.now);
        self.run_for_millis(0);
    }

    pub(super) fn send_signal(&mut self, is_forced: bool) {
        self.state.handle_stop_signal(is_forced, self.now);
        self.run_for_millis(0);
    }

    /// Reports a recovery scan in which this supervisor's row has reload request `number`.
    pub(super) fn request_reload(&mut self, number: i64) {
        let scan = RecoveryScan {
            live_instances: vec![build_instance(number)],
            ..RecoveryScan::default()
        };
        self.send_event(Event::RecoveryScanned(scan, self.now));
    }

    /// Completes the `job_count` running jobs with the lowest `seq`.
    pub(super) fn complete_jobs(&mut self, job_count: usize) {
        let jobs = self.workers.iter().filter_map(|(key, seq)| Some(((*seq)?, *key)));
        for (seq, (pool_id, worker)) in BTreeSet::from_iter(jobs).into_iter().take(job_count) {
            self.workers.insert((pool_id, worker), None);
            let result = AttemptResult::Done {
                result: Ok(None),
                follow_ups: Default::default(),
                artifacts: [].into(),
            };
            let now = self.now;
            self.get_pool(pool_id).handle_response(
                worker,
                seq,
                WorkerResponse::Ended(result, None),
                now,
            );
        }
        self.run_for_millis(0);
    }

    /// Runs until `millis` have passed, or the supervisor exits.
    pub(super) fn run_for_millis(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        for _ in 0..100_000 {
            if self.history.exited_at.is_some() {
                return;
            }
            self.deliver_inputs();
            if self.run_iteration() {
                continue;
            }
            let deadline = self.state.get_next_deadline(self.now).unwrap_or(Moment(u64::MAX));
            if self.history.exited_at.is_some() || (self.now == end && deadline > end) {
                return;
            }
            self.now = deadline.clamp(self.now, end.min(self.now + STATUS_INTERVAL));
        }
        panic!("the supervisor is in a busy loop");
    }

    fn get_pool(&mut self, pool_id: u32) -> &mut Pool {
        &mut self.state.pools.get_mut(&pool_id).unwrap().pool
    }

    fn deliver_inputs(&mut self) {
        let now = self.now;
        if self.boot_behavior != BootBehavior::Hang {
            for key in mem::take(&mut self.booting_workers) {
                let ready = Ready { protocol: protocol::VERSION, ..Ready::default() };
                match self.boot_behavior {
                    BootBehavior::Crash => self.exiting_workers.push(key),
                    _ => self.get_pool(key.pool).handle_ready(key.worker, &ready, &[], now),
                }
            }
        }
        for key in mem::take(&mut self.exiting_workers) {
            if self.workers.remove(&(key.pool, key.worker)).is_some() {
                let error = JobError::new("exit:1", "the worker exited");
                self.get_pool(key.pool).handle_exit(key.worker, error, None, now);
                self.state.handle_event(Event::ProcessTreeKilled(key), now);
            }
        }
        if !self.stalled_tasks.contains(&Task::Heartbeat) {
            self.state.handle_event(Event::LeaseRenewed(self.instance, now), now);
        }
        for (action, started_at) in mem::take(&mut self.in_flight) {
            let task = match action {
                Action::Claim(_) => Task::Claim,
                Action::WriteSettlements(..) => Task::Settle,
                Action::Poll(_) => Task::Poll,
                _ => Task::Publish,
            };
            if self.stalled_tasks.contains(&task) {
                self.in_flight.push((action, started_at));
            } else {
                let error = self.failing_tasks.contains(&task).then(|| "unreachable".to_owned());
                let event = self.finish_operation(action, started_at, error);
                self.state.handle_event(event, now);
            }
        }
    }

    fn finish_operation(
        &mut self,
        action: Action,
        started_at: Moment,
        error: Option<String>,
    ) -> Event {
        match action {
            Action::Claim(request) => {
                let result = error.map_or_else(|| Ok(self.claim_jobs(&request)), Err);
                Event::ClaimFinished(request, result)
            }
            Action::WriteSettlements(_, batch) => {
                let due_count = self.due_jobs.len();
                for Settlement { job, transition, .. } in batch {
                    if let JobTransition::Requeue { .. } = transition {
                        self.history.requeued_ids.push(job.id.0);
                        self.due_jobs.push(job);
                    } else {
                        self.history.completed_ids.push(job.id.0);
                    }
                }
                Event::SettlementsWritten {
                    start_markers: Vec::new(),
                    may_unblock_jobs: self.due_jobs.len() > due_count,
                    rejected_count: 0,
                }
            }
            Action::Poll(_) => {
                let mut poll = PollResult { started_at, ..PollResult::default() };
                poll.oldest_inbox_id = (self.inbox_row_count > 0).then_some(self.last_job_id + 1);
                self.admit_rows(self.inbox_row_count);
                for job in &self.due_jobs {
                    poll.snapshot.queues.entry(job.queue.clone()).or_default().pending += 1;
                }
                Event::PollFinished(error.map_or(Ok(poll), Err))
            }
            Action::ReadInbox(_) => {
                let mut head = InboxHead::default();
                (head.row_count, head.queue) = (self.inbox_row_count, Some(parse_name("a")));
                head.last_id = self.last_job_id + head.row_count as i64;
                Event::InboxRead(head.into())
            }
            Action::AdmitInbox(head, request) => {
                let row_count = head.row_count.min(self.inbox_row_count);
                self.admit_rows(row_count);
                let event = request.map_or(Event::Wakeup, |request| {
                    let jobs = self.due_jobs.split_off(self.due_jobs.len() - row_count);
                    Event::ClaimFinished(request, Ok(Claim { jobs, ..Claim::default() }))
                });
                self.state.handle_event(event, self.now);
                Event::InboxAdmitted { row_count, is_contended: false }
            }
            _ => Event::Published,
        }
    }

    fn admit_rows(&mut self, row_count: usize) {
        self.inbox_row_count -= row_count;
        self.enqueue_jobs("a", row_count);
    }

    fn claim_jobs(&mut self, request: &ClaimRequest) -> Claim {
        let mut claim = Claim::default();
        for queue in &request.queues {
            let jobs = self.due_jobs.extract_if(.., |job| job.queue == *queue);
            claim.jobs.extend(jobs.take(request.limit - claim.jobs.len()));
        }
        claim
    }

    /// Runs steps 3 to 6 of [`SupervisorState`]. Returns whether any action was emitted.
    fn run_iteration(&mut self) -> bool {
        let (now, millis) = (self.now, self.get_elapsed_millis());
        let (mut pool_actions, mut actions, mut has_actions) = (Vec::new(), Vec::new(), false);
        self.state.advance_time(&self.inputs, now);
        while let Some(pool_id) = self.state.poll_pool_actions(&mut pool_actions) {
            has_actions = true;
            pool_actions.drain(..).for_each(|action| self.execute_pool_action(pool_id, action));
        }
        self.state.poll_actions(&self.inputs, now, &mut actions);
        has_actions |= !actions.is_empty();
        for action in actions {
            let history = &mut self.history;
            match &action {
                Action::Claim(request) => history.claims.push(request.clone()),
                Action::AbandonClaim(number) => history.abandoned_claims.push(*number),
                Action::WriteSettlements(_, batch) => history.writes.push((millis, batch.len())),
                Action::Poll(_) => history.poll_times.push(millis),
                Action::ReadInbox(read) => history.inbox_reads.push((millis, *read)),
                Action::ApplyPlan => history.applied_plan_count += 1,
                Action::AcknowledgeReload(request, error) => {
                    history.reload_results.push((*request, error.clone()));
                }
                _ => {}
            }
            if let Action::Claim(_)
            | Action::WriteSettlements(..)
            | Action::Poll(_)
            | Action::ReadInbox(_)
            | Action::AdmitInbox(..)
            | Action::Publish(_) = action
            {
                self.in_flight.push((action, now));
            }
        }
        self.history.exited_at = self.state.check_shutdown_finished(now).then_some(millis);
        has_actions
    }

    fn execute_pool_action(&mut self, pool_id: u32, action: pool::Action) {
        let to_key = |worker| WorkerKey { pool: pool_id, worker };
        match action {
            pool::Action::Spawn { worker, .. } => {
                self.workers.insert((pool_id, worker), None);
                self.booting_workers.push(to_key(worker));
            }
            pool::Action::Send { worker, seq, job, .. } => {
                assert_eq!(self.workers.insert((pool_id, worker), Some(seq)), Some(None));
                self.history.started_ids.push(job.id.0);
            }
            pool::Action::Stop { worker, kill_timeout } => {
                if let Some(Some(_)) = self.workers.get(&(pool_id, worker)) {
                    self.history.interruptions.push((self.get_elapsed_millis(), kill_timeout));
                }
                self.booting_workers.retain(|key| *key != to_key(worker));
                self.exiting_workers.push(to_key(worker));
            }
            pool::Action::Close(worker) => self.exiting_workers.push(to_key(worker)),
            pool::Action::Cancel { .. } => unreachable!("no simulated worker has slots"),
            pool::Action::Settle(settlement) => self.state.handle_settlement(settlement, self.now),
            pool::Action::Notify(notice) => self.state.handle_notice(pool_id, notice, self.now),
        }
    }
}
