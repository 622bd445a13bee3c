//! The audit identity, and the events and metrics that a transaction buffers until commit.

use std::sync::{Arc, OnceLock};
use std::{collections::BTreeMap, ops::AddAssign, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::model::{Event, LogEntry, Name, Policy};

pub const MINUTE_METRICS_RETENTION: Duration = Duration::from_hours(3);
pub const METRICS_RETENTION: Duration = Duration::from_hours(7 * 24);
/// The buckets' upper bounds, in microseconds. One additional bucket is unbounded.
pub const HISTOGRAM_BUCKETS: [u64; 11] = [
    5_000,
    25_000,
    100_000,
    500_000,
    1_000_000,
    5_000_000,
    30_000_000,
    60_000_000,
    300_000_000,
    900_000_000,
    3_600_000_000,
];

/// The user of a `Store` handle, and the action that its writes are audited as.
#[derive(Clone, Default)]
pub(crate) struct Actor {
    pub(crate) principal: Arc<str>,
    /// The policy from this process's config. Its routes take precedence over the published ones.
    pub(crate) local_policy: Arc<Policy>,
    pub(crate) audit_action: Option<Arc<AuditAction>>,
}

pub(crate) struct AuditAction {
    pub(crate) name: &'static str,
    pub(crate) selector: String,
    /// The id of the audit row, which all transactions of the action share.
    pub(crate) row_id: OnceLock<i64>,
}

#[derive(Default)]
pub(crate) struct EventChanges {
    /// Job ids by event, queue, handler and attempt number. The number is 0 for a deletion.
    pub(crate) attempts: BTreeMap<(Event, Name, Name, u32), Vec<i64>>,
    /// Events that get one row each: job events outside an attempt, and run events with an error.
    pub(crate) entries: Vec<LogEntry>,
    /// Run ids by event and workflow, for events without an error.
    pub(crate) runs: BTreeMap<(Event, Name), Vec<i64>>,
    pub(crate) histograms: BTreeMap<Name, HandlerHistogram>,
    /// Pairs of webhook id and request body.
    pub(crate) deliveries: Vec<(i64, String)>,
}

/// The counters of one `metrics` row. Times are in microseconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct MetricSums {
    pub(crate) completed: i64,
    pub(crate) failed: i64,
    pub(crate) run_time: i64,
    /// The number of first attempts, which are the only ones with a wait time.
    pub(crate) wait_count: i64,
    pub(crate) wait_time: i64,
}

impl MetricSums {
    pub(crate) fn count_attempts(&self) -> i64 {
        self.completed + self.failed
    }

    pub(crate) fn from_bins(bins: &BTreeMap<i64, Self>) -> Self {
        let mut total = Self::default();
        bins.values().for_each(|sums| total += *sums);
        total
    }
}

impl AddAssign for MetricSums {
    fn add_assign(&mut self, other: Self) {
        self.completed += other.completed;
        self.failed += other.failed;
        self.run_time += other.run_time;
        self.wait_count += other.wait_count;
        self.wait_time += other.wait_time;
    }
}

/// One transaction's additions to a handler's metrics.
#[derive(Default)]
pub(crate) struct HandlerHistogram {
    /// For the current minute, by the band of the run time.
    pub(crate) bands: BTreeMap<i64, MetricSums>,
    /// For the lifetime totals.
    pub(crate) buckets: [MetricSums; HISTOGRAM_BUCKETS.len() + 1],
}

impl HandlerHistogram {
    /// `wait` is the wait time, which is `None` unless this is the job's first attempt.
    pub(crate) fn record_attempt(&mut self, is_failed: bool, run_time: u64, wait: Option<i64>) {
        let (completed, failed) = ((!is_failed).into(), is_failed.into());
        let run = MetricSums { completed, failed, run_time: run_time as i64, ..Default::default() };
        let band = self.bands.entry(compute_band(run_time)).or_default();
        *band += run;
        self.buckets[find_bucket(run_time)] += run;
        if let Some(wait_time) = wait {
            let wait = MetricSums { wait_count: 1, wait_time, ..MetricSums::default() };
            *band += wait;
            self.buckets[find_bucket(wait_time as u64)] += wait;
        }
    }
}

fn find_bucket(micros: u64) -> usize {
    HISTOGRAM_BUCKETS.iter().take_while(|bound| micros > **bound).count()
}

/// There are four bands per power of two, and one for all values below 256 microseconds.
fn compute_band(micros: u64) -> i64 {
    match micros.checked_ilog2() {
        Some(power @ 8..) => i64::from(power) * 4 + (micros >> (power - 2) & 3) as i64,
        _ => 0,
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HandlerMetrics {
    pub handler: Name,
    pub completed: i64,
    /// Attempts that failed, timed out or crashed.
    pub failed: i64,
    pub error_rate: f64,
    pub mean_seconds: f64,
    /// The mean of the histogram band that contains the 95th percentile. Accurate to 25%.
    pub p95_seconds: f64,
    /// The mean time from a job's due time to the start of its first attempt.
    pub mean_wait_seconds: Option<f64>,
}

impl HandlerMetrics {
    /// Every band in `bands` must count at least one attempt.
    pub(crate) fn from_bands(handler: Name, bands: &BTreeMap<i64, MetricSums>) -> Self {
        let total = MetricSums::from_bins(bands);
        let (attempt_count, mut cumulative_count) = (total.count_attempts(), 0);
        let compute_mean = |micros: i64, count: i64| micros as f64 / 1e6 / count as f64;
        let p95_band = bands.values().find(|band| {
            cumulative_count += band.count_attempts();
            cumulative_count * 100 >= attempt_count * 95
        });
        Self {
            handler,
            completed: total.completed,
            failed: total.failed,
            error_rate: total.failed as f64 / attempt_count as f64,
            mean_seconds: compute_mean(total.run_time, attempt_count),
            p95_seconds: p95_band
                .map_or(0.0, |band| compute_mean(band.run_time, band.count_attempts())),
            mean_wait_seconds: (total.wait_count > 0)
                .then(|| compute_mean(total.wait_time, total.wait_count)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_95th_percentile_within_25_percent() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut run_times: Vec<u64> =
                (0..rng.usize(1..500)).map(|_| rng.u64(256..1000) << rng.u8(..20)).collect();
            run_times.sort_unstable();
            let mut histogram = HandlerHistogram::default();
            for &run_time in &run_times {
                histogram.record_attempt(false, run_time, None);
            }
            let expected = run_times[(run_times.len() * 95).div_ceil(100) - 1] as f64 / 1e6;
            let metrics = HandlerMetrics::from_bands(Name::get_default(), &histogram.bands);
            let ratio = metrics.p95_seconds / expected;
            assert!((0.8..=1.25).contains(&ratio), "seed {seed}: {ratio}");
        }
    }
}
