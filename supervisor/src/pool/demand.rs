//! Computes how many jobs the pool should claim: its free slots, plus the jobs that the measured
//! throughput finishes in `PREFETCH_TIME`.
//!
//! While jobs of a slot group arrive, demand is split by handler, so that the backlog of a full
//! group is not claimed and does not block other jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use shiftboss_shared::model::{Job, Moment, Name};
use shiftboss_shared::store::HandlerSet;

use super::assignment::PrefetchBuffer;
use super::throughput::ThroughputEstimator;
use super::types::ClaimDemand;
use super::worker::Worker;
use super::worker_set::WorkerSet;

const PREFETCH_TIME: Duration = Duration::from_millis(30);
const MAX_PREFETCH_BYTES: usize = 6 << 20;
const MAX_PREFETCH_JOBS: usize = 8192;
/// How long demand stays split after the last job of a grouped handler was claimed.
const SPLIT_DURATION: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct DemandEstimator {
    pub(super) throughput: ThroughputEstimator,
    split_until: Moment,
}

impl DemandEstimator {
    /// Keeps demand split if any of `jobs` has a grouped handler.
    pub(super) fn record_claim(&mut self, workers: &WorkerSet, jobs: &[Arc<Job>], now: Moment) {
        if has_slot_groups(workers) && jobs.iter().any(|job| is_grouped(workers, &job.handler)) {
            self.split_until = now + SPLIT_DURATION;
        }
    }

    fn is_split(&self, workers: &WorkerSet, now: Moment) -> bool {
        let mut running = workers.list_running_jobs(now).map(|(_, job, _)| &job.handler);
        has_slot_groups(workers)
            && (now < self.split_until || running.any(|name| is_grouped(workers, name)))
    }

    /// Returns the slot count of the smallest group, or `None` unless demand is split.
    pub(super) fn find_min_group_slots(&self, workers: &WorkerSet, now: Moment) -> Option<usize> {
        let groups = workers.iter().flat_map(|worker| worker.slot_groups.values());
        self.is_split(workers, now).then(|| groups.map(|group| group.slot_count).min())?
    }

    /// Returns the demand of each set of handlers that share their groups, followed by that of all
    /// other handlers. Returns `None` unless demand is split.
    pub(super) fn compute_split(
        &self,
        workers: &WorkerSet,
        buffer: &PrefetchBuffer,
        now: Moment,
    ) -> Option<Vec<(HandlerSet, ClaimDemand)>> {
        if !self.is_split(workers, now) {
            return None;
        }
        let accepting = workers.iter().filter(|worker| worker.is_accepting_jobs());
        let groups = accepting.map(|worker| &worker.slot_groups);
        let grouped = BTreeSet::from_iter(groups.clone().flat_map(|groups| groups.keys().cloned()));
        let mut classes = BTreeMap::<_, BTreeSet<Name>>::new();
        for handler in &grouped {
            let membership = Vec::from_iter(groups.clone().map(|groups| groups.get(handler)));
            classes.entry(membership).or_default().insert(handler.clone());
        }
        let sets = classes.into_values().map(HandlerSet::Only).chain([HandlerSet::Except(grouped)]);
        let demands = sets.map(|handlers| {
            let buffered = buffer.jobs.iter().filter(|entry| handlers.contains(&entry.job.handler));
            let handler =
                if let HandlerSet::Only(names) = &handlers { names.first() } else { None };
            let demand = self.compute_demand(workers, buffer, handler, buffered.count(), now);
            (handlers, demand)
        });
        Some(demands.collect())
    }

    /// Returns the demand for the slot group of `handler`, or for all slots if it is `None`.
    /// `buffered_count` jobs for those slots are already in `buffer`.
    pub(super) fn compute_demand(
        &self,
        workers: &WorkerSet,
        buffer: &PrefetchBuffer,
        handler: Option<&Name>,
        buffered_count: usize,
        now: Moment,
    ) -> ClaimDemand {
        if workers.is_draining {
            return ClaimDemand::default();
        }
        let reserved = buffer.awaiting_marker.len();
        let free_slots = match handler {
            Some(name) => workers.count_free_slots_for(name).saturating_sub(reserved),
            None => buffer.count_unreserved_slots(workers),
        };
        let free_slots = free_slots.saturating_sub(buffered_count);
        let get_capacity = |worker: &Worker| {
            let group = handler.and_then(|name| worker.slot_groups.get(name));
            group.map_or(worker.get_capacity(), |group| group.slot_count)
        };
        let responsive = workers.iter().filter(|worker| worker.is_responsive(now, PREFETCH_TIME));
        let slots = responsive.take(workers.size.max_busy).map(get_capacity).sum();
        let estimate = self.throughput.estimate_jobs(PREFETCH_TIME, slots, MAX_PREFETCH_BYTES);
        let target = estimate.min(MAX_PREFETCH_JOBS);
        let queued =
            buffered_count + workers.iter().map(Worker::count_pipelined_jobs).sum::<usize>();
        // Refilling only below half of `target` results in fewer, larger claims.
        let needs_refill = free_slots > 0 || queued <= target / 2;
        let prefetch_count = if needs_refill { target.saturating_sub(queued) } else { 0 };
        ClaimDemand { free_slots, prefetch_count }
    }
}

fn has_slot_groups(workers: &WorkerSet) -> bool {
    workers.iter().any(|worker| !worker.slot_groups.is_empty())
}

fn is_grouped(workers: &WorkerSet, handler: &Name) -> bool {
    workers.iter().any(|worker| worker.slot_groups.contains_key(handler))
}
