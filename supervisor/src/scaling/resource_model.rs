//! Estimates the CPU and memory use of a pool's busy workers from samples.

use std::time::Duration;

use shiftboss_shared::model::Moment;

/// The time in which a CPU sample's weight decays to 1/e.
const CPU_DECAY_TIME: Duration = Duration::from_millis(700);
/// A memory peak expires after one to two such periods.
const PEAK_PERIOD: Duration = Duration::from_secs(60);
/// Memory growth is extrapolated over this duration.
const GROWTH_HORIZON: Duration = Duration::from_secs(1);
/// Jobs that have run for less than this duration are not sampled, because even an I/O-bound job uses CPU to start.
const WARM_UP_TIME: Duration = Duration::from_millis(8);

/// A sample of one worker and its subprocesses.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct WorkerSample {
    /// The age of the worker's current job, if it has one.
    pub(crate) job_age: Option<Duration>,
    /// True if that job ended during sampling.
    pub(crate) has_job_ended: bool,
    /// The cores used since the previous sample, if the worker was also busy then.
    pub(crate) cores: Option<f64>,
    /// The number of processes that are running or runnable. Unlike `cores`, this does not decrease
    /// under CPU contention.
    pub(crate) runnable: usize,
    pub(crate) memory: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct ResourceEstimate {
    /// The cores that a busy worker would use without contention.
    pub(crate) cores: f64,
    /// The expected peak memory of a worker, in bytes.
    pub(crate) memory: u64,
    /// The number of busy workers in the last sample.
    pub(crate) sampled_workers: usize,
    /// True once a job has finished and enough samples exist.
    pub(crate) is_reliable: bool,
}

#[derive(Debug, Default)]
pub(crate) struct ResourceModel {
    cores: WeightedMean,
    runnable: WeightedMean,
    /// The peak memory of the current period and of the previous one.
    peaks: [u64; 2],
    period_start: Moment,
    growth: u64,
    sampled_workers: usize,
    sampled_at: Moment,
}

#[derive(Debug, Default)]
struct WeightedMean {
    value: f64,
    weight: f64,
}

impl WeightedMean {
    fn add_sample(&mut self, value: f64) {
        self.weight += 1.0;
        self.value += (value - self.value) / self.weight;
    }
}

impl ResourceModel {
    pub(crate) fn record_samples(
        &mut self,
        workers: &[WorkerSample],
        run_time: Option<Duration>,
        now: Moment,
    ) {
        let elapsed = now.duration_since(std::mem::replace(&mut self.sampled_at, now));
        let decay = (-elapsed.div_duration_f64(CPU_DECAY_TIME)).exp();
        self.cores.weight *= decay;
        self.runnable.weight *= decay;

        // If jobs end before they finish warming up, the warm-up is sampled too.
        let has_short_jobs = run_time.is_some_and(|time| time < 2 * WARM_UP_TIME);
        let warm_up = if has_short_jobs { Duration::ZERO } else { WARM_UP_TIME };
        let list_busy =
            || workers.iter().filter(|worker| worker.job_age.is_some_and(|age| age >= warm_up));
        // A worker whose job has ended is idle, and would be mistaken for an I/O-bound one.
        for worker in list_busy().filter(|worker| !worker.has_job_ended || warm_up.is_zero()) {
            self.runnable.add_sample(worker.runnable as f64);
            worker.cores.into_iter().for_each(|cores| self.cores.add_sample(cores));
        }
        self.sampled_workers = list_busy().count();

        let Some(min_age) = list_busy().filter_map(|worker| worker.job_age).min() else {
            return;
        };
        if now.duration_since(self.period_start) > PEAK_PERIOD {
            (self.peaks, self.period_start) = ([0, self.peaks[0]], now);
        }
        let previous_peak = self.peaks[0].max(self.peaks[1]);
        let peak = workers.iter().map(|worker| worker.memory).max().unwrap_or(0);
        let interval = if previous_peak == 0 { min_age } else { elapsed }.max(WARM_UP_TIME);
        let increase = peak.saturating_sub(previous_peak) as f64;
        self.growth = (increase * GROWTH_HORIZON.div_duration_f64(interval)) as u64;
        self.peaks[0] = self.peaks[0].max(peak);
    }

    /// Returns the cores that a busy worker actually uses.
    pub(crate) fn get_used_cores(&self) -> f64 {
        if self.cores.weight > 0.0 { self.cores.value } else { self.runnable.value }
    }

    /// Returns `None` until a busy worker has been sampled.
    pub(crate) fn estimate_resources(&self, has_finished_jobs: bool) -> Option<ResourceEstimate> {
        let peak = self.peaks[0].max(self.peaks[1]);
        (peak > 0 && self.runnable.weight > 0.0).then_some(ResourceEstimate {
            cores: self.cores.value.max(self.runnable.value),
            memory: peak + self.growth,
            sampled_workers: self.sampled_workers,
            is_reliable: has_finished_jobs && self.runnable.weight >= 4.0,
        })
    }
}
