//! Partitions, and a transaction's changes to them.
//!
//! A partition (the `lane` column) is one limit, or one key of a `per_key` limit. A due job under a
//! limit is stored in `held`. A partition queue is the held jobs of one partition in one queue.

use std::collections::{BTreeMap, BTreeSet};

use sha2::{Digest, Sha256};

use super::jobs::Placement;
use crate::model::{LimitBinding, Name};

/// A partition id and a queue name.
pub(crate) type PartitionQueueKey = (i64, Name);

pub(crate) fn compute_hash_id(prefix: &[u8], key: &str) -> i64 {
    let hash = Sha256::new().chain_update(prefix).chain_update(",").chain_update(key).finalize();
    i64::from_be_bytes(std::array::from_fn(|index| hash[index]))
}

/// A hash collision is safe: two partitions with the same id only share their capacity.
pub(crate) fn compute_partition_id(binding: &LimitBinding) -> i64 {
    compute_hash_id(binding.name.as_bytes(), binding.key)
}

/// A due job under a limit. The derived `Ord` is the order of its partition queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LimitedJob {
    /// The first due time under an ordered limit, and otherwise `priority_rank`.
    pub(crate) precedence: i64,
    pub(crate) id: i64,
    pub(crate) priority_rank: i64,
    pub(crate) cost: i64,
}

impl LimitedJob {
    pub(crate) fn new(placement: &Placement, binding: &LimitBinding) -> Self {
        let &Placement { id, priority_rank, first_due_at, .. } = placement;
        let precedence = if binding.limit.is_ordered() { first_due_at.0 } else { priority_rank };
        Self { precedence, id: id.0, priority_rank, cost: binding.cost.into() }
    }
}

/// One transaction's change to a partition queue.
#[derive(Debug, Default)]
pub(crate) struct PartitionQueueDelta {
    pub(crate) job_count: i64,
    /// The lowest of the added jobs.
    pub(crate) first_added: Option<LimitedJob>,
    /// A job was removed, so the head may have changed.
    pub(crate) has_removals: bool,
    pub(crate) was_claimed: bool,
}

#[derive(Debug, Default)]
pub(crate) struct LimitChanges {
    /// The limit of each partition whose rows in `lines` must be recomputed, by partition id.
    pub(crate) dirty_partitions: BTreeMap<i64, Name>,
    pub(crate) deltas: BTreeMap<PartitionQueueKey, PartitionQueueDelta>,
    pub(crate) locked_limits: BTreeSet<Name>,
}

impl LimitChanges {
    pub(crate) fn is_empty(&self) -> bool {
        self.dirty_partitions.is_empty()
    }

    pub(crate) fn mark_partition_dirty(&mut self, partition_id: i64, limit: &Name) {
        self.dirty_partitions.entry(partition_id).or_insert_with(|| limit.clone());
    }

    /// Marks the partition of `key` dirty, and returns the delta of `key`.
    pub(crate) fn get_delta(
        &mut self,
        key: PartitionQueueKey,
        limit: &Name,
    ) -> &mut PartitionQueueDelta {
        self.mark_partition_dirty(key.0, limit);
        self.deltas.entry(key).or_default()
    }
}
