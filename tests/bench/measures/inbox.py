"""The admission rate of inbox rows, and the cost of wake-ups to their producers."""

from collections.abc import Iterator
from functools import partial

from harness.bench import Bench
from harness.jobs import build_noop_jobs
from harness.libraries import Library
from harness.report import Floor, Row
from harness.shiftboss import Database, Pool, create_store

from measures.throughput import BACKLOG_SIZE, UNIT, measure_drain_rate

PRODUCER_COUNTS = (4, 32)
PRODUCER_SECONDS = 10


def _measure_admission_rate(bench: Bench, database: Database) -> float:
    with create_store(bench, database) as shiftboss:
        producer = Library.RUST.build_producer_command()
        shiftboss.context.run_process(*producer, shiftboss.database_url, BACKLOG_SIZE, 1)
        shiftboss.enqueued_count = BACKLOG_SIZE
        if database is Database.POSTGRES:
            bench.postgres.vacuum_analyze()
        bench.flush_dirty_pages()
        return BACKLOG_SIZE / shiftboss.drain_backlog(Pool())


def measure_inbox_drain(bench: Bench) -> Iterator[Row]:
    for database in Database:
        trial = partial(_measure_admission_rate, bench, database)
        yield from bench.compare_with_baseline(
            {f"Admitting and draining inbox rows, {database}": trial},
            UNIT,
            Floor("at least", 0.6),
            "plain drain",
            partial(measure_drain_rate, bench, database, build_noop_jobs(BACKLOG_SIZE), Pool()),
        )


def _measure_commit_rate(bench: Bench, producer_count: int, config: str) -> float:
    """The producers are pgbench's clients, so that no library's overhead hides the cost."""
    payload = build_noop_jobs(1).payload
    insert = f"insert into shiftboss_inbox (handler, payload) values ('noop', '{payload}')"
    with (
        create_store(bench, Database.POSTGRES, config) as shiftboss,
        shiftboss.start_supervisor(Pool()),
    ):
        shiftboss.enqueued_count = bench.postgres.run_pgbench(
            insert, producer_count, PRODUCER_SECONDS
        )
    return shiftboss.enqueued_count / PRODUCER_SECONDS


def measure_wakeup_cost(bench: Bench) -> Iterator[Row]:
    for producer_count in PRODUCER_COUNTS:
        trial = partial(_measure_commit_rate, bench, producer_count)
        yield from bench.compare_with_baseline(
            {f"Commit rate of {producer_count} busy producers, PostgreSQL": partial(trial, "")},
            "commits/s",
            Floor("at least", 0.9),
            "`wakeups = false`",
            partial(trial, "wakeups = false"),
        )
