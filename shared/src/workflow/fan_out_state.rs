//! The branches of the current step. Each is pending, active, failed or succeeded.

use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use crate::model::{Json, Timestamp};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Vec<(u32, u32)>", into = "Vec<(u32, u32)>")]
pub(super) struct Indexes(RangeSet<u32>);

impl From<Vec<(u32, u32)>> for Indexes {
    /// Omits empty ranges, on which `RangeSet` panics.
    fn from(ranges: Vec<(u32, u32)>) -> Self {
        let ranges = ranges.into_iter().map(|(start, end)| start..end);
        Self(ranges.filter(|range| !range.is_empty()).collect())
    }
}

impl From<Indexes> for Vec<(u32, u32)> {
    fn from(set: Indexes) -> Self {
        set.0.into_iter().map(|range| (range.start, range.end)).collect()
    }
}

impl Indexes {
    pub(super) fn len(&self) -> u32 {
        self.0.iter().map(|range| range.end - range.start).sum()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().cloned().flatten()
    }

    pub(super) fn contains(&self, index: u32) -> bool {
        self.0.contains(&index)
    }

    pub(super) fn insert(&mut self, index: u32) {
        self.0.insert(index..index + 1);
    }

    /// Returns whether `index` was present.
    pub(super) fn remove(&mut self, index: u32) -> bool {
        self.contains(index).then(|| self.0.remove(index..index + 1)).is_some()
    }

    /// Leaves `other` empty.
    pub(super) fn append(&mut self, other: &mut Self) {
        self.0.extend(std::mem::take(&mut other.0));
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct FanOutState {
    /// The id of the entry that started the step. Only results with this id are accepted.
    #[serde(rename = "ticket")]
    pub(super) step_execution_id: u32,
    #[serde(rename = "began")]
    pub(super) started_at: Timestamp,
    pub(super) size: u32,
    pub(super) need: u32,
    pub(super) succeeded: u32,
    #[serde(rename = "todo")]
    pub(super) pending: Indexes,
    #[serde(rename = "live")]
    pub(super) active: Indexes,
    pub(super) failed: Indexes,
    /// The active branches that are being stopped. Their errors do not count as failures.
    pub(super) stopping: Indexes,
    /// The branches that had succeeded when the run was forked. The original run compensates them.
    #[serde(default, skip_serializing_if = "Indexes::is_empty")]
    inherited: Indexes,
    /// Every branch below this index has been started at least once.
    #[serde(rename = "fresh")]
    pub(super) next_new_index: u32,
    /// The total size of the results to merge into the state.
    pub(super) bytes: u64,
    /// The result of a single-branch step, which has no timeline entry.
    pub(super) result: Option<Json>,
    /// The results cannot be merged into a valid state, so a retry repeats the entire step.
    #[serde(rename = "is_spoiled")]
    pub(super) has_invalid_results: bool,
}

impl FanOutState {
    pub(super) fn new(step_execution_id: u32, started_at: Timestamp, size: u32, need: u32) -> Self {
        let pending = Indexes::from(vec![(0, size)]);
        Self { step_execution_id, started_at, size, need, pending, ..Self::default() }
    }

    pub(super) fn inherit_successes(&mut self) {
        for index in 0..self.size {
            if self.has_succeeded(index) {
                self.inherited.insert(index);
            }
        }
    }

    /// Whether the branch has succeeded in this run.
    pub(super) fn has_succeeded(&self, index: u32) -> bool {
        let sets = [&self.pending, &self.active, &self.failed, &self.inherited];
        sets.iter().all(|set| !set.contains(index))
    }

    pub(super) fn has_any_success(&self) -> bool {
        self.succeeded > self.inherited.len()
    }

    pub(super) fn is_need_met(&self) -> bool {
        self.succeeded >= self.need
    }

    pub(super) fn is_need_unreachable(&self) -> bool {
        self.size - self.failed.len() < self.need
    }

    /// Whether every branch is in exactly one state.
    pub(super) fn is_consistent(&self) -> bool {
        let sets = [&self.pending, &self.active, &self.failed];
        let union: RangeSet<u32> = sets.iter().flat_map(|set| set.0.iter().cloned()).collect();
        let unfinished_count: u64 = sets.iter().map(|set| u64::from(set.len())).sum();
        union.last().is_none_or(|last| last.end <= self.size)
            && u64::from(Indexes(union).len()) == unfinished_count
            && unfinished_count + u64::from(self.succeeded) == u64::from(self.size)
    }
}
