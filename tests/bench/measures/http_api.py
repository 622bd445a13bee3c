"""HTTP API throughput for single jobs, and the latency of each dashboard page."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from urllib.request import Request, urlopen

from harness.bench import Bench
from harness.processes import check_count, wait_until
from harness.report import Floor, Row, build_absolute_row, build_info_row
from harness.shiftboss import Database, Shiftboss, create_store, get_driver_path

from measures.throughput import measure_bare_insert_rate

CLIENT_COUNT, DURATION_SECONDS = 64, 5
PAGES = {
    "overview": "queues instances throughput history metrics workflows?status=waiting_for_signal",
    "pools": "instances history",
    "queues": "queues",
    "jobs": "jobs",
    "job search": "jobs?status=completed&handler=noop&queue=default",
    "job": "jobs/2500000",
    "dead letters": "dlq/summary dlq",
    "schedules": "schedules",
    "workflows": "workflows",
    "Prometheus": "../metrics",
}


@contextmanager
def start_server(shiftboss: Shiftboss) -> Iterator[tuple[str, str]]:
    """Starts `shiftboss serve`, and yields its address and an admin token."""
    token = shiftboss.run_command("token", "add", "bench", "--role=admin").strip()
    with shiftboss.context.start_process(shiftboss.binary, "serve", "--port=0") as process:
        find_addresses = partial(re.findall, r"http://(\S+)/\n")
        wait_until("listening", lambda: bool(find_addresses(process.stderr.read_text())), [process])
        yield find_addresses(process.stderr.read_text())[0], token


def _measure_post_rate(bench: Bench, database: Database) -> float:
    with create_store(bench, database) as shiftboss, start_server(shiftboss) as (address, token):
        output = shiftboss.context.run_process(
            get_driver_path(), "post", address, token, CLIENT_COUNT, DURATION_SECONDS * 1000
        )
        accepted, seconds = output.split()
        check_count("stored jobs", shiftboss.count_jobs("pending"), int(accepted))
    return int(accepted) / float(seconds)


def measure_http_enqueue(bench: Bench) -> Iterator[Row]:
    name = f"Single jobs over HTTP from {CLIENT_COUNT} connections"
    trials = {f"{name}, PostgreSQL": partial(_measure_post_rate, bench, Database.POSTGRES)}
    peer_trial = partial(measure_bare_insert_rate, bench, CLIENT_COUNT, DURATION_SECONDS)
    yield from bench.compare_with_peer(
        trials, "jobs/s", Floor("at least", 1), "pgbench", peer_trial
    )
    for database in (Database.SQLITE, Database.MARIADB):
        values = bench.repeat_trial(
            f"{name}, {database}", partial(_measure_post_rate, bench, database)
        )
        yield build_info_row(f"{name}, {database}", median(values), "jobs/s")


def measure_dashboard_pages(bench: Bench, shiftboss: Shiftboss, database: Database) -> Row:
    """Sends each page's requests sequentially, whereas a browser sends them concurrently."""
    with start_server(shiftboss) as (address, token):

        def time_requests(paths: str) -> float:
            start_time, headers = time.monotonic(), {"Authorization": f"Bearer {token}"}
            for path in paths.split():
                url = f"http://{address}/v1/{path}".replace("v1/../", "")
                with urlopen(Request(url, headers=headers)) as response:
                    response.read()
            return time.monotonic() - start_time

        trials = {page: partial(time_requests, paths) for page, paths in PAGES.items()}
        times = {
            page: median(durations) for page, durations in bench.interleave_trials(trials).items()
        }
    slowest = max(times, key=times.__getitem__)
    name = f"Slowest of {len(PAGES)} pages at 5M jobs, {database} ({slowest})"
    return build_absolute_row(name, times[slowest] * 1000, "ms", Floor("at most", 100))
