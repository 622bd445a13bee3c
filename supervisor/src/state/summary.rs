//! Counts the supervisor's settlements, for its exit conditions and its final summary.

use std::collections::HashSet;

use serde::Serialize;
use shiftboss_shared::model::{JobId, JobTransition, Settlement};
use shiftboss_shared::store::Counts;

/// The outcomes of the jobs that this supervisor claimed, and the jobs that remain in its queues.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Summary {
    pub(crate) completed: u64,
    pub(crate) buried: u64,
    pub(crate) awaiting_retry: u64,
    #[serde(rename = "put_off")]
    pub(crate) deferred: u64,
    pub(crate) workflows_completed: u64,
    pub(crate) workflows_failed: u64,
    pub(crate) seconds: f64,
    pub(crate) stopped_by_signal: bool,
    #[serde(rename = "left")]
    pub(crate) remaining: Option<RemainingCounts>,
}

#[derive(Debug, Clone, Serialize)]
pub(crate) struct RemainingCounts {
    pub(crate) pending: i64,
    pub(crate) delayed: i64,
    pub(crate) processing: i64,
    pub(crate) failed: i64,
    pub(crate) buried: i64,
}

#[derive(Debug)]
pub(crate) struct ExitReport {
    pub(crate) summary: Summary,
    /// The error that stopped the supervisor, or prevented a clean shutdown.
    pub(crate) fatal_error: Option<String>,
}

#[derive(Default)]
pub(crate) struct JobTotals {
    pub(crate) summary: Summary,
    pub(crate) attempt_count: u64,
    /// Jobs whose last attempt here failed. `None` if no summary will be printed.
    pub(super) retrying_ids: Option<HashSet<JobId>>,
}

impl JobTotals {
    pub(super) fn record_settlement(&mut self, settlement: &Settlement) {
        let Settlement { job, attempt, transition } = settlement;
        self.attempt_count += u64::from(attempt.is_some());
        self.summary.completed += u64::from(matches!(transition, JobTransition::Complete { .. }));
        self.summary.buried += u64::from(matches!(transition, JobTransition::Bury { .. }));
        match (&mut self.retrying_ids, transition) {
            (Some(ids), JobTransition::Requeue { retry_state, .. })
                if retry_state.counted_attempts > job.retry_state.counted_attempts =>
            {
                ids.insert(job.id);
            }
            (
                Some(ids),
                JobTransition::Complete { .. } | JobTransition::Bury { .. } | JobTransition::Cancel,
            ) if job.retry_state.counted_attempts > 0 => {
                ids.remove(&job.id);
            }
            _ => {}
        }
    }

    /// `counts` are the final totals of the supervisor's queues, if they could be read.
    pub(super) fn into_summary(self, counts: Option<Counts>) -> Summary {
        let mut awaiting_retry = self.retrying_ids.map_or(0, |ids| ids.len() as u64);
        let remaining = counts.map(|counts @ Counts { pending, processing, buried, .. }| {
            let (delayed, failed) = (counts.postponed, counts.get_failed_count());
            // Another supervisor may have run the retries.
            awaiting_retry = awaiting_retry.min((failed + processing).max(0) as u64);
            RemainingCounts { pending, delayed, processing, failed, buried }
        });
        Summary { awaiting_retry, remaining, ..self.summary }
    }
}
