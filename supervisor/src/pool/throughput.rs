//! Estimates job throughput, which determines how many jobs are prefetched and pipelined.

use std::time::Duration;

use shiftboss_shared::model::Moment;

/// The time in which a finished job's weight decays to 1/e.
const DECAY_TIME: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct ThroughputEstimator {
    /// The number of finished jobs, with exponential decay.
    weight: f64,
    mean_seconds: Option<f64>,
    mean_bytes: f64,
    /// The total time for which slots waited for start markers, with the decay of `weight`.
    marker_seconds: f64,
    /// The job count, microseconds and bytes since the last `update_means`.
    pending: (u64, u64, usize),
    updated_at: Moment,
}

impl ThroughputEstimator {
    pub(super) fn record_job(&mut self, started: Moment, finished: Moment, bytes: usize) {
        self.pending.0 += 1;
        self.pending.1 += finished.0.saturating_sub(started.0);
        self.pending.2 += bytes;
    }

    pub(super) fn record_marker_delay(&mut self, delay: Duration) {
        self.marker_seconds += delay.as_secs_f64();
    }

    pub(super) fn update_means(&mut self, now: Moment) {
        let decay = (-now.duration_since(self.updated_at).div_duration_f64(DECAY_TIME)).exp();
        let decayed = self.weight * decay;
        self.marker_seconds *= decay;
        let (jobs, micros, bytes) = std::mem::take(&mut self.pending);
        (self.weight, self.updated_at) = (decayed + jobs as f64, now);
        if jobs > 0 {
            let seconds = self.mean_seconds.unwrap_or(0.0) * decayed + micros as f64 / 1e6;
            self.mean_seconds = Some(seconds / self.weight);
            self.mean_bytes = (self.mean_bytes * decayed + bytes as f64) / self.weight;
        }
    }

    pub(super) fn get_mean_run_time(&self) -> Option<Duration> {
        self.mean_seconds.map(Duration::from_secs_f64)
    }

    /// Returns the jobs that `slots` finish in `time`, capped by `bytes` and by 4 times `weight`.
    pub(super) fn estimate_jobs(&self, time: Duration, slots: usize, bytes: usize) -> usize {
        let Some(run_seconds) = self.mean_seconds else { return 0 };
        let seconds_per_job = run_seconds + self.marker_seconds / self.weight.max(1.0);
        let jobs = time.as_secs_f64() * slots as f64 / seconds_per_job.max(1e-6);
        jobs.min(self.weight * 4.0).min(bytes as f64 / self.mean_bytes) as usize
    }
}
