"""PostgreSQL throughput under mixed load and with large tables."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

from harness.bench import Bench, Trial
from harness.jobs import build_noop_jobs
from harness.report import Floor, Row, build_absolute_row
from harness.shiftboss import Database, Pool, Shiftboss, create_store

from measures.throughput import BACKLOG_SIZE, UNIT, measure_drain_rate

NON_BINDING_LIMIT_CONFIG = '[limits.loose]\nconcurrency = 100\n[defaults]\nlimit = "loose"'
PGBENCH_FLAGS = ("--client=4", "--rate=500", "--time=100", "--no-vacuum")
ROWS_PER_INSERT = 20


def _measure_backlog_rate(shiftboss: Shiftboss) -> float:
    """Returns the jobs per second over exactly `BACKLOG_SIZE` jobs, even if more are stored."""
    return BACKLOG_SIZE / shiftboss.time_command(
        "work", "--max-jobs", BACKLOG_SIZE, *Pool().build_flags()
    )


def _measure_rate_with_producers(bench: Bench) -> float:
    jobs = build_noop_jobs(BACKLOG_SIZE)
    with create_store(bench, Database.POSTGRES) as shiftboss:
        shiftboss.dispatch_jobs(jobs)
        script = shiftboss.context.path / "produce.sql"
        script.write_text(
            "insert into shiftboss_inbox (handler, payload) "
            f"select 'noop', '{jobs.payload}' from generate_series(1, {ROWS_PER_INSERT})"
        )
        bench.postgres.vacuum_analyze()
        bench.flush_dirty_pages()
        pgbench = bench.postgres.bin_directory / "pgbench"
        flags = (*PGBENCH_FLAGS, f"--file={script}", shiftboss.database_url)
        with shiftboss.context.start_process(pgbench, *flags) as producers:
            rate = _measure_backlog_rate(shiftboss)
            producers.check_process_alive()
        return rate


def _measure_rate_under_limit(bench: Bench) -> float:
    with create_store(bench, Database.POSTGRES, NON_BINDING_LIMIT_CONFIG) as shiftboss:
        # Publishes the limit to the store before the jobs are enqueued.
        shiftboss.drain_backlog(Pool())
        shiftboss.dispatch_jobs(build_noop_jobs(BACKLOG_SIZE))
        bench.postgres.vacuum_analyze()
        bench.flush_dirty_pages()
        return BACKLOG_SIZE / shiftboss.drain_backlog(Pool())


def measure_mixed_load(bench: Bench) -> Iterator[Row]:
    jobs = build_noop_jobs(BACKLOG_SIZE)
    measure_postgres_rate = partial(measure_drain_rate, bench, Database.POSTGRES)
    flaky = replace(jobs, handler="flaky")
    trials: dict[str, Trial] = {
        "Drain while 10,000 jobs/s come by SQL": partial(_measure_rate_with_producers, bench),
        "Drain with 10% failing once": lambda: measure_postgres_rate(
            flaky, Pool(), "[defaults]\nbackoff = 0"
        ),
        "Drain under a limit that does not bind": partial(_measure_rate_under_limit, bench),
    }
    baseline = partial(measure_postgres_rate, jobs, Pool())
    return bench.compare_with_baseline(trials, UNIT, Floor("at least", 0.5), "plain", baseline)


def measure_large_tables(bench: Bench) -> Iterator[Row]:
    with create_store(bench, Database.POSTGRES) as large_store:
        large_store.dispatch_jobs(build_noop_jobs(3_000_000))
        large_store.drain_backlog(Pool())
        large_store.dispatch_jobs(build_noop_jobs(1_000_000), "--delay=1d")
        large_store.dispatch_jobs(build_noop_jobs(3_000_000 - BACKLOG_SIZE))

        def measure_refill_drain_rate(shiftboss: Shiftboss) -> float:
            shiftboss.dispatch_jobs(build_noop_jobs(BACKLOG_SIZE))
            bench.postgres.vacuum_analyze()
            bench.flush_dirty_pages()
            return _measure_backlog_rate(shiftboss)

        def measure_small_store() -> float:
            variables = {**large_store.context.environment, "SHIFTBOSS_SCHEMA": "small"}
            shiftboss = replace(
                large_store, context=replace(large_store.context, environment=variables)
            )
            rate = measure_refill_drain_rate(shiftboss)
            shiftboss.run_command("migrate", "--drop", "--yes")
            return rate

        name = "Drain with 3M waiting, 1M delayed and 3M finished"
        trials = {name: partial(measure_refill_drain_rate, large_store)}
        yield from bench.compare_with_baseline(
            trials, UNIT, Floor("at least", 0.8), "at 300k", measure_small_store
        )
        for command in ("status", "list", "list --status=pending", "inspect 1500000"):
            seconds = bench.repeat_trial(
                command, partial(large_store.time_command, *command.split())
            )
            name = f"`{command}` at 7M stored jobs"
            yield build_absolute_row(name, median(seconds) * 1000, "ms", Floor("at most", 100))
