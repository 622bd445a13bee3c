//! The supervisor's view of the database: its lease, its last poll and its operations in flight.

use std::time::Duration;

use shiftboss_shared::model::{InstanceId, Moment};

use super::inbox::InboxScheduler;
use super::{event::PollResult, outage::OutageTracker, settlements::SettlementBuffer};

/// Bounds the latency of a job whose wakeup was lost.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const POLL_INTERVAL_WITHOUT_WAKEUPS: Duration = Duration::from_millis(100);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct DatabaseState {
    pub(crate) last_poll: PollResult,
    pub(super) poll_timer: PollTimer,
    pub(super) inbox: InboxScheduler,
    pub(crate) settlements: SettlementBuffer,
    pub(crate) outages: OutageTracker,
    /// No job is claimed while this is nonzero, so that none bypasses a new limit.
    pub(super) pending_publish_count: usize,
    /// When this supervisor last changed the store. A poll that started earlier is stale.
    pub(super) changed_at: Moment,
    pub(super) is_recovery_done: bool,
    pub(super) is_pruning_done: bool,
}

pub(crate) struct Lease {
    pub(crate) instance: InstanceId,
    pub(crate) duration: Duration,
    /// When the last successful heartbeat was sent. `None` if the lease cannot expire.
    pub(crate) renewed_at: Option<Moment>,
}

impl Lease {
    /// Returns when running jobs must be stopped, so that they exit before a peer can recover them.
    pub(super) fn get_fence_time(&self) -> Option<Moment> {
        self.renewed_at.map(|renewed_at| renewed_at + (self.duration - self.get_margin()))
    }

    /// Returns the interval between the fence time and the expiry of the lease.
    pub(super) fn get_margin(&self) -> Duration {
        (self.duration / 4).min(Duration::from_secs(10))
    }
}

#[derive(Default)]
pub(super) struct PollTimer {
    due_at: Moment,
    started_at: Moment,
    pub(super) is_running: bool,
    is_failing: bool,
}

impl PollTimer {
    pub(super) fn get_deadline(&self) -> Option<Moment> {
        (!self.is_running).then_some(self.due_at)
    }

    /// Schedules the next poll for `time` or earlier, but at least `MIN_POLL_INTERVAL` after the
    /// previous poll started.
    pub(super) fn schedule_poll_by(&mut self, time: Moment) {
        self.due_at = self.due_at.min(time.max(self.started_at + MIN_POLL_INTERVAL));
    }

    /// Ignores `MIN_POLL_INTERVAL`. Has no effect while a poll is running, or if the last one failed.
    pub(super) fn schedule_immediate_poll(&mut self, now: Moment) {
        if !self.is_running && !self.is_failing {
            self.due_at = now;
        }
    }

    pub(super) fn record_start(&mut self, has_wakeups: bool, now: Moment) {
        let interval = if has_wakeups { POLL_INTERVAL } else { POLL_INTERVAL_WITHOUT_WAKEUPS };
        (self.is_running, self.started_at, self.due_at) = (true, now, now + interval);
    }

    /// `result` is `None` if the poll failed.
    pub(super) fn record_result(&mut self, result: Option<&PollResult>, now: Moment) {
        (self.is_running, self.is_failing) = (false, result.is_none());
        if let Some(delay) = result.and_then(|result| result.next_due) {
            self.schedule_poll_by(now + delay);
        }
    }
}
