//! When to read the inbox between polls. At most one read or admission is in flight.
//!
//! An idle supervisor reads at each wake-up. If rows or wake-ups arrive back to back, it is
//! streaming: it suspends the wake-ups, which slow producers down, and reads at a fixed interval.
//! After rows that no wake-up announced, it keeps reading at an increasing interval.

use std::time::Duration;

use shiftboss_shared::model::Moment;
use shiftboss_shared::store::InboxHead;

/// The interval between the timed reads of all supervisors together.
const READ_INTERVAL: Duration = Duration::from_millis(5);
/// The interval grows by the time since the last row, divided by this.
const BACKOFF_DIVISOR: u32 = 100;
/// Timed reads end at this interval, because the poll is then as frequent.
const MAX_READ_INTERVAL: Duration = Duration::from_millis(100);
/// Streaming starts after this many consecutive back-to-back rows or wake-ups.
const STREAM_THRESHOLD: usize = 12;
const MIN_BACK_TO_BACK_GAP: Duration = Duration::from_millis(1);
/// How long streaming and a suspension last unless they are renewed.
const STREAM_TTL: Duration = Duration::from_millis(100);
/// The cursor is at least this far behind, because transactions do not commit in id order.
const CURSOR_LAG: Duration = Duration::from_millis(100);
/// A wake-up this close to a row, or to the end of a suspension, says nothing new about the next row.
const WAKEUP_WINDOW: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub(crate) struct InboxRead {
    pub(crate) after_id: i64,
    pub(crate) is_announced: bool,
    /// Suspends the inbox's wake-ups for this long, before the read.
    pub(crate) suspension: Option<Duration>,
}

#[derive(Default)]
pub(super) struct InboxScheduler {
    pub(super) peer_count: u32,
    /// The result of a read, until its admission starts.
    pub(super) head: Option<Box<InboxHead>>,
    in_flight: Option<InboxRead>,
    started_at: Moment,
    /// A wake-up has arrived since the last read started.
    is_announced: bool,
    has_backlog: bool,
    announced_at: Moment,
    /// When the last row was found that no wake-up announced.
    unannounced_at: Option<Moment>,
    /// The start and end of the last cycle that was announced or admitted rows.
    last_activity: (Moment, Moment),
    back_to_back_count: usize,
    streams_until: Moment,
    suspended_until: Moment,
    cursor: LaggingCursor,
}

impl InboxScheduler {
    pub(super) fn is_streaming(&self, now: Moment) -> bool {
        now < self.streams_until
    }

    pub(super) fn record_wakeup(&mut self, now: Moment) {
        self.announced_at = now;
        self.is_announced |= now >= self.suspended_until;
        if now >= self.suspended_until + WAKEUP_WINDOW {
            self.unannounced_at = None;
        }
    }

    /// `oldest_id` is the first admissible row that the poll found.
    pub(super) fn record_poll(&mut self, oldest_id: Option<i64>, now: Moment) {
        if self.cursor.rewind_to_row(oldest_id) {
            self.record_rows(now);
        }
    }

    fn record_rows(&mut self, now: Moment) {
        if now >= self.announced_at + WAKEUP_WINDOW || now < self.suspended_until {
            self.unannounced_at = Some(now);
        }
    }

    fn get_interval(&self) -> Duration {
        READ_INTERVAL * (1 + self.peer_count)
    }

    pub(super) fn get_deadline(&self) -> Option<Moment> {
        if self.in_flight.is_some() {
            return None;
        } else if self.is_announced || self.has_backlog {
            return Some(self.started_at);
        }
        let idle_time = self.started_at.duration_since(self.unannounced_at?);
        let interval = self.get_interval() + idle_time / BACKOFF_DIVISOR * (1 + self.peer_count);
        let is_suspended = self.started_at < self.suspended_until;
        (interval < MAX_READ_INTERVAL || is_suspended).then_some(self.started_at + interval)
    }

    pub(super) fn start_read(&mut self, now: Moment) -> InboxRead {
        let should_suspend = self.is_streaming(now) && self.suspended_until < now + STREAM_TTL / 2;
        if should_suspend {
            (self.suspended_until, self.unannounced_at) = (now + STREAM_TTL, Some(now));
        }
        let read = InboxRead {
            after_id: self.cursor.get_position(now),
            is_announced: self.is_announced,
            suspension: should_suspend.then_some(STREAM_TTL),
        };
        (self.is_announced, self.has_backlog, self.started_at) = (false, false, now);
        *self.in_flight.insert(read)
    }

    pub(super) fn record_read(&mut self, head: Box<InboxHead>, now: Moment) {
        self.cursor.last_id = self.cursor.last_id.max(head.last_id);
        self.has_backlog = head.has_more;
        match head.row_count {
            0 => self.record_admission(0, now),
            _ => self.head = Some(head),
        }
    }

    /// Another supervisor holds the inbox's lock, and may not have read every row.
    pub(super) fn record_contention(&mut self, now: Moment) {
        self.unannounced_at.get_or_insert(now);
    }

    pub(super) fn record_admission(&mut self, row_count: usize, now: Moment) {
        let is_announced = self.in_flight.take().is_some_and(|read| read.is_announced);
        self.has_backlog &= row_count > 0;
        if row_count > 0 {
            self.record_rows(now);
        } else if !is_announced {
            return;
        }
        let (previous_start, previous_end) = self.last_activity;
        let mut max_gap = MIN_BACK_TO_BACK_GAP.max(2 * previous_end.duration_since(previous_start));
        if row_count > 1 {
            max_gap = max_gap.max(2 * self.get_interval());
        }
        self.back_to_back_count = match self.started_at.duration_since(previous_end) <= max_gap {
            true => self.back_to_back_count + row_count.max(1),
            false => 0,
        };
        if self.back_to_back_count >= STREAM_THRESHOLD {
            self.streams_until = now + STREAM_TTL;
        }
        self.last_activity = (self.started_at, now);
    }
}

/// The id after which reads start. The poll admits any row that commits behind it.
#[derive(Default)]
struct LaggingCursor {
    position: i64,
    /// The value of `last_id` at `advanced_at`.
    next_position: i64,
    advanced_at: Moment,
    last_id: i64,
    polled_id: Option<i64>,
}

impl LaggingCursor {
    fn get_position(&mut self, now: Moment) -> i64 {
        if now >= self.advanced_at + CURSOR_LAG {
            (self.position, self.next_position) = (self.next_position, self.last_id);
            self.advanced_at = now;
        }
        self.position
    }

    /// Moves back before `row_id`, in case the table's ids have restarted. Returns false and stays if
    /// there is no row, or the previous poll found the same one, which is then locked.
    fn rewind_to_row(&mut self, row_id: Option<i64>) -> bool {
        let previous_id = std::mem::replace(&mut self.polled_id, row_id);
        let Some(row_id) = row_id.filter(|_| row_id != previous_id) else { return false };
        if row_id <= self.position {
            (self.position, self.next_position, self.last_id) = (row_id - 1, row_id - 1, row_id);
        }
        true
    }
}
