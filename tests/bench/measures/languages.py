"""The throughput of the Python, Node and PHP workers, and of concurrent workers."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from harness import install
from harness.bench import Bench
from harness.jobs import build_noop_jobs, build_timed_jobs
from harness.libraries import NODE, PHP, PYTHON
from harness.processes import Argument
from harness.report import Floor, Row, build_absolute_row, build_info_row
from harness.shiftboss import Database, Pool, get_driver_path
from peers import graphile, pgqueuer_postgres

from measures.throughput import BACKLOG_SIZE, UNIT, measure_drain_rate

CONCURRENT_JOB_COUNT = 10_000


def _measure_worker_rate(bench: Bench, *program: Argument) -> float:
    pool = Pool(program=("--", *program))
    return measure_drain_rate(bench, Database.POSTGRES, build_noop_jobs(BACKLOG_SIZE), pool)


def measure_python_worker(bench: Bench) -> Iterator[Row]:
    trials = {"Drain, PostgreSQL, Python worker": partial(_measure_worker_rate, bench, *PYTHON)}
    peer_trial = partial(pgqueuer_postgres.measure_drain_rate, bench, build_noop_jobs(BACKLOG_SIZE))
    return bench.compare_with_peer(
        trials, UNIT, Floor("at least", 5), pgqueuer_postgres.PEER.name, peer_trial
    )


def measure_node_worker(bench: Bench) -> Iterator[Row]:
    install.build_node_library()
    trials = {"Drain, PostgreSQL, Node worker": partial(_measure_worker_rate, bench, *NODE)}
    peer_trial = partial(
        graphile.measure_drain_rate,
        bench,
        graphile.NPM,
        graphile.NPM_DRAIN,
        build_noop_jobs(BACKLOG_SIZE),
    )
    return bench.compare_with_peer(
        trials, UNIT, Floor("at least", 2.5), graphile.NPM.name, peer_trial
    )


def measure_php_worker(bench: Bench) -> Iterator[Row]:
    name = "Drain, PostgreSQL, PHP worker"
    values = bench.repeat_trial(name, partial(_measure_worker_rate, bench, *PHP))
    yield build_info_row(name, median(values), UNIT)


def measure_concurrent_workers(bench: Bench) -> Iterator[Row]:
    install.build_node_library()
    jobs = build_timed_jobs("wait", CONCURRENT_JOB_COUNT, ms=1000)
    programs: dict[str, tuple[Argument, ...]] = {
        "Rust": (get_driver_path(), "async-worker"),
        "Python": (*PYTHON, "async"),
        "Node": NODE,
    }
    for language, program in programs.items():
        name = f"10,000 jobs of 1 s on 2 workers of 500 slots, {language}"
        pool = Pool(2, 2, program=("--concurrency", 500, "--", *program))
        rates = bench.repeat_trial(
            name, partial(measure_drain_rate, bench, Database.POSTGRES, jobs, pool)
        )
        yield build_absolute_row(
            name, CONCURRENT_JOB_COUNT / median(rates), "s", Floor("at most", 12)
        )
