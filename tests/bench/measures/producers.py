"""Enqueue latency and throughput of each library and the CLI, on every database."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from harness.bench import Bench
from harness.jobs import build_noop_jobs
from harness.libraries import Library
from harness.processes import Argument
from harness.report import Row, build_info_row
from harness.shiftboss import Database, Pool, create_store

SINGLE_JOB_COUNT = 300
BULK_JOB_COUNT = 100_000


def _measure_library(
    bench: Bench, database: Database, program: tuple[Argument, ...]
) -> tuple[float, float, float]:
    """Returns the ms per single job, the bulk enqueue rate, and the admit-and-drain rate."""
    with create_store(bench, database) as shiftboss:
        single_seconds = float(
            shiftboss.context.run_process(*program, shiftboss.database_url, 1, SINGLE_JOB_COUNT)
        )
        bulk_seconds = float(
            shiftboss.context.run_process(*program, shiftboss.database_url, BULK_JOB_COUNT, 1)
        )
        shiftboss.enqueued_count = SINGLE_JOB_COUNT + BULK_JOB_COUNT
        return (
            1000 * single_seconds / SINGLE_JOB_COUNT,
            BULK_JOB_COUNT / bulk_seconds,
            shiftboss.enqueued_count / shiftboss.drain_backlog(Pool()),
        )


def _measure_cli(bench: Bench, database: Database) -> tuple[float, float]:
    with create_store(bench, database) as shiftboss:
        single_seconds = median(shiftboss.time_command("dispatch", "noop") for _ in range(20))
        file = build_noop_jobs(BULK_JOB_COUNT).write_file(shiftboss.context.path)
        bulk_seconds = shiftboss.time_command("dispatch", "noop", "--from", file)
        return 1000 * single_seconds, BULK_JOB_COUNT / bulk_seconds


def measure_producers(bench: Bench) -> Iterator[Row]:
    libraries = (Library.RUST, Library.PYTHON, Library.NODE, Library.PHP)
    metrics = (("one job", "ms"), ("in bulk", "jobs/s"), ("admit and drain", "jobs/s"))
    for database in Database:
        trials: dict[str, Callable[[], tuple[float, ...]]] = {
            library: partial(_measure_library, bench, database, library.build_producer_command())
            for library in libraries
        }
        trials["`dispatch`"] = partial(_measure_cli, bench, database)
        for name, runs in bench.interleave_trials(trials).items():
            for (metric, unit), values in zip(metrics, zip(*runs)):
                yield build_info_row(f"{name}, {database}: {metric}", median(values), unit)
