//! Pure accounting of the memory that request bodies hold.
//!
//! A body is accounted by its received bytes, not by its `Content-Length`. Its share of the pool
//! may not exceed the remaining free bytes, so large uploads always leave memory for smaller ones.
//! A body that does not fit waits for the reserve, which is large enough for any body, so partial
//! uploads cannot deadlock.

use std::collections::{HashMap, VecDeque};

/// A body up to this size is bounded by the connection limit alone, and never waits.
pub(super) const SMALL_BODY_BYTES: usize = 64 << 10;

/// Bodies are identified by their connection's id.
#[derive(Default)]
pub(super) struct UploadBudget {
    pool_shares: HashMap<u64, usize>,
    pub(super) used_pool_bytes: usize,
    /// Oldest first.
    waiting: VecDeque<u64>,
    reserve_holder: Option<u64>,
    /// The reserve alternates between the oldest waiter, to prevent starvation, and the newest, so
    /// that it does not queue behind uploads that will stall.
    is_newest_next: bool,
}

impl UploadBudget {
    /// Returns whether the body `id` may hold `byte_count` bytes, if the pool has `pool_bytes`. If
    /// not, the body is queued and must call again.
    pub(super) fn try_reserve_bytes(
        &mut self,
        id: u64,
        byte_count: usize,
        pool_bytes: usize,
    ) -> bool {
        if self.reserve_holder == Some(id) {
            return true;
        }
        let used_by_others = self.used_pool_bytes - self.pool_shares.get(&id).unwrap_or(&0);
        if used_by_others + 2 * byte_count <= pool_bytes {
            self.pool_shares.insert(id, byte_count);
            self.used_pool_bytes = used_by_others + byte_count;
            self.waiting.retain(|waiter_id| *waiter_id != id);
            return true;
        }
        if !self.waiting.contains(&id) {
            self.waiting.push_back(id);
        }
        let next_id = if self.is_newest_next { self.waiting.back() } else { self.waiting.front() };
        if self.reserve_holder.is_some() || next_id != Some(&id) {
            return false;
        }
        (self.reserve_holder, self.is_newest_next) = (Some(id), !self.is_newest_next);
        self.release_pool_share(id);
        true
    }

    pub(super) fn release_body(&mut self, id: u64) {
        self.release_pool_share(id);
        self.reserve_holder.take_if(|holder| *holder == id);
    }

    fn release_pool_share(&mut self, id: u64) {
        self.used_pool_bytes -= self.pool_shares.remove(&id).unwrap_or(0);
        self.waiting.retain(|waiter_id| *waiter_id != id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::MAX_BODY_BYTES;

    const POOL_BYTES: usize = 2 * MAX_BODY_BYTES;

    fn reserve_bodies<const N: usize>(budget: &mut UploadBudget, ids: [u64; N]) -> [bool; N] {
        ids.map(|id| budget.try_reserve_bytes(id, MAX_BODY_BYTES, POOL_BYTES))
    }

    #[test]
    fn alternates_reserve_between_oldest_and_newest_waiter() {
        let budget = &mut UploadBudget::default();
        assert_eq!(reserve_bodies(budget, [0, 1, 2, 3, 4]), [true, true, false, false, false]);
        assert!(
            budget.try_reserve_bytes(5, 8 << 20, POOL_BYTES),
            "a smaller body fits in the pool"
        );
        budget.release_body(1);
        assert_eq!(reserve_bodies(budget, [2, 3, 4]), [false, false, true]);
        budget.release_body(4);
        assert_eq!(reserve_bodies(budget, [3, 2]), [false, true]);
    }

    #[test]
    fn completes_interleaved_uploads_within_memory_bound() {
        let (mut budget, mut rng) = (UploadBudget::default(), fastrand::Rng::with_seed(1));
        let mut uploads = Vec::from_iter((0..50).map(|id| (id, 0)));
        for _ in 0..1_000_000 {
            let Some(index) = rng.choice(0..uploads.len()) else { break };
            let (id, byte_count) = &mut uploads[index];
            if budget.try_reserve_bytes(*id, *byte_count + (1 << 20), POOL_BYTES) {
                *byte_count += 1 << 20;
            }
            if *byte_count == MAX_BODY_BYTES {
                budget.release_body(uploads.swap_remove(index).0);
            }
            assert!(uploads.iter().map(|upload| upload.1).sum::<usize>() <= 3 * MAX_BODY_BYTES);
        }
        assert_eq!((uploads.len(), budget.used_pool_bytes, budget.waiting.len()), (0, 0, 0));
    }
}
