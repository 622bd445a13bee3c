//! Tracks which database tasks are failing, and logs the failures at a limited rate.

use std::{collections::BTreeMap, fmt, time::Duration};

use shiftboss_shared::model::{Moment, Span};
use shiftboss_shared::store::MaintenanceTask;

const LOG_INTERVAL: Duration = Duration::from_secs(15);
/// A task that has failed for this long is listed in the supervisor's report, for `doctor`.
const REPORT_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Task {
    Claim,
    Settle,
    Poll,
    Heartbeat,
    Recovery,
    Publish,
    Tick,
    Prune,
    Maintenance(MaintenanceTask),
    /// Enforcing a limit that a newer release published.
    EnforceLimit,
}

impl Task {
    /// Whether its failure prevents jobs from running or being settled.
    pub(super) fn is_essential(self) -> bool {
        matches!(self, Self::Claim | Self::Settle | Self::Poll | Self::Heartbeat | Self::Publish)
    }
}

impl fmt::Display for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Claim => "claim jobs",
            Self::Settle => "save results",
            Self::Poll => "count jobs",
            Self::Heartbeat => "renew the lease",
            Self::Recovery => "detect dead supervisors",
            Self::Publish => "publish the settings",
            Self::Tick => "tick schedules",
            Self::Prune => "remove old jobs",
            Self::EnforceLimit => "enforce a limit",
            Self::Maintenance(task) => return task.fmt(f),
        })
    }
}

struct Failure {
    first_at: Moment,
    last_at: Moment,
    cause: String,
}

#[derive(Default)]
pub(crate) struct OutageTracker {
    failures: BTreeMap<Task, Failure>,
    started_at: Moment,
    logged_at: Moment,
}

impl OutageTracker {
    pub(crate) fn record_failure(&mut self, task: Task, cause: String, now: Moment) {
        if self.failures.is_empty() {
            self.started_at = now;
        }
        // An essential task's failure implies the others, but not the reverse.
        let is_new = !self.failures.keys().any(|other| *other == task || other.is_essential());
        if is_new || now.duration_since(self.logged_at) > LOG_INTERVAL {
            tracing::warn!("failed to {task}, and will keep trying: {cause}");
            self.logged_at = now;
        }
        let first_at = self.failures.get(&task).map_or(now, |failure| failure.first_at);
        self.failures.insert(task, Failure { first_at, last_at: now, cause });
    }

    pub(crate) fn record_success(&mut self, task: Task, now: Moment) {
        if self.failures.remove(&task).is_some() && self.failures.is_empty() {
            let duration = Span(now.duration_since(self.started_at));
            tracing::info!("the database works again, after {duration}");
        }
    }

    pub(super) fn is_failing(&self, task: Task) -> bool {
        self.failures.contains_key(&task)
    }

    /// Returns each failing task, the duration of its consecutive failures, and its latest cause.
    pub(crate) fn list_failures(
        &self,
        now: Moment,
    ) -> impl Iterator<Item = (Task, Duration, &str)> {
        self.failures.iter().map(move |(&task, failure)| {
            // A claim is retried only when a pool has demand, so only `last_at` is known to fail.
            let until = if task == Task::Claim { failure.last_at } else { now };
            (task, until.duration_since(failure.first_at), &*failure.cause)
        })
    }

    pub(crate) fn list_problems(&self, now: Moment) -> Vec<String> {
        let failures = self.list_failures(now).filter(|(_, duration, _)| *duration >= REPORT_AFTER);
        failures.map(|(task, _, cause)| format!("cannot {task}: {cause}")).collect()
    }
}
