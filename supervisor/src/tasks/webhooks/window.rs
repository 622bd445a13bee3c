//! One webhook's requests in flight, and how many more may start.
//!
//! A request that exceeds a multiple of the receiver's median latency is stalled. It keeps running
//! until its timeout, but stops counting toward the concurrency limit. So requests that hang delay
//! no others, while a receiver that is uniformly slow gets no extra load.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use shiftboss_shared::model::Moment;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) const MAX_ACTIVE_REQUESTS: usize = 16;
const LATENCY_SAMPLE_COUNT: usize = 31;
/// A request is stalled after this multiple of the median latency.
const STALL_FACTOR: u32 = 4;
const MIN_STALL_THRESHOLD: Duration = Duration::from_millis(25);
/// Applies until a request has succeeded.
const INITIAL_STALL_THRESHOLD: Duration = Duration::from_secs(1);
/// A webhook holds at most this many stall permits per free permit, which reserves some for the
/// other webhooks.
const MAX_PERMITS_PER_FREE_PERMIT: usize = 7;
const MIN_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Request {
    pub(super) delivery_id: i64,
    /// Counts from 1.
    pub(super) attempt: i64,
    pub(super) started_at: Moment,
}

pub(super) struct Window {
    /// Oldest first.
    active: VecDeque<Request>,
    stalled: Vec<(Request, OwnedSemaphorePermit)>,
    /// Shared by all webhooks.
    stall_permits: Arc<Semaphore>,
    /// The latencies of the latest successful requests, newest first.
    latencies: VecDeque<Duration>,
}

impl Window {
    pub(super) fn new(stall_permits: Arc<Semaphore>) -> Self {
        let (active, stalled, latencies) = Default::default();
        Self { active, stalled, stall_permits, latencies }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.active.is_empty() && self.stalled.is_empty()
    }

    pub(super) fn count_free_slots(&self) -> usize {
        MAX_ACTIVE_REQUESTS.saturating_sub(self.active.len())
    }

    pub(super) fn list_requests(&self) -> impl Iterator<Item = &Request> {
        self.active.iter().chain(self.stalled.iter().map(|(request, _)| request))
    }

    pub(super) fn insert(&mut self, request: Request) {
        self.active.push_back(request);
    }

    pub(super) fn remove(&mut self, delivery_id: i64) -> Option<Request> {
        let is_match = |request: &Request| request.delivery_id == delivery_id;
        match self.active.iter().position(is_match) {
            Some(index) => self.active.remove(index),
            None => Some(self.stalled.extract_if(.., |(request, _)| is_match(request)).next()?.0),
        }
    }

    pub(super) fn record_latency(&mut self, latency: Duration) {
        self.latencies.truncate(LATENCY_SAMPLE_COUNT - 1);
        self.latencies.push_front(latency);
    }

    /// Returns when the oldest active request stalls, or `None` if no permit is available for it.
    pub(super) fn get_next_stall_time(&self) -> Option<Moment> {
        let max_stalled = MAX_PERMITS_PER_FREE_PERMIT * self.stall_permits.available_permits();
        let oldest = self.active.front().filter(|_| self.stalled.len() < max_stalled)?;
        Some(oldest.started_at + self.get_stall_threshold().unwrap_or(INITIAL_STALL_THRESHOLD))
    }

    /// Frees the slots of the requests that have stalled by `now`.
    pub(super) fn mark_stalled_requests(&mut self, now: Moment) {
        while self.get_next_stall_time().is_some_and(|time| time <= now)
            && let Ok(permit) = Arc::clone(&self.stall_permits).try_acquire_owned()
            && let Some(request) = self.active.pop_front()
        {
            self.stalled.push((request, permit));
        }
    }

    /// Returns how long a drain continues without a successful request. With no latency sample, it
    /// grows with the attempt number, so that one-shot supervisors can reach a slow receiver.
    pub(super) fn get_drain_timeout(&self) -> Duration {
        let max_attempt = self.list_requests().map(|request| request.attempt).max().unwrap_or(1);
        let by_attempt = MIN_DRAIN_TIMEOUT * max_attempt.clamp(1, 100) as u32;
        // The extra second lets a request time out, so that backoff applies to it.
        let max_timeout = REQUEST_TIMEOUT + Duration::from_secs(1);
        match self.get_stall_threshold() {
            Some(threshold) => threshold.clamp(MIN_DRAIN_TIMEOUT, max_timeout),
            None if by_attempt < REQUEST_TIMEOUT => by_attempt,
            None => max_timeout,
        }
    }

    fn get_stall_threshold(&self) -> Option<Duration> {
        let mut latencies = Vec::from(self.latencies.clone());
        latencies.sort_unstable();
        let median = latencies.get(latencies.len() / 2)?;
        Some((*median * STALL_FACTOR).max(MIN_STALL_THRESHOLD))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_window(permit_count: usize) -> Window {
        Window::new(Arc::new(Semaphore::new(permit_count)))
    }

    /// Starts a request in every free slot at `millis`, and returns the number started.
    fn fill_window(window: &mut Window, millis: u64) -> usize {
        let started_at = Moment(millis * 1000);
        window.mark_stalled_requests(started_at);
        let slot_count = window.count_free_slots();
        for _ in 0..slot_count {
            let delivery_id = window.list_requests().count() as i64;
            window.insert(Request { delivery_id, attempt: 1, started_at });
        }
        slot_count
    }

    #[test]
    fn derives_stall_threshold_from_median_latency() {
        for (latency, threshold) in [(None, 1000), (Some(1), 25), (Some(2000), 8000)] {
            let mut window = create_window(64);
            if let Some(latency) = latency {
                for millis in [latency, 9000, latency] {
                    window.record_latency(Duration::from_millis(millis));
                }
            }
            let started =
                [0, threshold - 1, threshold].map(|millis| fill_window(&mut window, millis));
            assert_eq!(started, [16, 0, 16], "{latency:?}");
        }
    }

    #[test]
    fn bounds_stalled_requests_and_reserves_permits_for_other_webhooks() {
        let mut window = create_window(64);
        let started: usize = (0..100).map(|second| fill_window(&mut window, second * 1000)).sum();
        assert_eq!((started, window.stall_permits.available_permits()), (16 + 56, 8));
        assert_eq!(window.get_next_stall_time(), None);
        assert!(window.remove(0).is_some());
        assert_eq!(window.stall_permits.available_permits(), 9);
    }

    #[test]
    fn scales_drain_timeout_by_attempt_until_latency_is_known() {
        let mut window = create_window(0);
        for (attempt, seconds) in [(1, 2), (2, 4), (4, 8), (5, 11), (9, 11)] {
            window.insert(Request { delivery_id: attempt, attempt, started_at: Moment(0) });
            assert_eq!(window.get_drain_timeout(), Duration::from_secs(seconds));
        }
        window.record_latency(Duration::from_millis(5));
        assert_eq!(window.get_drain_timeout(), Duration::from_secs(2));
    }
}
