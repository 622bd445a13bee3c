//! The effects that a transaction buffers in memory and writes at commit, in a few rows per batch.

use std::collections::{BTreeMap, BTreeSet};

use super::{Counts, EventChanges, LimitChanges, WorkflowChanges};
use crate::model::Name;

#[derive(Default)]
pub(crate) struct ChangeSet {
    /// Deltas by queue.
    pub(crate) counts: BTreeMap<Name, Counts>,
    pub(crate) limits: LimitChanges,
    pub(crate) workflows: WorkflowChanges,
    pub(crate) events: EventChanges,
    pub(crate) finished_runs: FinishedRunCounts,
    /// Deltas of the number of buried jobs, by queue, handler and error type.
    pub(crate) burials: BTreeMap<(Name, Name, String), i64>,
    /// New entries of the search index: an id range, a handler and a queue.
    pub(crate) id_ranges: BTreeSet<(i64, Name, Name)>,
    /// The number of items that an operator changed. If it is 0, no audit record is written.
    pub(crate) audited_count: usize,
    /// Whether to notify the supervisors after the commit.
    pub(crate) should_wake: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct FinishedRunCounts {
    pub completed: u64,
    pub failed: u64,
}
