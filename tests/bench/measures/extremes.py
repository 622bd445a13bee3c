"""Extreme workloads on every database, each at its full size and at a tenth of it."""

import json
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median
from urllib.request import Request, urlopen

from harness.bench import Bench
from harness.jobs import build_noop_jobs
from harness.processes import check_count, wait_until
from harness.report import Floor, Row, build_info_row
from harness.shiftboss import Database, Pool, Shiftboss, create_store, get_driver_path

from measures.http_api import start_server

Job = dict[str, object]
PER_KEY_LIMIT_CONFIG = (
    '[limits.each]\nconcurrency = 1\nper_key = true\n[handlers.noop]\nlimit = "each"\n'
)


@dataclass(frozen=True)
class Workload:
    size: int
    build_jobs: Callable[[int], list[Job]] = lambda size: []
    build_config: Callable[[int], str] = lambda size: ""
    build_pool: Callable[[int], Pool] = lambda size: Pool()


def _build_interleaved_jobs(field: str, get_value: Callable[[int], object], size: int) -> list[Job]:
    """Returns 100 jobs for each of `size` values of `field`, in round-robin order."""
    return [{"handler": "noop", field: get_value(index % size)} for index in range(100 * size)]


def _build_sleep_jobs(durations_ms: list[int]) -> list[Job]:
    return [{"handler": "sleep", "payload": {"ms": ms}} for ms in durations_ms]


WORKLOADS = {
    "payloads of 1 MiB": Workload(
        200, lambda size: [{"handler": "noop", "payload": "x" * 2**20}] * size
    ),
    "queues": Workload(
        500,
        partial(_build_interleaved_jobs, "queue", "q{}".format),
        lambda size: f"[pools.all]\nqueues = {json.dumps([f'q{index}' for index in range(size)])}",
    ),
    "priorities": Workload(1000, partial(_build_interleaved_jobs, "priority", int)),
    "limit keys": Workload(
        100_000,
        lambda size: [{"handler": "noop", "key": str(index)} for index in range(size)],
        lambda size: PER_KEY_LIMIT_CONFIG,
    ),
    "workers": Workload(
        256,
        lambda size: _build_sleep_jobs([50] * 10 * size),
        build_pool=lambda size: Pool(size, size),
    ),
    "jobs of mixed lengths": Workload(
        20_000,
        lambda size: _build_sleep_jobs(random.Random(1).choices([0, 5, 200], [980, 19, 1], k=size)),
    ),
}


def _enqueue_over_http(shiftboss: Shiftboss, jobs: list[Job]) -> None:
    batch_size = 20 if len(json.dumps(jobs[0])) > 1000 else 50_000
    with start_server(shiftboss) as (address, token):
        for offset in range(0, len(jobs), batch_size):
            body = json.dumps({"jobs": jobs[offset : offset + batch_size]}).encode()
            headers = {"Authorization": f"Bearer {token}"}
            urlopen(Request(f"http://{address}/v1/jobs/bulk", body, headers)).close()
    shiftboss.enqueued_count += len(jobs)


def _time_workload(bench: Bench, database: Database, workload: Workload, size: int) -> float:
    """Returns the seconds to enqueue `workload` through the HTTP API and drain it."""
    with create_store(bench, database, workload.build_config(size)) as shiftboss:
        jobs, start_time = workload.build_jobs(size), time.monotonic()
        _enqueue_over_http(shiftboss, jobs)
        return time.monotonic() - start_time + shiftboss.drain_backlog(workload.build_pool(size))


def _time_schedules(bench: Bench, database: Database, size: int) -> float:
    """Returns the seconds to declare, tick, list and drain `size` schedules."""
    section = '[schedules.s{}]\nhandler = "noop"\nevery = "1s"\nend = "2100-01-01"\n'
    with create_store(bench, database, "".join(map(section.format, range(size)))) as shiftboss:
        seconds = shiftboss.time_command("schedule", "run")
        time.sleep(1)
        seconds += shiftboss.time_command("schedule", "run")
        seconds += shiftboss.time_command("schedule", "list")
        shiftboss.enqueued_count = size
        return seconds + shiftboss.drain_backlog(Pool())


def measure_workloads(database: Database, bench: Bench) -> Iterator[Row]:
    trials = {
        name: (workload.size, partial(_time_workload, bench, database, workload))
        for name, workload in WORKLOADS.items()
    }
    trials["schedules"] = (10_000, partial(_time_schedules, bench, database))
    for name, (size, time_trial) in trials.items():
        full_size_trial = {f"{size:,} {name}, {database}": partial(time_trial, size)}
        yield from bench.compare_with_baseline(
            full_size_trial, "s", Floor("at most", 15), "a tenth", partial(time_trial, size // 10)
        )


def _drain_through_proxy(bench: Bench, database: Database) -> float:
    with create_store(bench, database) as shiftboss:
        shiftboss.dispatch_jobs(build_noop_jobs(100_000))
        address = re.findall(r"127\.0\.0\.1:\d+", shiftboss.database_url)[0]
        with shiftboss.context.start_process(get_driver_path(), "delay", address, 2) as proxy:
            wait_until("listening", lambda: bool(proxy.stderr.read_text()), [proxy])
            url = shiftboss.database_url.replace(address, proxy.stderr.read_text().strip())
            seconds = shiftboss.time_command("flush", "--database", url, *Pool().build_flags())
        check_count("completed jobs", shiftboss.count_jobs("completed"), shiftboss.enqueued_count)
        return shiftboss.enqueued_count / seconds


def measure_network_latency(bench: Bench) -> Iterator[Row]:
    for database in (Database.POSTGRES, Database.MARIADB):
        name = f"Drain, {database} 2 ms away"
        values = bench.repeat_trial(name, partial(_drain_through_proxy, bench, database))
        yield build_info_row(name, median(values), "jobs/s")
