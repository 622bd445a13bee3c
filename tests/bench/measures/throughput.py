"""Drain and enqueue throughput, in jobs per second."""

from collections.abc import Iterator
from functools import partial

from harness.bench import Bench
from harness.jobs import SMALL_BYTES, Jobs, build_noop_jobs
from harness.processes import ProcessContext, check_count
from harness.report import Floor, Row
from harness.servers import create_temp_directory
from harness.shiftboss import NOTIFYING_DATABASES, TRUE_HANDLER_CONFIG, Database, Pool, create_store
from peers import graphile, huey_sqlite

BACKLOG_SIZE = 300_000
# huey's throughput is independent of the backlog size, and `BACKLOG_SIZE` would take a minute.
HUEY_BACKLOG_SIZE = 50_000
COMMAND_COUNT = 3000
UNIT = "jobs/s"


def measure_drain_rate(
    bench: Bench, database: Database, jobs: Jobs, pool: Pool, config: str = ""
) -> float:
    with create_store(
        bench, database, TRUE_HANDLER_CONFIG if pool.is_built_in else config
    ) as shiftboss:
        shiftboss.dispatch_jobs(jobs)
        if database is Database.POSTGRES:
            bench.postgres.vacuum_analyze()
        bench.flush_dirty_pages()
        return jobs.count / shiftboss.drain_backlog(pool)


def measure_drain_postgres(bench: Bench) -> Iterator[Row]:
    for label, size in (("20 B", SMALL_BYTES), ("1 KB", 1024)):
        jobs = build_noop_jobs(BACKLOG_SIZE, size)
        trial = partial(measure_drain_rate, bench, Database.POSTGRES, jobs, Pool())
        yield from bench.compare_with_peer(
            {f"Drain, PostgreSQL, {label}": trial},
            UNIT,
            Floor("at least", 3),
            graphile.CRATE.name,
            partial(graphile.measure_drain_rate, bench, graphile.CRATE, graphile.CRATE_DRAIN, jobs),
        )


def measure_drain_sqlite(bench: Bench) -> Iterator[Row]:
    trial = partial(
        measure_drain_rate, bench, Database.SQLITE, build_noop_jobs(BACKLOG_SIZE), Pool()
    )
    return bench.compare_with_peer(
        {"Drain, SQLite, 20 B": trial},
        UNIT,
        Floor("at least", 10),
        huey_sqlite.NAME,
        partial(huey_sqlite.measure_drain_rate, bench, build_noop_jobs(HUEY_BACKLOG_SIZE)),
    )


def measure_drain_mariadb(bench: Bench) -> Iterator[Row]:
    def measure_rate(database: Database) -> float:
        return measure_drain_rate(bench, database, build_noop_jobs(BACKLOG_SIZE), Pool())

    trials = {"Drain, MariaDB, 20 B": partial(measure_rate, Database.MARIADB)}
    baseline = partial(measure_rate, Database.POSTGRES)
    return bench.compare_with_baseline(
        trials, UNIT, Floor("at least", 0.5), "on PostgreSQL", baseline
    )


def _measure_xargs_rate(bench: Bench, jobs: Jobs) -> float:
    with create_temp_directory() as path:
        lines = jobs.write_file(path)
        bench.flush_dirty_pages()
        command = ("xargs", "-P4", "-n1", "-d\\n", "-a", lines, "true")
        return jobs.count / ProcessContext(path).time_process(*command)


def measure_command_handler(bench: Bench) -> Iterator[Row]:
    jobs, pool = build_noop_jobs(COMMAND_COUNT), Pool(is_built_in=True)
    trials = {
        f"Command handler, {database}": partial(measure_drain_rate, bench, database, jobs, pool)
        for database in NOTIFYING_DATABASES
    }
    peer_trial = partial(_measure_xargs_rate, bench, jobs)
    return bench.compare_with_peer(trials, UNIT, Floor("at least", 0.9), "xargs -P4", peer_trial)


def measure_bare_insert_rate(bench: Bench, client_count: int, seconds: int) -> float:
    """Returns the rate of prepared inserts into a table with only a primary key index."""
    bench.postgres.recreate_database()
    with bench.postgres.open_connection() as connection:
        connection.run_query("create table jobs (id bigserial primary key, payload text)")
    bench.flush_dirty_pages()
    insert = """insert into jobs (payload) values ('{"n":1234567890123}')"""
    return bench.postgres.run_pgbench(insert, client_count, seconds) / seconds


def _measure_enqueue_rate(bench: Bench, jobs: Jobs) -> float:
    with create_store(bench, Database.POSTGRES) as shiftboss:
        file = jobs.write_file(shiftboss.context.path)
        bench.flush_dirty_pages()
        seconds = shiftboss.time_command("dispatch", jobs.handler, "--from", file)
        check_count("pending jobs", shiftboss.count_jobs("pending"), jobs.count)
    return jobs.count / seconds


def measure_bulk_enqueue(bench: Bench) -> Iterator[Row]:
    jobs = build_noop_jobs(BACKLOG_SIZE)
    return bench.compare_with_peer(
        {"Bulk enqueue, PostgreSQL": partial(_measure_enqueue_rate, bench, jobs)},
        UNIT,
        Floor("at least", 2),
        graphile.NPM.name,
        partial(graphile.measure_enqueue_rate, bench, jobs),
    )
