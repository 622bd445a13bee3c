"""The throughput, statement rate and connection count of 32 supervisors on one database."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple

from harness import servers
from harness.bench import Bench
from harness.jobs import build_noop_jobs, build_timed_jobs
from harness.report import Floor, Row, build_absolute_row, build_info_row, build_ratio_row
from harness.shiftboss import Database, Pool, create_store

from measures.throughput import BACKLOG_SIZE, UNIT, measure_drain_rate

SUPERVISOR_COUNT = 32
IDLE_SECONDS = 5
POSTGRES_FLAGS = ("--max_connections=400", "--shared_preload_libraries=pg_stat_statements")
IDLE, TIMED_JOBS, NO_OPS = "idle", "100 ms jobs", "no-ops"
LOADS = {TIMED_JOBS: build_timed_jobs("sleep", 3000, ms=100), NO_OPS: build_noop_jobs(BACKLOG_SIZE)}


class Usage(NamedTuple):
    seconds: float
    statement_count: int
    connection_count: int


@dataclass(frozen=True)
class Gauges:
    count_connections: Callable[[], int]
    count_statements: Callable[[], int]


def _create_gauges(bench: Bench, database: Database) -> Gauges:
    if database is Database.MARIADB:

        def read_status_variable(name: str) -> int:
            row = bench.mariadb.run_query(f"show global status like '{name}'")
            return int(row.split()[1])

        return Gauges(
            lambda: read_status_variable("Threads_connected") - 1,
            lambda: read_status_variable("Questions"),
        )

    def query_integer(statement: str) -> int:
        with bench.postgres.open_connection() as connection:
            return int(connection.run_query(statement) or 0)

    query_integer("create extension pg_stat_statements")
    count_query = "select count(*) from pg_stat_activity where application_name = 'shiftboss'"
    return Gauges(
        lambda: query_integer(count_query),
        lambda: query_integer("select sum(calls) from pg_stat_statements"),
    )


def _measure_fleet(bench: Bench, database: Database) -> dict[str, Usage]:
    with create_store(bench, database) as shiftboss, ExitStack() as stack:
        gauges = _create_gauges(bench, database)
        command = (shiftboss.binary, "work", "--quiet", *Pool(2, 2).build_flags())
        supervisors = [
            stack.enter_context(shiftboss.context.start_process(*command))
            for _ in range(SUPERVISOR_COUNT)
        ]
        time.sleep(IDLE_SECONDS)

        def measure_usage(run_load: Callable[[], object]) -> Usage:
            initial_statement_count, start_time = gauges.count_statements(), time.monotonic()
            run_load()
            seconds = time.monotonic() - start_time
            statement_count = gauges.count_statements() - initial_statement_count
            return Usage(seconds, statement_count, gauges.count_connections())

        def resume_and_wait() -> None:
            shiftboss.run_command("resume", "default")
            shiftboss.wait_for_completion(supervisors[0])

        usages = {IDLE: measure_usage(lambda: time.sleep(IDLE_SECONDS))}
        for phase, jobs in LOADS.items():
            # The pause excludes the enqueue from the timing, as in a single supervisor's drain.
            shiftboss.run_command("pause", "default")
            shiftboss.dispatch_jobs(jobs)
            if database is Database.POSTGRES:
                bench.postgres.vacuum_analyze()
            bench.flush_dirty_pages()
            usages[phase] = measure_usage(resume_and_wait)
        return usages


def _measure_database(bench: Bench, database: Database) -> Iterator[Row]:
    name, baseline = f"{SUPERVISOR_COUNT} supervisors, {database}", "one supervisor"
    trials: dict[str, Callable[[], Any]] = {
        name: partial(_measure_fleet, bench, database),
        baseline: partial(measure_drain_rate, bench, database, LOADS[NO_OPS], Pool()),
    }
    results = bench.interleave_trials(trials)
    for phase in (IDLE, *LOADS):
        label, usages = f"{name}, {phase}", [run[phase] for run in results[name]]
        seconds, statement_count, connection_count = map(median, zip(*usages))
        if phase == NO_OPS:
            rate, floor = LOADS[phase].count / seconds, Floor("at least", 0.5)
            yield build_ratio_row(label, rate, UNIT, floor, baseline, median(results[baseline]))
        elif phase == TIMED_JOBS:
            job_count = LOADS[phase].count
            yield build_info_row(label, job_count / seconds, UNIT)
            yield build_absolute_row(
                f"{label}: statements per job", statement_count / job_count, "", Floor("at most", 6)
            )
        statement_rate = statement_count / seconds / SUPERVISOR_COUNT
        yield build_info_row(f"{label}: statements", statement_rate, "a second each")
        yield build_info_row(f"{label}: connections", connection_count / SUPERVISOR_COUNT, "each")


def measure_supervisors(bench: Bench) -> Iterator[Row]:
    with ExitStack() as cleanup:
        dedicated_bench = replace(bench, cleanup=cleanup)
        dedicated_bench.postgres = cleanup.enter_context(servers.start_postgres(*POSTGRES_FLAGS))
        for database in (Database.POSTGRES, Database.MARIADB):
            yield from _measure_database(dedicated_bench, database)
