"""Pool behaviour over time. Measures that are longer than the idle grace run only once."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from statistics import mean

from harness.bench import Bench
from harness.jobs import build_timed_jobs
from harness.processes import BenchError
from harness.report import Floor, Row, build_absolute_row, build_ratio_row
from harness.shiftboss import IDLE_GRACE_SECONDS, Pool, create_store
from harness.timeline import record_timeline


def _sleep_until(deadline: float) -> None:
    time.sleep(max(0, deadline - time.monotonic()))


def measure_steady_load(bench: Bench) -> Iterator[Row]:
    required_workers, job_ms = 6, 300
    interval = job_ms / 1000 / required_workers
    # The duration needed to retire excess workers, and then to detect an incorrect scale-down.
    phase_seconds = IDLE_GRACE_SECONDS + 3
    with (
        create_store(bench) as shiftboss,
        shiftboss.start_supervisor(Pool(1, 32)) as supervisor,
        record_timeline(supervisor) as timeline,
    ):
        start_time = time.monotonic()
        for index in range(round(2 * phase_seconds / interval)):
            _sleep_until(start_time + index * interval)
            shiftboss.dispatch_jobs(build_timed_jobs("sleep", 1, ms=job_ms))
    warm_timeline = timeline.slice_samples_from(start_time + phase_seconds)
    name = f"Steady load for {required_workers} workers"
    sizes = warm_timeline.list_pool_sizes()
    size_range = max(sizes) - min(sizes)
    yield build_absolute_row(
        f"{name}: mean size",
        warm_timeline.compute_mean_pool_size(),
        "",
        Floor("at most", 1.5 * required_workers),
    )
    yield build_absolute_row(f"{name}: largest less smallest", size_range, "", Floor("at most", 2))
    yield build_absolute_row(
        f"{name}: spawns once warm", warm_timeline.count_spawns(), "", Floor("at most", 2)
    )


def _run_bursts(bench: Bench, pool: Pool, count: int, period: float) -> tuple[float, float]:
    """Returns the mean job wait in seconds, and the mean pool size."""
    jobs = build_timed_jobs("sleep", 480, ms=100)
    waits: list[float] = []
    with (
        create_store(bench) as shiftboss,
        shiftboss.start_supervisor(pool) as supervisor,
        record_timeline(supervisor) as timeline,
    ):
        for _ in range(count):
            start_time = shiftboss.dispatch_jobs(jobs)
            shiftboss.wait_for_last_end(supervisor)
            starts = shiftboss.execution_log.read_entries("start")[-jobs.count :]
            waits += [start.seconds - start_time for start in starts]
            _sleep_until(start_time + period)
    return mean(waits), timeline.compute_mean_pool_size()


def measure_periodic_bursts(bench: Bench) -> Iterator[Row]:
    name, max_workers, count, period = "Bursts and lulls", 16, 2, 3 * IDLE_GRACE_SECONDS
    wait, size = _run_bursts(bench, Pool(1, max_workers), count, period)
    # `period` is 0, because idle time does not affect a fixed pool.
    fixed_wait, fixed_size = _run_bursts(bench, Pool(max_workers, max_workers), count, period=0)
    fixed_name, seconds = f"fixed pool of {max_workers}", count * period
    floor = Floor("at most", 1.1)
    yield build_ratio_row(f"{name}: mean wait", wait, "s", floor, fixed_name, fixed_wait)
    worker_seconds, fixed_worker_seconds = size * seconds, fixed_size * seconds
    floor = Floor("at most", 0.5)
    yield build_ratio_row(
        f"{name}: worker-seconds", worker_seconds, "", floor, fixed_name, fixed_worker_seconds
    )


def _run_reload(bench: Bench, pool: Pool) -> tuple[int, float]:
    """Returns the restarted job count, and the longest interval in ms with no running job."""
    jobs = build_timed_jobs("sleep", 160, ms=100)
    with create_store(bench) as shiftboss, shiftboss.start_supervisor(pool) as supervisor:
        shiftboss.dispatch_jobs(jobs)
        early_starts = shiftboss.execution_log.wait_for_entries(
            "start", jobs.count // 4, supervisor
        )
        shiftboss.run_command("reload")
        shiftboss.wait_for_last_end(supervisor)
        starts = shiftboss.execution_log.read_entries("start")
        if starts[-1].pid in {start.pid for start in early_starts}:
            raise BenchError("a worker from before the reload ran the last job")
        intervals = pairwise(shiftboss.execution_log.list_running_counts())
    pauses = (end - start for (start, running), (end, _) in intervals if running == 0)
    return len(starts) - jobs.count, max(pauses, default=0) * 1000


def measure_reload(bench: Bench) -> Iterator[Row]:
    name, pool = "Reload under load", Pool(boot_ms=500)
    restarts, pauses = zip(*bench.repeat_trial(name, partial(_run_reload, bench, pool)))
    boot_floor = Floor("at most", pool.boot_ms)
    yield build_absolute_row(f"{name}: jobs interrupted", max(restarts), "", Floor("at most", 0))
    yield build_absolute_row(f"{name}: longest pause", max(pauses), "ms", boot_floor)
