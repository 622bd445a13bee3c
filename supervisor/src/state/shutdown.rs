//! When a supervisor stops claiming, when it stops its running jobs, and when it exits.

use std::time::Duration;

use shiftboss_shared::model::{Moment, Span};
use shiftboss_shared::store::{Counts, FinishedRunCounts};

use super::database::DatabaseState;
use super::managed_pool::{ManagedPool, Pools, has_claimed_jobs};
use super::summary::{ExitReport, JobTotals};
use crate::config::{Plan, PoolPlan};
use crate::pool::{KILL_TIMEOUT, PoolSettings};

/// How long the last settlements may take to write, after one signal or a fatal error.
const FINAL_WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a one-shot supervisor with no unsettled job tolerates a database outage.
const IDLE_OUTAGE_TIMEOUT: Duration = Duration::from_secs(10);
/// A one-shot supervisor exits when a pool's consecutive worker failures reach either bound.
const MAX_WORKER_FAILURE_ROUNDS: u32 = 4;
const MAX_WORKER_FAILURE_DURATION: Duration = Duration::from_secs(10);

/// The conditions, other than a signal, that stop a supervisor.
#[derive(Debug, Clone, Default)]
pub(crate) struct ExitConditions {
    pub(crate) once: bool,
    pub(crate) max_jobs: Option<u64>,
    pub(crate) max_time: Option<Duration>,
    pub(crate) until_empty: bool,
    /// `until_empty` also waits for delayed retries, and for jobs that run on other supervisors.
    pub(crate) wait: bool,
}

impl ExitConditions {
    /// Whether a caller waits for the exit, so that failures must not be retried indefinitely.
    pub(super) fn is_one_shot(&self) -> bool {
        self.once || self.until_empty
    }

    fn get_max_jobs(&self, plan: &Plan) -> Option<u64> {
        let worker_count =
            self.once.then(|| plan.pools.iter().map(|pool| pool.bounds.max as u64).sum());
        self.max_jobs.into_iter().chain(worker_count).min()
    }

    pub(super) fn build_pool_settings(&self, plan: &PoolPlan) -> PoolSettings {
        let mut settings = plan.settings.clone();
        if self.once {
            settings.recycle.jobs = Some(1);
        }
        settings
    }
}

#[derive(Default)]
pub(crate) struct ShutdownState {
    pub(crate) conditions: ExitConditions,
    started_at: Moment,
    pub(crate) totals: JobTotals,
    pub(crate) fatal_error: Option<String>,
    /// The pools are closed, and claim no more jobs.
    pub(crate) is_stopping: bool,
    signal_count: u32,
    /// When to stop the jobs that are still running.
    abort_at: Option<Moment>,
    /// When the last worker exited.
    drained_at: Option<Moment>,
}

impl ShutdownState {
    pub(super) fn new(conditions: ExitConditions, now: Moment) -> Self {
        let retrying_ids = conditions.until_empty.then(Default::default);
        let totals = JobTotals { retrying_ids, ..JobTotals::default() };
        Self { conditions, started_at: now, totals, ..Self::default() }
    }

    pub(crate) fn is_signalled(&self) -> bool {
        self.signal_count > 0
    }

    /// Closes `pools`. Running jobs get `grace`, unless `is_forced` or this is the second signal.
    pub(super) fn handle_signal(
        &mut self,
        is_forced: bool,
        grace: Duration,
        pools: &mut Pools,
        now: Moment,
    ) {
        self.signal_count += if is_forced { 2 } else { 1 };
        let grace = if self.signal_count > 1 { Duration::ZERO } else { grace };
        match (count_running_jobs(pools, now), grace.is_zero()) {
            (0, _) => tracing::info!("stopping"),
            (_, true) => tracing::warn!("stopping now; running jobs will be requeued"),
            (job_count, _) => tracing::info!(
                "stopping: waiting up to {} for {job_count} running; signal again to stop now",
                Span(grace)
            ),
        }
        (self.abort_at, self.is_stopping) = (Some(now + grace), true);
        pools.values_mut().for_each(|managed| managed.pool.start_shutdown());
    }

    /// Returns how many more jobs may be claimed.
    pub(super) fn get_claim_budget(&self, plan: &Plan, pools: &Pools) -> usize {
        let Some(max_jobs) = self.conditions.get_max_jobs(plan) else { return usize::MAX };
        let claimed_counts = pools.values().map(|managed| {
            managed.pool.count_claimed_jobs() + managed.claims.in_flight_limit.unwrap_or(0)
        });
        (max_jobs.saturating_sub(self.totals.attempt_count) as usize)
            .saturating_sub(claimed_counts.sum())
    }

    pub(super) fn check_exit_conditions(
        &mut self,
        plan: &Plan,
        pools: &mut Pools,
        database: &mut DatabaseState,
        now: Moment,
    ) {
        let is_one_shot = self.conditions.is_one_shot();
        if is_one_shot && self.fatal_error.is_none() {
            self.fatal_error = check_worker_failures(pools, now);
            if let Some(error) = check_outage_timeout(plan.lease, pools, database, now) {
                (self.fatal_error, self.abort_at) = (Some(error), Some(now));
            }
        }
        if !self.is_stopping
            && (self.fatal_error.is_some()
                || self.has_reached_limit(plan, pools, now)
                || (is_one_shot && self.check_queues_empty(pools, database, now)))
        {
            self.is_stopping = true;
            // The queues may be empty only because a failing worker's jobs were requeued with a delay.
            if is_one_shot && self.totals.attempt_count > 0 && self.fatal_error.is_none() {
                self.fatal_error = pools.values().find_map(|ManagedPool { pool, .. }| {
                    let streak = pool.get_failure_streak().filter(|_| pool.has_no_job_result());
                    streak.map(|streak| streak.message.clone())
                });
            }
            pools.values_mut().for_each(|managed| managed.pool.start_drain());
        }
        if self.abort_at.take_if(|time| *time <= now).is_some() {
            let message = "the supervisor stopped, and the job did not finish within `grace`";
            pools.values_mut().for_each(|managed| managed.pool.abort_jobs(message, now));
        }
    }

    fn has_reached_limit(&self, plan: &Plan, pools: &Pools, now: Moment) -> bool {
        let ExitConditions { once, max_time, .. } = self.conditions;
        let running_count = if once { count_running_jobs(pools, now) as u64 } else { 0 };
        let job_count = self.totals.attempt_count + running_count;
        let is_drained = |ManagedPool { pool, claims, .. }: &ManagedPool| {
            claims.has_drained_queues
                && claims.in_flight_limit.is_none()
                && pool.compute_load(now).unstarted == 0
        };
        max_time.is_some_and(|max_time| now.duration_since(self.started_at) >= max_time)
            || self.conditions.get_max_jobs(plan).is_some_and(|max_jobs| job_count >= max_jobs)
            || (once && pools.values().all(is_drained))
    }

    /// Returns whether no job remains to run. Schedules a poll if the last one is stale.
    fn check_queues_empty(&self, pools: &Pools, database: &mut DatabaseState, now: Moment) -> bool {
        let is_busy = |managed: &ManagedPool| {
            !managed.pool.is_idle()
                || managed.claims.in_flight_limit.is_some()
                || (managed.is_awaiting_announcement() && managed.plan.follows_routes)
        };
        if !database.settlements.is_idle()
            || database.pending_publish_count > 0
            || pools.values().any(is_busy)
        {
            return false;
        }
        if database.last_poll.started_at < database.changed_at {
            database.poll_timer.schedule_immediate_poll(now);
            return false;
        }
        let snapshot = &database.last_poll.snapshot;
        let counts =
            snapshot.sum_unpaused_counts(pools.values().flat_map(|managed| &managed.claims.queues));
        let has_awaited_jobs =
            self.conditions.wait && counts.get_failed_count() + counts.processing > 0;
        database.is_recovery_done
            && database.is_pruning_done
            && counts.get_due_count() == 0
            && snapshot.next_due != Some(Duration::ZERO)
            && !has_awaited_jobs
    }

    /// Returns whether the last write has timed out. The first call starts the timeout.
    pub(super) fn check_write_timeout(&mut self, lease: Duration, now: Moment) -> bool {
        let elapsed = now.duration_since(*self.drained_at.get_or_insert(now));
        let timeout = match self.signal_count {
            0 if self.fatal_error.is_none() => lease,
            0 | 1 => FINAL_WRITE_TIMEOUT,
            _ => KILL_TIMEOUT,
        };
        elapsed >= timeout
    }

    pub(super) fn get_deadline(&self) -> Option<Moment> {
        let max_time = self.conditions.max_time.filter(|_| !self.is_stopping);
        self.abort_at.into_iter().chain(max_time.map(|max_time| self.started_at + max_time)).min()
    }

    /// `counts` are the final totals of the supervisor's queues.
    pub(crate) fn into_report(
        self,
        counts: Result<Counts, String>,
        runs: FinishedRunCounts,
        now: Moment,
    ) -> ExitReport {
        let mut summary = self.totals.into_summary(counts.as_ref().ok().copied());
        (summary.workflows_completed, summary.workflows_failed) = (runs.completed, runs.failed);
        summary.seconds = now.duration_since(self.started_at).as_secs_f64();
        summary.stopped_by_signal = self.signal_count > 0;
        ExitReport { summary, fatal_error: self.fatal_error.or(counts.err()) }
    }
}

fn count_running_jobs(pools: &Pools, now: Moment) -> usize {
    pools.values().map(|managed| managed.pool.list_running_jobs(now).count()).sum()
}

/// Returns the fatal error if a pool's workers have failed too often or for too long.
fn check_worker_failures(pools: &Pools, now: Moment) -> Option<String> {
    pools.values().find_map(|managed @ ManagedPool { pool, .. }| {
        let streak = pool
            .get_failure_streak()
            .filter(|_| pool.has_no_job_result() || pool.has_no_ready_worker())?;
        let is_fatal = streak.rounds >= MAX_WORKER_FAILURE_ROUNDS
            || now.duration_since(streak.since) >= MAX_WORKER_FAILURE_DURATION;
        is_fatal.then(|| format!("pool {}: {}", managed.get_name(), streak.message))
    })
}

/// Returns the fatal error if a database task has failed for too long.
fn check_outage_timeout(
    lease: Duration,
    pools: &Pools,
    database: &DatabaseState,
    now: Moment,
) -> Option<String> {
    let has_unsettled_jobs = has_claimed_jobs(pools) || !database.settlements.is_idle();
    let timeout = if has_unsettled_jobs { lease } else { lease.min(IDLE_OUTAGE_TIMEOUT) };
    // The failure of a nonessential task is fatal only when no job can run.
    let is_idle = !has_unsettled_jobs
        && pools.values().all(|ManagedPool { claims, .. }| {
            claims.in_flight_limit.is_none() && claims.has_drained_queues
        });
    let mut failures = database.outages.list_failures(now);
    let (task, duration, cause) = failures
        .find(|(task, duration, _)| *duration >= timeout && (is_idle || task.is_essential()))?;
    Some(format!("gave up on the database after {}, unable to {task}: {cause}", Span(duration)))
}
