"""The latency from an enqueue, or from a worker's death, to the job's start."""

import os
import signal
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from harness import stream
from harness.bench import Bench
from harness.jobs import build_timed_jobs
from harness.libraries import Library
from harness.report import Floor, Row, build_absolute_row, build_info_row
from harness.shiftboss import NOTIFYING_DATABASES, Database, Pool, create_store
from peers import graphile


def measure_pickup(bench: Bench) -> Iterator[Row]:
    def measure_p50_ms(database: Database) -> float:
        return stream.measure_pickup(partial(Library.DISPATCH.start_stream, bench, database)).p50_ms

    start_peer = partial(graphile.CRATE.start_stream, bench, graphile.CRATE_DRAIN)
    yield from bench.compare_with_peer(
        {
            f"Pickup p50, `dispatch`, {database}": partial(measure_p50_ms, database)
            for database in NOTIFYING_DATABASES
        },
        "ms",
        Floor("at most", 0.65),
        f"{graphile.CRATE.name}, tuned for draining",
        lambda: stream.measure_pickup(start_peer).p50_ms,
    )
    name = "Pickup p50, `dispatch`, MariaDB"
    values = bench.repeat_trial(name, partial(measure_p50_ms, Database.MARIADB))
    yield build_info_row(name, median(values), "ms")


def _measure_restart_ms(bench: Bench, database: Database) -> float:
    with (
        create_store(bench, database) as shiftboss,
        shiftboss.start_supervisor(Pool()) as supervisor,
    ):
        shiftboss.dispatch_jobs(build_timed_jobs("sleep", 1, ms=500))
        first_start = shiftboss.execution_log.wait_for_entries("start", 1, supervisor)[0]
        kill_time = time.monotonic()
        os.kill(first_start.pid, signal.SIGKILL)
        second_start = shiftboss.execution_log.wait_for_entries("start", 2, supervisor)[1]
    return (second_start.seconds - kill_time) * 1000


def measure_worker_kill(bench: Bench) -> Iterator[Row]:
    for database in NOTIFYING_DATABASES:
        name = f"Killed worker's job running again, {database}"
        values = bench.repeat_trial(name, partial(_measure_restart_ms, bench, database))
        yield build_absolute_row(name, median(values), "ms", Floor("at most", 100))
