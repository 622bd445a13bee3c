//! How [`SupervisorState`] applies events, signals and its pools' settlements and notices.

use std::{sync::Arc, time::Duration};

use shiftboss_shared::model::{Moment, Settlement, Span};
use shiftboss_shared::operations::RecoveryScan;
use shiftboss_shared::store::{Claim, ClaimRequest, Registration};

use super::event::{Action, Event, PollResult};
use super::managed_pool::ManagedPool;
use super::outage::Task;
use super::supervisor::{LEASE_EXPIRING_MESSAGE, SupervisorState};
use crate::pool::{KILL_TIMEOUT, Notice};

impl SupervisorState {
    pub(crate) fn handle_event(&mut self, event: Event, now: Moment) {
        let database = &mut self.database;
        match event {
            Event::ClaimFinished(request, Ok(claim)) => self.handle_claim(&request, claim, now),
            Event::ClaimFinished(request, Err(error)) => {
                let Some(managed) = self.pools.get_mut(&request.pool) else { return };
                self.actions.push(Action::AbandonClaim(request.number));
                managed.claims.record_failure(now);
                database.outages.record_failure(Task::Claim, error, now);
            }
            Event::SettlementsWritten { start_markers, may_unblock_jobs, rejected_count } => {
                let summary = &mut self.shutdown.totals.summary;
                summary.buried += rejected_count;
                summary.completed = summary.completed.saturating_sub(rejected_count);
                database.outages.record_success(Task::Settle, now);
                (database.settlements.in_flight_bytes, database.changed_at) = (None, now);
                for (job_id, is_stored) in start_markers {
                    for managed in self.pools.values_mut() {
                        managed.pool.handle_marker_result(job_id, is_stored, now);
                    }
                }
                if self.is_fenced {
                    self.disconnect_pools(LEASE_EXPIRING_MESSAGE, KILL_TIMEOUT, now);
                }
                if may_unblock_jobs {
                    self.wake_pools(now);
                }
            }
            Event::PollFinished(Ok(poll)) => self.handle_poll(poll, now),
            Event::PollFinished(Err(error)) => {
                database.poll_timer.record_result(None, now);
                database.outages.record_failure(Task::Poll, error, now);
            }
            Event::LeaseRenewed(instance, sent_at) => {
                database.outages.record_success(Task::Heartbeat, now);
                self.lease.instance = instance;
                self.lease.renewed_at = self.lease.renewed_at.and(Some(sent_at));
            }
            Event::LeaseRevoked => {
                self.fence_jobs("the supervisor was declared dead", Duration::ZERO, now);
            }
            Event::RecoveryScanned(scan, started_at) => {
                self.handle_recovery_scan(scan, now);
                self.update_handler_coverage(started_at, now);
            }
            Event::Wakeup => self.wake_pools(now),
            Event::InboxWakeup => database.inbox.record_wakeup(now),
            Event::InboxRead(head) => database.inbox.record_read(head, now),
            Event::InboxAdmitted { row_count, is_contended } => {
                database.inbox.record_admission(row_count, now);
                if is_contended {
                    database.inbox.record_contention(now);
                }
            }
            Event::Published => {
                database.pending_publish_count -= 1;
                database.changed_at = now;
                self.wake_pools(now);
            }
            Event::Pruned => {
                database.outages.record_success(Task::Prune, now);
                database.is_pruning_done = true;
            }
            Event::TaskSucceeded(task) => database.outages.record_success(task, now),
            Event::TaskFailed(task, cause) => database.outages.record_failure(task, cause, now),
            Event::ProcessTreeKilled(key) => {
                let Some(managed) = self.pools.get_mut(&key.pool) else { return };
                managed.pool.remove_worker(key.worker, now);
            }
            Event::ResourcesSampled(sample) => {
                self.autoscaler.record_sample(*sample, &mut self.pools, now);
            }
        }
    }

    /// With `is_forced`, running jobs get no grace period.
    pub(crate) fn handle_stop_signal(&mut self, is_forced: bool, now: Moment) {
        self.shutdown.handle_signal(is_forced, self.plan.grace, &mut self.pools, now);
    }

    pub(crate) fn handle_settlement(&mut self, settlement: Settlement, now: Moment) {
        self.shutdown.totals.record_settlement(&settlement);
        self.job_log.record_settlement(&settlement, now);
        self.database.settlements.push(settlement);
    }

    pub(crate) fn handle_notice(&mut self, pool_id: u32, notice: Notice, now: Moment) {
        let Some(managed) = self.pools.get_mut(&pool_id) else { return };
        let pool = &*managed.plan.launch.pool;
        match notice {
            Notice::HandlersAnnounced(handlers) => {
                let queues = handlers.values().filter_map(|settings| settings.queue.as_ref());
                managed.claims.add_routed_queues(queues);
                managed.claims.selector.clear_missing_handlers();
                managed.is_announced = true;
                let declaration = managed.plan.declare_handlers(&self.publisher, &handlers);
                self.publish_declarations(vec![declaration]);
            }
            Notice::WorkerFailed(_) if self.shutdown.fatal_error.is_some() => {}
            Notice::WorkerFailed(streak) => {
                let (message, delay) = (streak.message, Span(streak.retry_at.duration_since(now)));
                tracing::error!(pool, "pool {pool}: {message}; starting another in {delay}");
            }
            Notice::JobDeferred(handler, error) => {
                self.shutdown.totals.summary.deferred += 1;
                self.job_log.warn_deferral(handler, &error, now);
            }
            Notice::Recycling(_) if self.shutdown.conditions.once => {}
            Notice::Recycling(setting) => tracing::info!(
                pool,
                "pool {pool}: replacing a worker that reached `recycle.{setting}`"
            ),
        }
    }

    fn handle_claim(&mut self, request: &ClaimRequest, mut claim: Claim, now: Moment) {
        let Some(ManagedPool { pool, claims, .. }) = self.pools.get_mut(&request.pool) else {
            return;
        };
        self.database.outages.record_success(Task::Claim, now);
        claims.record_claim(&mut claim, pool, &mut self.database.poll_timer, now);
        let Claim { jobs, mut unrunnable, .. } = claim;
        if self.is_fenced || request.instance != self.lease.instance {
            unrunnable.extend(jobs.into_iter().map(Settlement::release_job));
        } else {
            pool.add_claimed_jobs(jobs, now);
        }
        unrunnable.into_iter().for_each(|settlement| self.handle_settlement(settlement, now));
    }

    fn handle_poll(&mut self, poll: PollResult, now: Moment) {
        let (database, snapshot) = (&mut self.database, &poll.snapshot);
        database.outages.record_success(Task::Poll, now);
        database.poll_timer.record_result(Some(&poll), now);
        database.inbox.record_poll(poll.oldest_inbox_id, now);
        let (mut limited_count, retries_claims) = (0, database.outages.is_failing(Task::Claim));
        for ManagedPool { pool, claims, .. } in self.pools.values_mut() {
            pool.cancel_jobs(&poll.cancelled_ids, now);
            claims.may_have_work |= retries_claims;
            limited_count += snapshot.sum_unpaused_counts(&claims.queues).limited;
            if claims.record_snapshot(snapshot) {
                database.poll_timer.schedule_poll_by(now);
            }
        }
        let outages = &mut database.outages;
        match snapshot.policy.find_unsupported_limit(None).filter(|_| limited_count > 0) {
            Some(limit) => outages.record_failure(Task::EnforceLimit, limit.to_string(), now),
            None => outages.record_success(Task::EnforceLimit, now),
        }
        self.actions.extend(snapshot.has_schedules.then_some(Action::NotifyTicker));
        self.actions.push(Action::NotifyWebhooks(Arc::clone(&snapshot.policy)));
        database.last_poll = poll;
    }

    fn handle_recovery_scan(&mut self, scan: RecoveryScan, now: Moment) {
        self.database.outages.record_success(Task::Recovery, now);
        for (instance, jobs) in &scan.recovered {
            let (id, Registration { pid, host, .. }) = (instance.id, &instance.registration);
            let outcome = format!("{} of its jobs requeued, {} buried", jobs.requeued, jobs.buried);
            tracing::warn!("supervisor {id} (pid {pid} on {host}) is dead: {outcome}");
            self.database.changed_at = now;
        }
        self.database.is_recovery_done = scan.suspect_count == 0;
        let mut peers = scan.live_instances;
        for local in peers.extract_if(.., |instance| instance.id == self.lease.instance) {
            self.reload.record_counters(local.reloads_requested, local.reloads_completed);
        }
        let mut old_peers = self.peers.iter().flatten();
        if old_peers.any(|old_peer| peers.iter().all(|peer| peer.id != old_peer.id))
            || !scan.recovered.is_empty()
        {
            self.actions.push(Action::WithdrawObsoleteDeclarations);
        }
        self.database.inbox.peer_count = peers.len() as u32;
        self.peers = Some(peers);
    }

    /// Records, for each pool, which of its missing handlers other pools had at `read_at`.
    fn update_handler_coverage(&mut self, read_at: Moment, now: Moment) {
        let policy = &self.database.last_poll.snapshot.policy;
        let active_pools = self.pools.values().filter(|managed| managed.is_active);
        let local = Vec::from_iter(active_pools.map(|managed| managed.build_report(policy, now)));
        let peers = self.peers.as_deref().unwrap_or_default();
        // A supervisor that has just registered has not reported its pools.
        let has_unknown_peer = peers.iter().any(|peer| peer.report.pools.is_empty());
        let list_pools = || peers.iter().flat_map(|peer| &peer.report.pools).chain(&local);
        for managed in self.pools.values_mut() {
            managed.claims.selector.update_coverage(read_at, |queue, handler| {
                has_unknown_peer || list_pools().any(|pool| pool.can_run_job(queue, handler))
            });
        }
    }
}
