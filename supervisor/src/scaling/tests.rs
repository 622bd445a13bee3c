//! Tests the scaling policy in virtual time, on a model of a pool and its host.

use shiftboss_shared::model::Moment;

use super::*;
use crate::host::HostReading;

const MIB: u64 = 1 << 20;
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
struct Scenario {
    bounds: Bounds,
    jobs: usize,
    /// A job's duration without CPU contention.
    seconds: f64,
    cores_per_job: f64,
    memory_per_job: u64,
    boot: Duration,
    host: HostReading,
}

const IO_BOUND: Scenario = Scenario {
    bounds: Bounds { min: 1, max: 32 },
    jobs: 2000,
    seconds: 0.1,
    cores_per_job: 0.0,
    memory_per_job: MIB,
    boot: TICK,
    host: HostReading {
        usable_cores: Some(4.0),
        idle_cores: Some(4.0),
        cpu_pressure: false,
        free_memory: Some(1024 * MIB),
        total_memory: Some(0),
        memory_pressure: false,
    },
};
const CPU_BOUND: Scenario = Scenario { cores_per_job: 1.0, jobs: 400, ..IO_BOUND };

#[derive(Default)]
struct Outcome {
    max_workers: usize,
    max_busy: usize,
    seconds: f64,
    seconds_to_max: f64,
    /// The scaling reason when half of the backlog remains.
    reason: String,
}

/// Drains the backlog, starting with `bounds.min` workers.
fn drain_backlog(scenario: Scenario) -> Outcome {
    let Scenario { bounds, jobs, seconds, cores_per_job, memory_per_job, boot, host } = scenario;
    let (mut waiting, mut now, mut model) = (jobs, Moment(1), ResourceModel::default());
    // Each worker's ready time, and each running job's remaining work and start time.
    let (mut workers, mut running) = (vec![now; bounds.min], Vec::<(f64, Moment)>::new());
    let (mut run_time, mut max_busy) = (None, bounds.max);
    let mut outcome = Outcome::default();
    while waiting + running.len() > 0 {
        let ready = workers.iter().filter(|&&ready| ready <= now).count();
        while waiting > 0 && running.len() < ready.min(max_busy) {
            running.push((seconds, now));
            waiting -= 1;
        }
        now = now + TICK;
        outcome.seconds += TICK.as_secs_f64();
        assert!(outcome.seconds < 600.0, "the backlog is not draining");
        let idle = host.idle_cores.unwrap_or(4.0).max(0.2);
        let speed = (idle / (cores_per_job * running.len() as f64)).min(1.0);

        let build_sample = |&(_, started): &(f64, Moment)| WorkerSample {
            job_age: Some(now.duration_since(started)),
            has_job_ended: false,
            cores: Some(cores_per_job * speed),
            runnable: cores_per_job as usize,
            memory: memory_per_job,
        };
        model.record_samples(&running.iter().map(build_sample).collect::<Vec<_>>(), run_time, now);
        outcome.max_busy = outcome.max_busy.max(running.len());
        running.retain_mut(|(remaining, started)| {
            *remaining -= TICK.as_secs_f64() * speed;
            if *remaining <= 1e-9 {
                run_time = Some(
                    now.duration_since(*started).min(Duration::from_secs_f64(seconds / speed)),
                );
            }
            *remaining > 1e-9
        });

        let load = PoolLoad {
            workers: workers.len(),
            booting: workers.len() - ready,
            busy: running.len(),
            free_slots: ready - running.len(),
            slots_per_worker: 1,
            run_time,
            min_job_age: running
                .iter()
                .map(|(_, started)| now.duration_since(*started))
                .min()
                .unwrap_or_default(),
            boot_time: Some(boot),
            ..PoolLoad::default()
        };
        // The readings in `host` exclude the pool's own use.
        let capacity = AvailableCapacity::from_reading(
            &host,
            Reserve::default(),
            &PoolAllocation::default(),
            &[],
        );
        let estimate = model.estimate_resources(run_time.is_some());
        let decision = decide_pool_size(&Observation {
            bounds,
            load,
            waiting,
            has_higher_priority: false,
            estimate,
            capacity,
        });
        if decision.size.target > outcome.max_workers {
            (outcome.max_workers, outcome.seconds_to_max) = (decision.size.target, outcome.seconds);
        }
        if waiting >= jobs / 2 {
            outcome.reason = decision.reason.to_string();
        }
        workers.resize(outcome.max_workers, now + boot);
        max_busy = decision.size.max_busy;
    }
    outcome
}

#[test]
fn scales_io_bound_jobs_to_max_workers_quickly() {
    let outcome = drain_backlog(IO_BOUND);
    assert_eq!(outcome.max_workers, 32);
    assert!(outcome.seconds_to_max < 0.2 && outcome.reason.starts_with("at max_workers"));
}

#[test]
fn limits_cpu_bound_jobs_to_core_count_without_slowdown() {
    let outcome = drain_backlog(CPU_BOUND);
    assert_eq!(outcome.max_workers, 5);
    assert!(outcome.reason.starts_with("held by CPU"));
    let fixed = drain_backlog(Scenario { bounds: Bounds { min: 4, max: 4 }, ..CPU_BOUND });
    assert!(outcome.seconds < fixed.seconds * 1.05);
}

#[test]
fn limits_only_cpu_bound_jobs_under_external_load() {
    let host = HostReading { idle_cores: Some(1.0), ..IO_BOUND.host };
    assert_eq!(drain_backlog(Scenario { host, ..CPU_BOUND }).max_workers, 2);
    assert_eq!(drain_backlog(Scenario { host, ..IO_BOUND }).max_workers, 32);
}

#[test]
fn stops_growth_but_runs_jobs_under_cpu_pressure() {
    let host = HostReading { cpu_pressure: true, ..IO_BOUND.host };
    let outcome = drain_backlog(Scenario { host, bounds: Bounds { min: 0, max: 32 }, ..CPU_BOUND });
    assert_eq!((outcome.max_workers, &*outcome.reason), (1, "held by CPU pressure"));
    assert_eq!(drain_backlog(Scenario { host, ..IO_BOUND }).max_workers, 32);
}

#[test]
fn keeps_one_worker_on_fractional_core() {
    let host = HostReading { usable_cores: Some(0.5), idle_cores: Some(0.0), ..IO_BOUND.host };
    let scenario = Scenario { host, bounds: Bounds { min: 0, max: 8 }, ..CPU_BOUND };
    assert_eq!(drain_backlog(scenario).max_workers, 1);
}

#[test]
fn limits_running_jobs_to_free_memory() {
    let large = Scenario { memory_per_job: 300 * MIB, jobs: 60, ..IO_BOUND };
    let outcome = drain_backlog(large);
    assert_eq!(outcome.max_busy, 3);
    assert!(outcome.reason.starts_with("held by memory"));
    assert_eq!(drain_backlog(Scenario { memory_per_job: 4096 * MIB, ..large }).max_busy, 1);
}

#[test]
fn adds_no_worker_if_backlog_drains_within_boot_time() {
    let short_jobs =
        Scenario { jobs: 300, seconds: 0.001, boot: Duration::from_secs(1), ..IO_BOUND };
    assert_eq!(drain_backlog(short_jobs).max_workers, 1);
}

#[test]
fn scales_by_backlog_without_host_readings() {
    assert_eq!(
        drain_backlog(Scenario { host: HostReading::default(), ..CPU_BOUND }).max_workers,
        32
    );
}

fn build_busy_observation(workers: usize) -> Observation {
    let run_time = Some(Duration::from_secs(1));
    Observation {
        bounds: IO_BOUND.bounds,
        load: PoolLoad {
            workers,
            busy: workers,
            slots_per_worker: 1,
            run_time,
            ..PoolLoad::default()
        },
        waiting: 100,
        has_higher_priority: false,
        estimate: Some(ResourceEstimate {
            cores: 1.0,
            memory: MIB,
            sampled_workers: workers,
            is_reliable: true,
        }),
        capacity: AvailableCapacity::from_reading(
            &IO_BOUND.host,
            Reserve::default(),
            &PoolAllocation::default(),
            &[],
        ),
    }
}

#[test]
fn exceeds_cpu_limit_for_higher_priority_job() {
    assert_eq!(decide_pool_size(&build_busy_observation(5)).size.target, 5);
    assert_eq!(
        decide_pool_size(&Observation { has_higher_priority: true, ..build_busy_observation(5) })
            .size
            .target,
        6
    );
}

#[test]
fn shrinks_pool_under_memory_pressure() {
    let mut observation = build_busy_observation(4);
    observation.capacity.memory_pressure = true;
    assert_eq!(
        decide_pool_size(&observation).size,
        PoolSize { target: 3, max_busy: 3, shed: true }
    );
}

#[test]
fn subtracts_reserve_and_other_pools_targets_from_capacity() {
    let estimate = Some(ResourceEstimate {
        cores: 1.0,
        memory: 100 * MIB,
        sampled_workers: 1,
        is_reliable: true,
    });
    let growing = PoolAllocation { cores: 0.0, memory: 0, target: 2, estimate };
    let reserve = Reserve { cores: 0.5, memory: Some(24 * MIB) };
    let capacity = AvailableCapacity::from_reading(
        &IO_BOUND.host,
        reserve,
        &PoolAllocation::default(),
        &[growing],
    );
    assert_eq!((capacity.free_cores, capacity.free_memory), (Some(1.5), Some(800 * MIB)));
}
