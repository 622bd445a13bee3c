//! The number of a queue's jobs in each state.

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    /// Due, with no counted attempt.
    pub pending: i64,
    /// Due, after a failed attempt.
    pub retrying: i64,
    /// Not yet due, with no counted attempt.
    pub postponed: i64,
    /// Not yet due, after a failed attempt.
    pub backing_off: i64,
    pub processing: i64,
    pub completed: i64,
    pub buried: i64,
    pub cancelled: i64,
    /// The due jobs that are under a limit.
    pub limited: i64,
    /// The `limited` jobs that their limit allows to start now.
    pub startable: i64,
}

impl Counts {
    pub(crate) const COLUMN_COUNT: usize = 10;

    pub fn get_due_count(&self) -> i64 {
        self.pending + self.retrying
    }

    /// Returns the number of due jobs that are under no limit.
    pub(crate) fn get_ready_count(&self) -> i64 {
        self.get_due_count() - self.limited
    }

    pub fn get_claimable_count(&self) -> i64 {
        self.get_ready_count() + self.startable
    }

    pub fn get_failed_count(&self) -> i64 {
        self.retrying + self.backing_off
    }

    pub(crate) fn get_due_count_mut(&mut self, is_retry: bool) -> &mut i64 {
        if is_retry { &mut self.retrying } else { &mut self.pending }
    }

    pub(crate) fn get_waiting_count_mut(&mut self, is_retry: bool) -> &mut i64 {
        if is_retry { &mut self.backing_off } else { &mut self.postponed }
    }

    /// Returns the fields in the column order of the `counts` table.
    pub(crate) fn as_mut_array(&mut self) -> [&mut i64; Self::COLUMN_COUNT] {
        [
            &mut self.pending,
            &mut self.retrying,
            &mut self.postponed,
            &mut self.backing_off,
            &mut self.processing,
            &mut self.completed,
            &mut self.buried,
            &mut self.cancelled,
            &mut self.limited,
            &mut self.startable,
        ]
    }
}

impl<'a> std::iter::Sum<&'a Self> for Counts {
    fn sum<I: Iterator<Item = &'a Self>>(queues: I) -> Self {
        queues.fold(Self::default(), |mut total, &(mut counts)| {
            for (sum, count) in std::iter::zip(total.as_mut_array(), counts.as_mut_array()) {
                *sum += *count;
            }
            total
        })
    }
}
