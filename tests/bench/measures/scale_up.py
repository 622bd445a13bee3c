"""The speed and extent of a pool's scale-up after one backlog is enqueued."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

from harness import procfs
from harness.bench import Bench
from harness.jobs import Jobs, build_noop_jobs, build_timed_jobs
from harness.report import Floor, Row, build_absolute_row, build_ratio_row
from harness.shiftboss import Pool, create_store
from harness.timeline import record_timeline
from peers import celery_redis

ELASTIC_POOL = Pool(1, 32)


@dataclass(frozen=True)
class BacklogResult:
    seconds: float
    """From the dispatch to the end of the last job."""
    seconds_to_full_pool: float
    peak_pool_size: int
    peak_concurrency: int


def _run_backlog(bench: Bench, pool: Pool, jobs: Jobs, config: str = "") -> BacklogResult:
    with (
        create_store(bench, config=config) as shiftboss,
        shiftboss.start_supervisor(pool) as supervisor,
    ):
        with record_timeline(supervisor) as timeline:
            start_time = shiftboss.dispatch_jobs(jobs)
            end_time = shiftboss.wait_for_last_end(supervisor)
        return BacklogResult(
            seconds=end_time - start_time,
            seconds_to_full_pool=timeline.find_first_time_at_pool_size(pool.max_workers)
            - start_time,
            peak_pool_size=max(timeline.list_pool_sizes()),
            peak_concurrency=max(
                count for _, count in shiftboss.execution_log.list_running_counts()
            ),
        )


def measure_burst(bench: Bench) -> Iterator[Row]:
    pool, jobs, ideal_seconds = Pool(1, 8), build_timed_jobs("sleep", 400, ms=100), 5.0

    def measure_overhead_ms() -> float:
        return (_run_backlog(bench, pool, jobs).seconds - ideal_seconds) * 1000

    return bench.compare_with_peer(
        {"Burst, pool 1 to 8: time over the ideal 5 s": measure_overhead_ms},
        "ms",
        Floor("at most", 0.5),
        celery_redis.NAME,
        lambda: (celery_redis.time_burst(pool, jobs) - ideal_seconds) * 1000,
    )


def measure_sleeping_jobs(bench: Bench) -> Iterator[Row]:
    name = "Sleeping jobs: time to 32 workers"
    runs = bench.repeat_trial(
        name, partial(_run_backlog, bench, ELASTIC_POOL, build_timed_jobs("sleep", 1000, ms=100))
    )
    seconds = median(run.seconds_to_full_pool for run in runs)
    yield build_absolute_row(name, seconds, "s", Floor("at most", 1))


def measure_cpu_bound_jobs(bench: Bench) -> Iterator[Row]:
    name, cores = "CPU-burning jobs", procfs.count_usable_cores()
    jobs = build_timed_jobs("burn", 80 * cores, ms=50)
    fixed_pools = {f"fixed pool of {size}": Pool(size, size) for size in (cores, 2 * cores)}
    pools = {name: ELASTIC_POOL, **fixed_pools}
    runs = bench.interleave_trials(
        {pool_name: partial(_run_backlog, bench, pool, jobs) for pool_name, pool in pools.items()}
    )
    peak = max(run.peak_pool_size for run in runs[name])
    yield build_absolute_row(f"{name}: largest pool", peak, "", Floor("at most", 2 * cores))
    seconds = {pool_name: median(run.seconds for run in runs[pool_name]) for pool_name in runs}
    fastest_name, floor = (min(fixed_pools, key=seconds.__getitem__), Floor("at most", 1.05))
    yield build_ratio_row(
        f"{name}: time", seconds[name], "s", floor, fastest_name, seconds[fastest_name]
    )


def _count_spawns_for_noops(bench: Bench) -> int:
    pool = Pool(1, 32, boot_ms=1000)
    with create_store(bench) as shiftboss, shiftboss.start_supervisor(pool) as supervisor:
        with record_timeline(supervisor) as timeline:
            shiftboss.dispatch_jobs(build_noop_jobs(300))
            shiftboss.wait_for_completion(supervisor)
            # Also counts workers that are spawned after the backlog has drained.
            time.sleep(pool.boot_ms / 1000)
        return timeline.count_spawns()


def measure_slow_boot(bench: Bench) -> Iterator[Row]:
    name = "300 no-op jobs, 1 s boot: workers added"
    spawns = bench.repeat_trial(name, partial(_count_spawns_for_noops, bench))
    yield build_absolute_row(name, max(spawns), "", Floor("at most", 0))


def measure_memory_bound_jobs(bench: Bench) -> Iterator[Row]:
    capacity_mib, job_mib = 1024, 300
    name = f"Jobs of {job_mib} MiB in 1 GiB: most at once"

    def measure_peak_concurrency() -> int:
        config = f'reserve_memory = "{procfs.read_available_mib() - capacity_mib:.0f}MiB"\n'
        jobs = build_timed_jobs("allocate", 15, mib=job_mib, ms=400)
        return _run_backlog(bench, ELASTIC_POOL, jobs, config).peak_concurrency

    peak = max(bench.repeat_trial(name, measure_peak_concurrency))
    yield build_absolute_row(name, peak, "", Floor("at most", capacity_mib // job_mib))
