//! Schedules resource samples, and applies the scaling rules to the pools.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bytesize::ByteSize;
use shiftboss_shared::model::{Moment, Name};

use super::event::{Action, PollResult, ResourceSample};
use super::managed_pool::{ManagedPool, Pools};
use crate::config::Plan;
use crate::host::{HostReading, ResourceUsage};
use crate::process::WorkerKey;
use crate::scaling::{self, AvailableCapacity, Observation, PoolAllocation, Reason, WorkerSample};

/// A pool's first job runs for this long before it is sampled.
const FIRST_SAMPLE_DELAY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Autoscaler {
    is_sampling: bool,
    reading: Option<HostReading>,
    sampled_at: Moment,
    /// How long the last sample took, which grows with the number of processes on the host.
    sample_duration: Duration,
    /// The CPU time of each worker that was busy at `sampled_at`.
    cpu_times: HashMap<WorkerKey, Duration>,
    total_cpu_time: Duration,
    /// The cores and bytes in use by the supervisor and its descendants.
    pub(crate) total_usage: (f64, u64),
}

impl Autoscaler {
    /// Returns when the next sample is due.
    pub(super) fn get_deadline(&self, pools: &Pools, now: Moment) -> Option<Moment> {
        let get_pool_deadline = |managed @ ManagedPool { pool, .. }: &ManagedPool| {
            let interval = get_sample_interval(managed, now).max(self.sample_duration * 10);
            let deadline = self.sampled_at + interval;
            if managed.allocation.estimate.is_some() || pool.has_finished_jobs() {
                return deadline;
            }
            let ages = pool.list_running_jobs(now).map(|(.., age)| age);
            let max_age = ages.max().unwrap_or(FIRST_SAMPLE_DELAY);
            deadline.max(Moment(now.0 - max_age.as_micros() as u64) + FIRST_SAMPLE_DELAY)
        };
        pools.values().filter(|_| !self.is_sampling).map(get_pool_deadline).min()
    }

    pub(super) fn plan_sample(&mut self, pools: &Pools, now: Moment) -> Option<Action> {
        self.get_deadline(pools, now).filter(|deadline| *deadline <= now)?;
        self.is_sampling = true;
        let job_ages = pools.iter().flat_map(|(&pool, managed)| {
            let jobs = managed.pool.list_running_jobs(now);
            jobs.map(move |(worker, _, age)| (WorkerKey { pool, worker }, age))
        });
        Some(Action::SampleResources(job_ages.collect()))
    }

    pub(super) fn record_sample(&mut self, sample: ResourceSample, pools: &mut Pools, now: Moment) {
        let is_adaptive = pools.values().any(|pool| pool.plan.bounds.min < pool.plan.bounds.max);
        let elapsed =
            sample.started_at.duration_since(self.sampled_at).max(Duration::from_millis(1));
        let compute_cores = |cpu_time: Duration, previous: Duration| {
            cpu_time.saturating_sub(previous).div_duration_f64(elapsed)
        };
        (self.is_sampling, self.sample_duration) = (false, now.duration_since(sample.started_at));
        for (&pool_id, ManagedPool { pool, resource_model, allocation, .. }) in pools {
            let jobs = pool.list_running_jobs(now).filter(|(.., age)| *age >= self.sample_duration);
            let still_busy: HashSet<_> = jobs.map(|(worker, ..)| worker).collect();
            let usages = sample.workers.iter().filter(|(key, ..)| key.pool == pool_id);
            let workers: Vec<WorkerSample> = usages
                .map(|&(key, job_age, ResourceUsage { cpu_time, runnable, memory })| {
                    pool.record_worker_memory(key.worker, memory);
                    let previous = self.cpu_times.get(&key);
                    let cores = previous.map(|&previous| compute_cores(cpu_time, previous));
                    let has_job_ended = !still_busy.contains(&key.worker);
                    WorkerSample { job_age, has_job_ended, cores, runnable, memory }
                })
                .collect();
            let run_time = pool.compute_load(now).run_time;
            resource_model.record_samples(&workers, run_time, sample.started_at);
            allocation.memory = workers.iter().map(|worker| worker.memory).sum();
            allocation.cores = resource_model.get_used_cores()
                * workers.iter().filter(|worker| worker.job_age.is_some()).count() as f64;
        }
        let busy_workers = sample.workers.iter().filter(|(_, age, _)| age.is_some());
        self.cpu_times = busy_workers.map(|(key, _, usage)| (*key, usage.cpu_time)).collect();
        let ResourceUsage { cpu_time, memory, .. } = sample.total;
        self.total_usage = (compute_cores(cpu_time, self.total_cpu_time), memory);
        (self.total_cpu_time, self.sampled_at) = (cpu_time, sample.started_at);
        if self.reading.replace(sample.reading).is_none() && is_adaptive {
            log_host_capacity(&sample.reading);
        }
    }

    pub(super) fn resize_pools(
        &self,
        plan: &Plan,
        pools: &mut Pools,
        poll: &PollResult,
        now: Moment,
    ) {
        let reading = self.reading.unwrap_or_default();
        let mut allocations = Vec::from_iter(pools.values().map(|managed| managed.allocation));
        for (index, managed) in pools.values_mut().enumerate().filter(|(_, pool)| pool.is_active) {
            let ManagedPool { pool, resource_model, allocation, .. } = managed;
            let load = pool.compute_load(now);
            allocation.estimate = resource_model.estimate_resources(pool.has_finished_jobs());
            allocations[index] = PoolAllocation::default();
            let capacity =
                AvailableCapacity::from_reading(&reading, plan.reserve, allocation, &allocations);
            let scaling::Decision { mut size, reason } = scaling::decide_pool_size(&Observation {
                bounds: managed.plan.bounds,
                load,
                waiting: managed.claims.backlog + load.unstarted,
                has_higher_priority: has_higher_priority_job(managed, poll, now),
                estimate: managed.allocation.estimate,
                capacity,
            });
            size.target = size.target.max(usize::from(managed.is_awaiting_announcement()));
            (managed.allocation.target, managed.scaling_reason) = (size.target, reason);
            allocations[index] = managed.allocation;
            managed.pool.set_size(size);
        }
    }
}

/// The interval is short while the pool grows, and long while it is idle.
fn get_sample_interval(managed: &ManagedPool, now: Moment) -> Duration {
    let is_busy = managed.pool.list_running_jobs(now).next().is_some();
    let has_memory_limit = managed.plan.settings.recycle.memory.is_some();
    Duration::from_millis(match managed.scaling_reason {
        _ if has_memory_limit && is_busy => 20,
        Reason::Measuring | Reason::Backlog { .. } if is_busy => 20,
        Reason::KeepingUp | Reason::Memory { .. } | Reason::MemoryPressure => 100,
        Reason::Cpu { .. } | Reason::CpuPressure | Reason::Maximum { .. } => 250,
        _ if is_busy || has_memory_limit => 1000,
        _ => 15_000,
    })
}

/// Whether the pool's next job in the store precedes all its running jobs in claim order.
fn has_higher_priority_job(managed: &ManagedPool, poll: &PollResult, now: Moment) -> bool {
    let queues = &managed.claims.queues;
    let get_rank = |queue: &Name, priority| {
        let index = queues.iter().position(|other| other == queue);
        (index.filter(|_| !managed.plan.follows_routes), Reverse(priority))
    };
    let ranks =
        queues.iter().filter_map(|queue| Some(get_rank(queue, *poll.top_priorities.get(queue)?)));
    let mut jobs = managed.pool.list_running_jobs(now).map(|(_, job, _)| job);
    ranks.min().is_some_and(|rank| jobs.all(|job| rank < get_rank(&job.queue, job.priority)))
}

fn log_host_capacity(host: &HostReading) {
    let cpu = host.usable_cores.map_or("no CPU reading, so scaling without one".into(), |cores| {
        format!("{} usable cores", (cores * 100.0).round() / 100.0)
    });
    let memory = match host.free_memory.zip(host.total_memory) {
        Some((free, total)) => format!("{} of {} memory free", ByteSize(free), ByteSize(total)),
        None => "no memory reading, so scaling without one".into(),
    };
    tracing::info!("host: {cpu}; {memory}");
}
