//! Group commit: settlements are written immediately when idle, and in batches under load.

use std::{mem, time::Duration};

use shiftboss_shared::model::{JobTransition, Moment, Settlement, count_fitting_items};

/// Minimum interval between writes, unless one is urgent, the buffer is full or no other is expected.
const WRITE_INTERVAL: Duration = Duration::from_millis(25);
/// Claims are suspended while more than this many bytes are unwritten.
const MAX_UNWRITTEN_BYTES: usize = 10 << 20;

#[derive(Default)]
pub(crate) struct SettlementBuffer {
    batch: Vec<Settlement>,
    /// A job, on any host, cannot start until `batch` is written.
    is_urgent: bool,
    batch_bytes: usize,
    /// The size of the batch that is being written.
    pub(super) in_flight_bytes: Option<usize>,
    write_started_at: Moment,
}

impl SettlementBuffer {
    pub(super) fn push(&mut self, settlement: Settlement) {
        self.is_urgent |= settlement.job.permit.as_ref().is_some_and(|permit| permit.has_waiter);
        self.is_urgent |= settlement.job.get_branch().is_some() && settlement.ends_claim();
        self.is_urgent |= match &settlement.transition {
            JobTransition::Begin | JobTransition::Cancel => true,
            JobTransition::Requeue { delay, .. } => *delay < WRITE_INTERVAL,
            JobTransition::Complete { follow_ups } => !follow_ups.is_empty(),
            JobTransition::Bury { .. } => false,
            JobTransition::Progress(_) => {
                // Only a job's latest progress is kept, which bounds memory during an outage.
                let is_superseded = |other: &Settlement| {
                    other.job.id == settlement.job.id
                        && matches!(other.transition, JobTransition::Progress(_))
                };
                if let Some(index) = self.batch.iter().rposition(is_superseded) {
                    self.batch_bytes -= self.batch.remove(index).estimate_bytes();
                }
                false
            }
        };
        self.batch_bytes += settlement.estimate_bytes();
        self.batch.push(settlement);
    }

    pub(super) fn count_bytes(&self) -> usize {
        self.batch_bytes + self.in_flight_bytes.unwrap_or(0)
    }

    pub(super) fn is_full(&self) -> bool {
        self.count_bytes() > MAX_UNWRITTEN_BYTES
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight_bytes.is_none() && self.batch.is_empty()
    }

    /// Returns when to write the next batch. `expects_more` is whether further settlements are likely.
    pub(super) fn get_deadline(&self, expects_more: bool) -> Option<Moment> {
        let is_immediate = self.is_urgent || !expects_more || self.is_full();
        let delay = if is_immediate { Duration::ZERO } else { WRITE_INTERVAL };
        (self.in_flight_bytes.is_none() && !self.is_idle()).then_some(self.write_started_at + delay)
    }

    pub(super) fn take_batch(&mut self, now: Moment) -> Vec<Settlement> {
        // A write copies its settlements several times, so a large backlog is written in parts.
        if self.batch_bytes > MAX_UNWRITTEN_BYTES {
            let sizes = self.batch.iter().map(Settlement::estimate_bytes);
            let count = count_fitting_items(sizes.clone(), MAX_UNWRITTEN_BYTES);
            let bytes: usize = sizes.take(count).sum();
            (self.in_flight_bytes, self.batch_bytes) = (Some(bytes), self.batch_bytes - bytes);
            (self.is_urgent, self.write_started_at) = (count < self.batch.len(), now);
            return self.batch.drain(..count).collect();
        }
        self.in_flight_bytes = Some(mem::take(&mut self.batch_bytes));
        (self.is_urgent, self.write_started_at) = (false, now);
        mem::take(&mut self.batch)
    }
}
