"""Drain throughput of the jobs that may need a start marker: recovered and `at_most_once` jobs."""

import json
import signal
from collections.abc import Iterator
from functools import partial
from statistics import median

from harness.bench import Bench
from harness.jobs import build_noop_jobs
from harness.processes import check_count, wait_until
from harness.report import Floor, Row, build_info_row
from harness.shiftboss import Database, Pool, Shiftboss, create_store

from measures.throughput import UNIT, measure_drain_rate

RECOVERED_JOB_COUNT = 100_000
AT_MOST_ONCE_JOB_COUNT = 20_000
AT_MOST_ONCE_CONFIG = "[handlers.noop]\nat_most_once = true\n"


def _kill_supervisor_with_backlog(shiftboss: Shiftboss) -> None:
    """Claims every job for a worker that never responds, kills the supervisor and recovers it."""
    ready = json.dumps({"type": "ready", "protocol": 1, "slots": shiftboss.enqueued_count})
    pool = Pool(1, 1, program=("--", "sh", "-c", f"echo '{ready}' >&4; cat <&3 >/dev/null"))
    with shiftboss.context.start_process(
        shiftboss.binary, "work", *pool.build_flags(), stop_signal=signal.SIGKILL
    ) as supervisor:
        wait_until(
            "claiming every job",
            lambda: shiftboss.count_jobs("processing") == shiftboss.enqueued_count,
            [supervisor],
            poll_interval=0.1,
        )
    wait_until(
        "recovering the supervisor",
        lambda: json.loads(shiftboss.run_command("recover", "--json"))["instances"] == 1,
        [],
    )
    check_count("recovered jobs", shiftboss.count_jobs("pending"), shiftboss.enqueued_count)


def _measure_recovered_rate(bench: Bench, database: Database) -> float:
    with create_store(bench, database) as shiftboss:
        shiftboss.dispatch_jobs(build_noop_jobs(RECOVERED_JOB_COUNT))
        _kill_supervisor_with_backlog(shiftboss)
        if database is Database.POSTGRES:
            bench.postgres.vacuum_analyze()
        bench.flush_dirty_pages()
        return RECOVERED_JOB_COUNT / shiftboss.drain_backlog(Pool())


def measure_recovered_jobs(bench: Bench) -> Iterator[Row]:
    jobs = build_noop_jobs(RECOVERED_JOB_COUNT)
    for database in Database:
        trial = partial(_measure_recovered_rate, bench, database)
        yield from bench.compare_with_baseline(
            {f"Drain of recovered jobs, {database}": trial},
            UNIT,
            Floor("at least", 0.5),
            "plain",
            partial(measure_drain_rate, bench, database, jobs, Pool()),
        )


def measure_at_most_once_jobs(bench: Bench) -> Iterator[Row]:
    jobs = build_noop_jobs(AT_MOST_ONCE_JOB_COUNT)
    for database in Database:
        name = f"Drain of `at_most_once` jobs, {database}"
        trial = partial(measure_drain_rate, bench, database, jobs, Pool(), AT_MOST_ONCE_CONFIG)
        rate = median(bench.repeat_trial(name, trial))
        yield build_info_row(name, rate, UNIT)
