//! Pure: decides whose responses are read, so that memory is bounded. A worker whose responses are
//! not read blocks on its pipe.

use std::time::Duration;

use shiftboss_shared::model::Moment;

use super::types::WorkerKey;

/// A line is read up to this length regardless of the other partial lines.
const SMALL_LINE_BYTES: usize = 64 << 10;
/// A worker that writes nothing for this long loses its exemption, so that it blocks no other.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct ReadLimits {
    /// No response may be read until the database has stored earlier ones.
    pub(crate) is_suspended: bool,
    /// The maximum total length of the workers' partial lines.
    pub(crate) max_partial_bytes: usize,
}

#[derive(Default)]
pub(super) struct ReadLimiter {
    is_suspended: bool,
    is_over_limit: bool,
    /// The one worker that may exceed `max_partial_bytes`, and the time of its last read. Without
    /// it, partial lines could fill the limit and none could be completed.
    exemption: Option<(WorkerKey, Moment)>,
}

impl ReadLimiter {
    /// `partial_lines` has the length of each worker's partial line.
    pub(super) fn update_usage(
        &mut self,
        limits: ReadLimits,
        partial_lines: impl Iterator<Item = (WorkerKey, usize)>,
        now: Moment,
    ) {
        let (mut total_bytes, previous) = (0, self.exemption.take());
        for (key, bytes) in partial_lines.filter(|(_, bytes)| *bytes >= SMALL_LINE_BYTES) {
            total_bytes += bytes;
            if let Some((_, read_at)) = previous.filter(|(exempt_key, _)| *exempt_key == key) {
                self.exemption = Some((key, if self.is_suspended { now } else { read_at }));
            }
        }
        self.is_suspended = limits.is_suspended;
        self.is_over_limit = total_bytes >= limits.max_partial_bytes;
    }

    /// Returns whether to read from worker `key`, whose partial line has `partial_bytes`.
    pub(super) fn try_admit_read(
        &mut self,
        key: WorkerKey,
        partial_bytes: usize,
        now: Moment,
    ) -> bool {
        if self.is_suspended || !self.is_over_limit || partial_bytes < SMALL_LINE_BYTES {
            return !self.is_suspended;
        }
        let is_exempt = self.exemption.is_none_or(|(exempt_key, read_at)| {
            exempt_key == key || now.duration_since(read_at) >= STALL_TIMEOUT
        });
        if is_exempt {
            self.exemption = Some((key, now));
        }
        is_exempt
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pool::WorkerId;

    const MIB: usize = 1 << 20;

    /// Returns the indexes of the `partial_lines` that are admitted at `millis`.
    fn list_admitted(
        limiter: &mut ReadLimiter,
        is_suspended: bool,
        partial_lines: &[usize],
        millis: u64,
    ) -> Vec<u32> {
        let keys = (0..).map(|index| WorkerKey { pool: 0, worker: WorkerId(index) });
        let (lines, now) = (keys.zip(partial_lines.iter().copied()), Moment(millis * 1000));
        limiter.update_usage(
            ReadLimits { is_suspended, max_partial_bytes: 4 * MIB },
            lines.clone(),
            now,
        );
        let mut lines = Vec::from_iter(lines);
        // Reversed after the start, so that the order does not favor the exempt worker.
        if millis > 0 {
            lines.reverse();
        }
        lines.retain(|(key, bytes)| limiter.try_admit_read(*key, *bytes, now));
        lines.iter().map(|(key, _)| key.worker.0).collect()
    }

    #[test]
    fn admits_small_lines_and_one_large_line_over_limit() {
        let limiter = &mut ReadLimiter::default();
        assert_eq!(list_admitted(limiter, false, &[MIB, MIB, 10], 0), [0, 1, 2]);
        assert_eq!(list_admitted(limiter, false, &[2 * MIB, 4 * MIB, 10], 0), [0, 2]);
        assert_eq!(list_admitted(limiter, false, &[30 * MIB, 4 * MIB, 10], 1), [2, 0]);
        assert_eq!(list_admitted(limiter, false, &[0, 4 * MIB, 10], 2), [2, 1, 0]);
    }

    #[test]
    fn transfers_exemption_after_stall_but_not_after_suspension() {
        let (limiter, lines) = (&mut ReadLimiter::default(), [4 * MIB, 4 * MIB]);
        assert_eq!(list_admitted(limiter, false, &lines, 0), [0]);
        assert!(list_admitted(limiter, true, &lines, 1).is_empty());
        assert_eq!(list_admitted(limiter, false, &lines, 5000), [0]);
        assert_eq!(list_admitted(limiter, false, &lines, 6000), [1]);
    }
}
