//! Reports the supervisor's status to the log, the progress bar, the store and systemd.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use indicatif::HumanCount;
use sd_notify::NotifyState;
use shiftboss_shared::model::{InstanceReport, Moment, Name, PoolReport};

use crate::log::{Console, escape_controls};
use crate::process::Children;
use crate::scaling::Bounds;
use crate::state::{ManagedPool, SupervisorState};

/// Requested repeatedly while migrating, booting, reloading or draining, so that systemd kills only a
/// supervisor that hangs.
const TIMEOUT_EXTENSION: NotifyState = NotifyState::ExtendTimeoutUsec(30_000_000);

/// Extends systemd's start timeout until `future`, which has its own deadlines, has finished.
pub(crate) async fn extend_start_timeout<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    loop {
        let _ = sd_notify::notify(&[TIMEOUT_EXTENSION]);
        if let Ok(output) = tokio::time::timeout(Duration::from_secs(5), &mut future).await {
            return output;
        }
    }
}

#[derive(Default)]
pub(super) struct StatusReporter {
    interval: Duration,
    published_at: Moment,
    is_ready: bool,
    is_stopping: bool,
    text: String,
    worker_counts: HashMap<Name, usize>,
    unserved_queues: BTreeSet<Name>,
}

impl StatusReporter {
    pub(super) fn new(console: &Console) -> Self {
        let interval = Duration::from_millis(if console.has_progress_bar() { 100 } else { 500 });
        let max_interval = sd_notify::watchdog_enabled().map_or(interval, |timeout| timeout / 3);
        Self { interval: interval.min(max_interval), ..Self::default() }
    }

    pub(super) fn get_deadline(&self) -> Moment {
        self.published_at + self.interval
    }

    /// Publishes the status if it is due, and then returns the report for the next heartbeat.
    pub(super) fn publish_status(
        &mut self,
        state: &SupervisorState,
        children: &Children,
        console: &Console,
        now: Moment,
    ) -> Option<InstanceReport> {
        let SupervisorState { pools, shutdown, database, .. } = state;
        // A pool whose workers fail to boot retries indefinitely, and the status text has the error.
        let has_booted = |ManagedPool { pool, .. }: &ManagedPool| {
            pool.compute_load(now).booting == 0 || pool.get_failure_streak().is_some()
        };
        let became_ready =
            !self.is_ready && shutdown.fatal_error.is_none() && pools.values().all(has_booted);
        let began_stopping = !self.is_stopping && shutdown.is_stopping;
        if now < self.get_deadline() && !became_ready && !began_stopping {
            return None;
        }
        self.published_at = now;
        self.is_ready |= became_ready;
        self.is_stopping |= began_stopping;

        let reports = Vec::from_iter(pools.iter().map(|(&pool_id, managed)| {
            let mut report = managed.build_report(&database.last_poll.snapshot.policy, now);
            let workers = children.list_pids().filter(|(key, _)| key.pool == pool_id);
            report.pids.extend(workers.map(|(_, pid)| pid.as_raw()));
            report.pids.sort_unstable();
            if shutdown.is_stopping {
                report.reason = "stopping".into();
            }
            report
        }));
        let outage = database.outages.list_failures(now).next().map(|(.., cause)| cause.to_owned());
        let parts = outage.into_iter().chain(reports.iter().map(|pool| {
            format!("{}: {} of {} busy ({})", pool.name, pool.busy, pool.workers, pool.reason)
        }));
        let text = escape_controls(&Vec::from_iter(parts).join("; ")).into_owned();
        let mut states = vec![NotifyState::Watchdog];
        states.extend((text != self.text).then_some(NotifyState::Status(&text)));
        states.extend(became_ready.then_some(NotifyState::Ready));
        states.extend(began_stopping.then_some(NotifyState::Stopping));
        let is_in_transition = !self.is_ready || self.is_stopping || state.reload.is_in_progress();
        states.extend(is_in_transition.then_some(TIMEOUT_EXTENSION));
        // A no-op without systemd. The next notification replaces a lost one.
        let _ = sd_notify::notify(&states);
        self.text = text;

        match console.has_progress_bar() {
            true => show_progress(console, state, &reports),
            false => self.log_resizes(state, now),
        }
        self.warn_of_unserved_queues(state);
        if let line_count @ 1.. = console.take_dropped_count() {
            tracing::warn!(
                "{line_count} log lines were dropped, because the log was not read fast enough"
            );
        }
        let unserved_handlers = BTreeSet::from_iter(
            pools.values().flat_map(|managed| managed.claims.selector.list_unserved_handlers(now)),
        );
        let mut problems = database.outages.list_problems(now);
        for handler in unserved_handlers.iter().take(10) {
            problems.push(format!("defers the jobs of {handler}: no live pool has that handler"));
        }
        let (jobs_done, (cpu, memory)) =
            (shutdown.totals.attempt_count, state.autoscaler.total_usage);
        Some(InstanceReport { pools: reports, jobs_done, cpu, memory, problems })
    }

    fn log_resizes(&mut self, state: &SupervisorState, now: Moment) {
        for managed in state.pools.values().filter(|_| !self.is_stopping) {
            let (pool, workers) = (&**managed.get_name(), managed.pool.compute_load(now).workers);
            let previous = self.worker_counts.insert(managed.get_name().clone(), workers);
            if let Some(previous) = previous.filter(|&previous| previous != workers) {
                let change = format!("from {previous} to {workers} workers");
                tracing::info!(pool, workers, "pool {pool}: {change} ({})", managed.scaling_reason);
            }
        }
    }

    /// Logs one warning for each queue that has due jobs and that no live supervisor serves.
    fn warn_of_unserved_queues(&mut self, state: &SupervisorState) {
        let Some(peers) = &state.peers else { return };
        if peers.iter().any(|peer| peer.report.pools.is_empty())
            || state.pools.values().any(ManagedPool::is_awaiting_announcement)
        {
            return;
        }
        let peer_queues =
            peers.iter().flat_map(|peer| &peer.report.pools).flat_map(|pool| &pool.queues);
        let local_queues = state.pools.values().flat_map(|managed| &managed.claims.queues);
        let served: BTreeSet<&Name> = local_queues.chain(peer_queues).collect();
        for (queue, counts) in &state.database.last_poll.snapshot.queues {
            if counts.get_due_count() > 0
                && !served.contains(queue)
                && self.unserved_queues.insert(queue.clone())
            {
                let due = HumanCount(counts.get_due_count() as u64);
                tracing::warn!(
                    queue = &**queue,
                    "no pool serves the queue {queue}, which has {due} due; add it to --queue or to a pool's `queues`"
                );
            }
        }
    }
}

fn show_progress(console: &Console, state: &SupervisorState, reports: &[PoolReport]) {
    let summary = &state.shutdown.totals.summary;
    let done = summary.completed + summary.buried;
    let remaining_counts = state.pools.values().map(|ManagedPool { pool, claims, .. }| {
        (claims.backlog + claims.blocked_count + pool.count_claimed_jobs()) as u64
    });
    let busy: usize = reports.iter().map(|pool| pool.busy).sum();
    let workers: usize = reports.iter().map(|pool| pool.workers).sum();
    let message = format!("{busy} of {workers} workers busy");
    console.show_progress(done, done + remaining_counts.sum::<u64>(), message);
}

pub(super) fn log_pool_config(managed: &ManagedPool) {
    let size = match managed.plan.bounds {
        Bounds { min: 1, max: 1 } => "1 worker".into(),
        Bounds { min, max } if min == max => format!("{max} workers"),
        Bounds { min, max } => format!("{min} to {max} workers"),
    };
    let pool = &**managed.get_name();
    let queues = Vec::from_iter(managed.claims.queues.iter().map(|queue| &**queue)).join(", ");
    tracing::info!(pool, "pool {pool}: {size} on {queues}");
}
