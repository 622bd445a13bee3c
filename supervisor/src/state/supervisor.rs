//! [`SupervisorState`], and the decisions of one iteration. `handlers.rs` applies its inputs.

use std::{mem, time::Duration};

use shiftboss_shared::model::{ClaimNumber, Declaration, Moment};
use shiftboss_shared::store::{Instance, PublisherIdentity};

use super::autoscaler::Autoscaler;
use super::claims::ClaimContext;
use super::database::{DatabaseState, Lease};
use super::event::{Action, StateInputs};
use super::managed_pool::{ManagedPool, Pools, has_claimed_jobs};
use super::reload::{ReloadCoordinator, STOPPING_MESSAGE};
use super::shutdown::{ExitConditions, ShutdownState};
use crate::config::Plan;
use crate::log::JobLog;
use crate::pool::{self, KILL_TIMEOUT};
use crate::process::ReadLimits;

pub(super) const LEASE_EXPIRING_MESSAGE: &str = "the supervisor could not renew its `lease`";
/// Lets the claim that follows a wakeup run before the poll.
const WAKEUP_POLL_DELAY: Duration = Duration::from_millis(4);

/// A supervisor without its I/O. Each iteration must make these calls in order, with the same `now`:
///
/// 1. Read the clock.
/// 2. Report all worker output to the pools, and then each signal and event to the `handle_*`
///    methods. A pool revokes prefetched jobs by time, which is safe only if it has received every
///    response that was written before `now`.
/// 3. Call [`advance_time`](Self::advance_time).
/// 4. Call [`poll_pool_actions`](Self::poll_pool_actions) until it returns `None`. Pass each
///    settlement, notice and spawn failure back to its `handle_*` method.
/// 5. Call [`poll_actions`](Self::poll_actions), whose claims and writes depend on step 4. Apply
///    [`get_read_limits`](Self::get_read_limits) to the next step 2.
/// 6. Exit if [`check_shutdown_finished`](Self::check_shutdown_finished), or else wait for an input until
///    [`get_next_deadline`](Self::get_next_deadline).
pub(crate) struct SupervisorState {
    pub(crate) plan: Plan,
    pub(crate) pools: Pools,
    pub(crate) database: DatabaseState,
    pub(crate) autoscaler: Autoscaler,
    pub(crate) reload: ReloadCoordinator,
    pub(crate) shutdown: ShutdownState,
    pub(crate) job_log: JobLog,
    pub(crate) publisher: PublisherIdentity,
    /// The other supervisors, as of the last recovery scan.
    pub(crate) peers: Option<Vec<Instance>>,
    pub(super) lease: Lease,
    /// The lease is lost or about to expire, so no job may start.
    pub(super) is_fenced: bool,
    last_claim_number: ClaimNumber,
    pub(super) actions: Vec<Action>,
}

impl SupervisorState {
    pub(crate) fn new(
        plan: Plan,
        conditions: ExitConditions,
        lease: Lease,
        publisher: PublisherIdentity,
        job_log: JobLog,
        now: Moment,
    ) -> Self {
        let create_pool = |plan| ManagedPool::new(plan, conditions.build_pool_settings(plan), true);
        let mut state = Self {
            pools: (0..).zip(plan.pools.iter().map(create_pool)).collect(),
            database: DatabaseState { changed_at: now, ..DatabaseState::default() },
            autoscaler: Autoscaler::default(),
            reload: ReloadCoordinator::new(plan.pools.len()),
            shutdown: ShutdownState::new(conditions, now),
            peers: None,
            is_fenced: false,
            last_claim_number: ClaimNumber(0),
            actions: Vec::new(),
            plan,
            job_log,
            publisher,
            lease,
        };
        // Due jobs may have to be moved under a limit before the first claim.
        state.publish_declarations(Vec::new());
        state
    }

    /// Applies the deadlines that have passed at `now`, and steps every pool.
    pub(crate) fn advance_time(&mut self, inputs: &impl StateInputs, now: Moment) {
        self.check_lease(now);
        self.shutdown.check_exit_conditions(&self.plan, &mut self.pools, &mut self.database, now);
        self.advance_reload(inputs, now);
        self.autoscaler.resize_pools(&self.plan, &mut self.pools, &self.database.last_poll, now);
        self.pools.values_mut().for_each(|managed| managed.pool.run_step(now));
    }

    /// Swaps one pool's actions into the empty `actions`, and returns that pool's id.
    pub(crate) fn poll_pool_actions(&mut self, actions: &mut Vec<pool::Action>) -> Option<u32> {
        self.pools.iter_mut().find_map(|(&pool_id, managed)| {
            managed.pool.take_actions(actions);
            (!actions.is_empty()).then_some(pool_id)
        })
    }

    /// Swaps the supervisor's actions into the empty `actions`.
    pub(crate) fn poll_actions(
        &mut self,
        inputs: &impl StateInputs,
        now: Moment,
        actions: &mut Vec<Action>,
    ) {
        let mut context = self.build_claim_context(inputs);
        self.plan_claims(&mut context, now);
        self.plan_admission(&mut context, now);
        self.last_claim_number = context.last_number;
        let is_due = |deadline: Option<Moment>| deadline.is_some_and(|deadline| deadline <= now);
        if is_due(self.get_inbox_deadline()) {
            self.actions.push(Action::ReadInbox(self.database.inbox.start_read(now)));
        }
        let write_deadline = self.get_write_deadline(now);
        let DatabaseState { settlements, poll_timer, .. } = &mut self.database;
        if is_due(write_deadline) {
            let batch = settlements.take_batch(now);
            self.actions.push(Action::WriteSettlements(self.lease.instance, batch));
        }
        if is_due(poll_timer.get_deadline()) {
            poll_timer.record_start(inputs.has_wakeups(), now);
            let cpu_bound = self.pools.values().filter(|managed| managed.is_cpu_bound());
            let queues = cpu_bound.flat_map(|managed| managed.claims.queues.clone());
            self.actions.push(Action::Poll(queues.collect()));
        }
        self.actions.extend(self.autoscaler.plan_sample(&self.pools, now));
        if is_due(self.job_log.period_end) {
            self.job_log.log_summary(now);
        }
        mem::swap(&mut self.actions, actions);
    }

    pub(crate) fn get_read_limits(&self) -> ReadLimits {
        let budget = self.plan.payload_budget;
        let is_suspended =
            self.database.settlements.count_bytes() > budget.get_max_unwritten_bytes();
        ReadLimits { is_suspended, max_partial_bytes: budget.get_max_partial_bytes() }
    }

    /// Returns whether every worker has exited, and the last write has finished or timed out. That
    /// timeout is not in `get_next_deadline`.
    pub(crate) fn check_shutdown_finished(&mut self, now: Moment) -> bool {
        self.shutdown.is_stopping
            && self.pools.values().all(|managed| managed.pool.is_finished())
            && (self.shutdown.check_write_timeout(self.lease.duration, now)
                || self.database.settlements.is_idle())
    }

    pub(crate) fn get_next_deadline(&self, now: Moment) -> Option<Moment> {
        let pool_deadlines =
            self.pools.values().map(|managed| managed.pool.find_next_deadline(now));
        let deadlines = [
            self.get_write_deadline(now),
            self.get_inbox_deadline(),
            self.database.poll_timer.get_deadline(),
            self.autoscaler.get_deadline(&self.pools, now),
            self.lease.get_fence_time().filter(|_| !self.is_fenced),
            self.shutdown.get_deadline(),
            self.job_log.period_end,
        ];
        pool_deadlines.chain(deadlines).flatten().min()
    }

    fn get_write_deadline(&self, now: Moment) -> Option<Moment> {
        let expects_more = has_claimed_jobs(&self.pools) || self.database.inbox.is_streaming(now);
        self.database.settlements.get_deadline(expects_more)
    }

    /// A one-shot supervisor admits only through the poll, whose result decides when it exits.
    fn get_inbox_deadline(&self) -> Option<Moment> {
        let is_enabled = !self.shutdown.is_stopping && !self.shutdown.conditions.is_one_shot();
        self.database.inbox.get_deadline().filter(|_| is_enabled)
    }

    fn check_lease(&mut self, now: Moment) {
        match self.lease.get_fence_time().filter(|fence_time| *fence_time <= now) {
            Some(fence_time) if !self.is_fenced => {
                let kill_at = fence_time + (self.lease.get_margin() / 2).min(KILL_TIMEOUT);
                self.fence_jobs(LEASE_EXPIRING_MESSAGE, kill_at.duration_since(now), now);
            }
            None if self.is_fenced && !self.has_leased_jobs() => {
                self.is_fenced = false;
                self.wake_pools(now);
            }
            _ => {}
        }
    }

    /// Stops the running jobs, because another supervisor may soon recover them.
    pub(super) fn fence_jobs(&mut self, cause: &str, kill_timeout: Duration, now: Moment) {
        if self.has_leased_jobs() {
            tracing::error!("{cause}; stopping its jobs, which will run again");
        }
        self.is_fenced = true;
        self.disconnect_pools(cause, kill_timeout, now);
    }

    pub(super) fn disconnect_pools(&mut self, cause: &str, kill_timeout: Duration, now: Moment) {
        for managed in self.pools.values_mut() {
            managed.pool.handle_disconnect(cause, kill_timeout, now);
        }
    }

    fn has_leased_jobs(&self) -> bool {
        self.pools.values().any(|managed| managed.pool.has_leased_jobs())
    }

    pub(super) fn wake_pools(&mut self, now: Moment) {
        self.pools.values_mut().for_each(|managed| managed.claims.may_have_work = true);
        self.database.poll_timer.schedule_poll_by(now + WAKEUP_POLL_DELAY);
    }

    pub(super) fn publish_declarations(&mut self, declarations: Vec<Declaration>) {
        self.database.pending_publish_count += 1;
        self.actions.push(Action::Publish(declarations));
    }

    fn advance_reload(&mut self, inputs: &impl StateInputs, now: Moment) {
        if self.reload.take_request() {
            match self.load_candidate(inputs) {
                Ok(plan) => self.reload.start_canaries(plan, &mut self.pools, &self.shutdown, now),
                Err(error) => self.finish_reload(Err(error)),
            }
        }
        if let Some(result) = self.reload.apply_canary_results(&mut self.pools) {
            self.finish_reload(result);
        }
        // An inactive pool is removed when its last worker has exited.
        if self.pools.len() > self.plan.pools.len() {
            self.pools.retain(|_, ManagedPool { is_active, claims, pool, .. }| {
                *is_active || claims.in_flight_limit.is_some() || !pool.is_finished()
            });
        }
    }

    fn load_candidate(&self, inputs: &impl StateInputs) -> Result<Plan, String> {
        if self.shutdown.is_stopping {
            return Err(STOPPING_MESSAGE.into());
        }
        let plan = inputs.load_plan().map_err(|error| error.0)?;
        if plan.store != self.plan.store || plan.lease != self.plan.lease {
            return Err("a change of the store or of `lease` needs a restart".into());
        }
        Ok(plan)
    }

    fn finish_reload(&mut self, result: Result<Plan, String>) {
        let (request, error) = (self.reload.active_request, result.as_ref().err().cloned());
        match result {
            Ok(plan) => {
                self.publish_declarations(plan.list_declarations(&self.publisher));
                self.plan = plan;
                self.actions.push(Action::ApplyPlan);
                tracing::info!("reloaded: the old workers exit as they finish their jobs");
            }
            Err(error) => tracing::error!("the reload failed, so the old workers stay: {error}"),
        }
        self.actions.extend(request.map(|request| Action::AcknowledgeReload(request, error)));
    }

    /// The budget is 0 while claims are suspended.
    fn build_claim_context(&self, inputs: &impl StateInputs) -> ClaimContext {
        // Under an ordered limit, a delayed job that became due while no supervisor ran must be
        // promoted first.
        let awaits_first_poll =
            self.database.last_poll.started_at == Moment(0) && inputs.has_limits();
        let is_suspended = self.is_fenced
            || self.database.settlements.is_full()
            || self.database.pending_publish_count > 0
            || awaits_first_poll;
        ClaimContext {
            instance: self.lease.instance,
            last_number: self.last_claim_number,
            budget: if is_suspended {
                0
            } else {
                self.shutdown.get_claim_budget(&self.plan, &self.pools)
            },
            max_unsent_bytes: self.plan.payload_budget.get_max_unsent_bytes()
                / self.plan.pools.len().max(1),
            allows_prefetch: !self.shutdown.conditions.once,
        }
    }

    fn plan_claims(&mut self, context: &mut ClaimContext, now: Moment) {
        for (&pool_id, managed) in self.pools.iter_mut().filter(|(_, managed)| managed.is_active) {
            let ManagedPool { pool, plan, claims, .. } = managed;
            let request = claims.plan_claim(pool_id, pool, plan.bounds.max, context, now);
            self.actions.extend(request.map(Action::Claim));
        }
    }

    fn plan_admission(&mut self, context: &mut ClaimContext, now: Moment) {
        let Some(head) = self.database.inbox.head.take() else { return };
        let mut pools = self.pools.iter_mut().filter(|(_, managed)| managed.is_active);
        let request = pools.find_map(|(&pool_id, ManagedPool { pool, claims, .. })| {
            claims.plan_direct_claim(pool_id, pool, &head, context, now)
        });
        self.actions.push(Action::AdmitInbox(head, request));
    }
}
