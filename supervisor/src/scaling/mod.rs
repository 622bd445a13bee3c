//! Computes a pool's size, and the reason for it, as a pure function of an [`Observation`].
//!
//! The backlog determines an initial size. The configured bounds, memory, CPU and the growth limit
//! can each lower it.

mod capacity;
mod resource_model;
#[cfg(test)]
mod tests;

use std::{fmt, time::Duration};

use bytesize::ByteSize;
pub(crate) use capacity::{AvailableCapacity, PoolAllocation, Reserve};
pub(crate) use resource_model::{ResourceEstimate, ResourceModel, WorkerSample};

use crate::pool::{PoolLoad, PoolSize};

/// The lower bound on the assumed boot time. A shorter wait never adds a worker.
const MIN_BOOT_TIME: Duration = Duration::from_millis(50);
/// A job that uses fewer cores than this is I/O-bound, and other CPU load does not limit it.
const IO_BOUND_CORES: f64 = 0.25;
/// The maximum growth of a pool in one step, until its estimate `is_reliable`.
const MAX_GROWTH_FACTOR: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Bounds {
    pub(crate) min: usize,
    pub(crate) max: usize,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Observation {
    pub(crate) bounds: Bounds,
    pub(crate) load: PoolLoad,
    /// The number of jobs that are due and have not started.
    pub(crate) waiting: usize,
    /// True if the next waiting job precedes every running job in claim order.
    pub(crate) has_higher_priority: bool,
    pub(crate) estimate: Option<ResourceEstimate>,
    pub(crate) capacity: AvailableCapacity,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Decision {
    pub(crate) size: PoolSize,
    pub(crate) reason: Reason,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Reason {
    Fixed,
    Minimum,
    NothingWaiting,
    KeepingUp,
    Backlog { waiting: usize },
    Measuring,
    Maximum { waiting: usize },
    Cpu { per_worker: f64, free: f64, usable: f64 },
    CpuPressure,
    Memory { per_worker: u64, free: u64 },
    MemoryPressure,
}

pub(crate) fn decide_pool_size(input: &Observation) -> Decision {
    let Bounds { min, max } = input.bounds;
    if min == max {
        let size = PoolSize { target: max, max_busy: max, shed: false };
        return Decision { size, reason: Reason::Fixed };
    }
    let mut max_busy = (max, Reason::Maximum { waiting: input.waiting });
    let memory = compute_memory_limit(input);
    for limit in [compute_cpu_limit(input), memory].into_iter().flatten() {
        // Host load never lowers the size below `min`, or below one worker.
        if limit.0.max(min).max(1) < max_busy.0 {
            max_busy = (limit.0.max(min).max(1), limit.1);
        }
    }
    let mut target = compute_demand(input);
    for limit in [Some(max_busy), compute_growth_limit(input)].into_iter().flatten() {
        if limit.0 < target.0 {
            target = limit;
        }
    }
    if target.0 < min {
        target = (min, Reason::Minimum);
    }
    let shed =
        memory.is_some_and(|(limit, _)| limit < input.load.workers) || input.load.workers > max;
    Decision { size: PoolSize { target: target.0, max_busy: max_busy.0, shed }, reason: target.1 }
}

/// Returns the number of workers that the backlog can keep busy for longer than their boot time.
fn compute_demand(input: &Observation) -> (usize, Reason) {
    let Observation { load, waiting, .. } = *input;
    // Workers with slots can be partly used, so their count derives from the job count.
    let count_workers = |jobs: usize| match load.slots_per_worker {
        1 => load.busy + jobs,
        slots => load.draining + (load.running + jobs).div_ceil(slots),
    };
    if waiting == 0 {
        return (count_workers(0), Reason::NothingWaiting);
    }
    let backlog = Reason::Backlog { waiting };
    if load.workers == 0 {
        return (load.draining + 1, backlog);
    }
    let boot_time = load.boot_time.unwrap_or_default().max(MIN_BOOT_TIME);
    let run_time = load.run_time.unwrap_or_default().max(load.min_job_age);
    let work_seconds = run_time.as_secs_f64() * waiting as f64 / load.slots_per_worker as f64;
    // If no job has started within `boot_time`, the running jobs' duration is unknown.
    let stalled_count = usize::from(load.min_job_age > boot_time && load.free_slots == 0);
    let amortized =
        ((work_seconds / boot_time.as_secs_f64()).ceil() as usize).max(load.busy + stalled_count);
    let max_useful = count_workers(waiting);
    match amortized.min(max_useful) {
        count if count > load.workers => (count, backlog),
        _ => (load.workers.min(max_useful), Reason::KeepingUp),
    }
}

fn compute_cpu_limit(input: &Observation) -> Option<(usize, Reason)> {
    let (per_worker, usable) = (input.estimate?.cores, input.capacity.usable_cores?);
    let is_io_bound = per_worker < IO_BOUND_CORES;
    let free = if is_io_bound { usable } else { input.capacity.free_cores.unwrap_or(usable) };
    // The extra half worker keeps cores busy while workers are between jobs.
    let mut limit =
        ((free / per_worker + 0.5).ceil() as usize, Reason::Cpu { per_worker, free, usable });
    if input.capacity.cpu_pressure && !is_io_bound && input.load.workers < limit.0 {
        limit = (input.load.workers, Reason::CpuPressure);
    }
    limit.0 = limit.0.max(if input.has_higher_priority { input.load.busy + 1 } else { 0 });
    (per_worker > 0.0).then_some(limit)
}

fn compute_memory_limit(input: &Observation) -> Option<(usize, Reason)> {
    let by_capacity = input.estimate.zip(input.capacity.free_memory).map(|(estimate, free)| {
        let per_worker = estimate.memory;
        ((free / per_worker.max(1)) as usize, Reason::Memory { per_worker, free })
    });
    let by_pressure = (input.load.busy.saturating_sub(1), Reason::MemoryPressure);
    let by_pressure = input.capacity.memory_pressure.then_some(by_pressure);
    by_capacity.into_iter().chain(by_pressure).min_by_key(|limit| limit.0)
}

/// Limits growth until the resource estimate is reliable.
fn compute_growth_limit(input: &Observation) -> Option<(usize, Reason)> {
    let current = input.load.workers.max(input.load.draining).max(1);
    let sampled = input.estimate.map_or(0, |estimate| estimate.sampled_workers);
    let is_reliable = input.estimate.is_some_and(|estimate| estimate.is_reliable);
    (!is_reliable).then_some((current.max(sampled * MAX_GROWTH_FACTOR), Reason::Measuring))
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Fixed => write!(f, "fixed size"),
            Self::Minimum => write!(f, "at min_workers, with no backlog that needs more"),
            Self::NothingWaiting => write!(f, "no job is waiting"),
            Self::KeepingUp => write!(f, "the waiting jobs will start sooner than a worker boots"),
            Self::Backlog { waiting } => write!(f, "{waiting} waiting"),
            Self::Measuring => write!(f, "measuring the jobs' resource use before growing"),
            Self::Maximum { waiting } => write!(f, "at max_workers, with {waiting} waiting"),
            Self::Cpu { per_worker, free, usable } => write!(
                f,
                "held by CPU: a job uses {per_worker:.2} cores, and {free:.1} of {usable:.1} are free for it"
            ),
            Self::CpuPressure => write!(f, "held by CPU pressure"),
            Self::Memory { per_worker, free } => {
                let (needed, free) = (ByteSize(per_worker), ByteSize(free));
                write!(f, "held by memory: a worker needs {needed}, and {free} is free for them")
            }
            Self::MemoryPressure => write!(f, "held by memory pressure"),
        }
    }
}
