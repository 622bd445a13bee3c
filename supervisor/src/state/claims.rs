//! When a pool claims, from which queues, and how many jobs. It has at most one claim in flight.

use std::{mem, time::Duration};

use shiftboss_shared::model::{ClaimNumber, InstanceId, Moment, Name, Settlement};
use shiftboss_shared::store::{
    Claim, ClaimCursor, ClaimRequest, InboxHead, MAX_PREFETCH_BYTES, StoreSnapshot,
};

use super::database::PollTimer;
use super::selector::{HandlerSelector, Selection};
use crate::config::PoolPlan;
use crate::pool::{ClaimDemand, Pool};

/// A cursor skips jobs that are inserted before it, so claims restart from the head this often.
const CURSOR_TTL: Duration = Duration::from_millis(60);
/// Smaller claims leave too few dead index entries to justify a cursor.
const MIN_JOBS_FOR_CURSOR: usize = 64;

/// The parameters that the claims of all pools share in one iteration.
pub(super) struct ClaimContext {
    pub(super) instance: InstanceId,
    pub(super) last_number: ClaimNumber,
    /// How many more jobs may be claimed.
    pub(super) budget: usize,
    /// A pool does not claim while its workers have this many bytes of payloads to read.
    pub(super) max_unsent_bytes: usize,
    pub(super) allows_prefetch: bool,
}

impl ClaimContext {
    fn get_limit(&self, demand: ClaimDemand) -> usize {
        let prefetch_count = if self.allows_prefetch { demand.prefetch_count } else { 0 };
        self.budget.min(demand.free_slots + prefetch_count)
    }
}

#[derive(Default)]
pub(crate) struct ClaimScheduler {
    pub(crate) queues: Vec<Name>,
    /// The config lists no queues, so `queues` includes those of the handlers, in round-robin order.
    follows_routes: bool,
    /// The index in `queues` at which the next claim starts.
    first_queue_index: usize,
    pub(crate) selector: HandlerSelector,
    /// The `limit` of the claim in flight.
    pub(super) in_flight_limit: Option<usize>,
    /// The claim in flight receives inbox rows, and does not read `ready`.
    is_direct: bool,
    /// The last claim reached its `limit`, or jobs may have arrived since it started.
    pub(super) may_have_work: bool,
    /// A claim has found the queues empty.
    pub(super) has_drained_queues: bool,
    /// The size of a job of the last claim, which predicts how many jobs fit in the next one.
    job_bytes: usize,
    /// The end cursor of the last claim.
    cursor: Option<ClaimCursor>,
    cursor_reset_at: Moment,
    /// Due jobs in the last poll, minus those claimed since.
    pub(crate) backlog: usize,
    /// Jobs claimed during the poll in flight, which may count them as due.
    claimed_during_poll: usize,
    /// Due jobs that a limit blocks. `backlog` excludes them.
    pub(crate) blocked_count: usize,
}

impl ClaimScheduler {
    /// Replaces the queues with those of `plan`.
    pub(super) fn apply_plan(&mut self, plan: &PoolPlan) {
        let old_queues = mem::replace(&mut self.queues, plan.queues.clone());
        // The old generation's jobs are retried in their original queues.
        if mem::replace(&mut self.follows_routes, plan.follows_routes) {
            self.add_routed_queues(old_queues.iter());
        }
        (self.may_have_work, self.first_queue_index) = (true, 0);
    }

    /// Adds `queues`, unless the config lists the pool's queues.
    pub(super) fn add_routed_queues<'a>(&mut self, queues: impl Iterator<Item = &'a Name>) {
        for queue in queues {
            if self.follows_routes && !self.queues.contains(queue) {
                self.queues.push(queue.clone());
            }
        }
    }

    /// Returns the next claim, if `pool` has demand that may be met, and subtracts it from the budget in `context`.
    pub(super) fn plan_claim(
        &mut self,
        pool_id: u32,
        pool: &Pool,
        max_workers: usize,
        context: &mut ClaimContext,
        now: Moment,
    ) -> Option<ClaimRequest> {
        if self.in_flight_limit.is_some() || context.budget == 0 {
            return None;
        }
        // Only half, so that one worker that stops reading does not block its pool.
        let free_bytes = context.max_unsent_bytes.checked_sub(pool.count_unsent_bytes())?;
        let max_payload_bytes = MAX_PREFETCH_BYTES.max(free_bytes / 2);
        let Selection { demand, filter, scan } =
            self.selector.select_claim(pool, &mut self.may_have_work, now)?;
        let limit =
            context.get_limit(demand).min((max_payload_bytes / self.job_bytes.max(1)).max(1));
        if limit == 0 {
            return None;
        }
        let after =
            self.cursor.take().filter(|_| now.duration_since(self.cursor_reset_at) < CURSOR_TTL);
        if after.is_none() {
            self.cursor_reset_at = now;
        }
        // A claim with a cursor may skip jobs, so another claim must follow it.
        (self.may_have_work, self.is_direct) = (after.is_some(), false);
        let slots = max_workers * pool.get_slots_per_worker();
        let request = self.start_claim(pool_id, limit, context);
        Some(ClaimRequest {
            slots,
            free_slots: demand.free_slots,
            max_payload_bytes,
            after,
            filter,
            scan,
            ..request
        })
    }

    /// Returns a claim for all rows of `head`, if `pool` has demand for them and no job is ahead of them.
    pub(super) fn plan_direct_claim(
        &mut self,
        pool_id: u32,
        pool: &Pool,
        head: &InboxHead,
        context: &mut ClaimContext,
        now: Moment,
    ) -> Option<ClaimRequest> {
        let is_eligible = self.in_flight_limit.is_none()
            && !self.may_have_work
            && pool.count_unsent_bytes() <= context.max_unsent_bytes
            && self.queues.contains(head.queue.as_ref()?)
            && self.selector.is_unfiltered(pool, now)
            && head.row_count <= context.get_limit(pool.compute_demand(now));
        self.is_direct |= is_eligible;
        is_eligible.then(|| self.start_claim(pool_id, head.row_count, context))
    }

    fn start_claim(
        &mut self,
        pool_id: u32,
        limit: usize,
        context: &mut ClaimContext,
    ) -> ClaimRequest {
        context.budget -= limit;
        context.last_number.0 += 1;
        self.in_flight_limit = Some(limit);
        let mut queues = self.queues.clone();
        queues.rotate_left(self.first_queue_index % self.queues.len());
        ClaimRequest {
            instance: context.instance,
            number: context.last_number,
            pool: pool_id,
            slots: limit,
            queues,
            limit,
            free_slots: limit,
            max_payload_bytes: 0,
            after: None,
            filter: None,
            scan: None,
        }
    }

    pub(super) fn record_failure(&mut self, now: Moment) {
        (self.in_flight_limit, self.may_have_work) = (None, false);
        self.selector.record_claim_result(0, false, now);
    }

    /// Records the result of the claim in flight, and moves the jobs that only other pools can run
    /// to `claim.unrunnable`.
    pub(super) fn record_claim(
        &mut self,
        claim: &mut Claim,
        pool: &Pool,
        poll_timer: &mut PollTimer,
        now: Moment,
    ) {
        let (limit, job_count) = (self.in_flight_limit.take().unwrap_or(0), claim.count_jobs());
        let is_counted_as_due = poll_timer.is_running && !self.is_direct;
        self.claimed_during_poll += if is_counted_as_due { job_count } else { 0 };
        if let Some(job) = claim.jobs.last() {
            self.job_bytes = job.estimate_bytes();
            let index = self.queues.iter().position(|queue| *queue == job.queue);
            self.first_queue_index =
                index.filter(|_| self.follows_routes).map_or(0, |index| index + 1);
        }
        let mut groups = claim.jobs.chunk_by(|a, b| a.handler == b.handler);
        if groups.any(|group| pool.is_handler_missing(&group[0].handler)) {
            let foreign_jobs = claim.jobs.extract_if(.., |job| {
                pool.is_handler_missing(&job.handler) && self.selector.should_release(job, now)
            });
            claim.unrunnable.extend(foreign_jobs.map(Settlement::release_job));
        }
        if self.is_direct {
            return;
        }
        let has_more = job_count == limit || claim.has_more;
        if let Some(is_drained) = self.selector.record_claim_result(job_count, has_more, now) {
            self.has_drained_queues |= is_drained;
        } else if has_more {
            self.may_have_work = true;
            let uses_cursor = job_count >= MIN_JOBS_FOR_CURSOR && claim.unrunnable.is_empty();
            self.cursor = claim.get_end_cursor().filter(|_| uses_cursor);
            // The last poll may already exclude these jobs, so a `backlog` of 0 would be unreliable.
            if (1..=job_count).contains(&self.backlog) {
                poll_timer.schedule_poll_by(now);
            }
        } else if !self.may_have_work {
            (self.backlog, self.has_drained_queues) = (0, true);
        }
        self.backlog = self.backlog.saturating_sub(job_count);
    }

    /// Updates `backlog`, and returns whether concurrent claims leave it unknown if any job is due.
    pub(super) fn record_snapshot(&mut self, snapshot: &StoreSnapshot) -> bool {
        let counts = snapshot.sum_unpaused_counts(&self.queues);
        let demand = counts.get_claimable_count().max(0) as usize;
        self.backlog = demand.saturating_sub(mem::take(&mut self.claimed_during_poll));
        if self.selector.is_drained {
            self.backlog = 0;
        }
        self.blocked_count =
            (counts.get_due_count() - counts.get_claimable_count()).max(0) as usize;
        self.may_have_work |= demand > 0;
        demand > 0 && self.backlog == 0 && !self.selector.is_drained
    }
}
