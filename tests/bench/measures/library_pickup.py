"""The latency from a library's enqueue call, or a plain `INSERT`, to the handler's start."""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

from harness.bench import Bench
from harness.libraries import Library
from harness.report import Floor, Row, build_absolute_row, build_info_row, build_ratio_row
from harness.shiftboss import NOTIFYING_DATABASES, Database
from harness.stream import StreamFactory, measure_pickup
from peers import graphile, pgqueuer_postgres

PEERS = {
    Library.RUST: (graphile.CRATE, graphile.CRATE_PICKUP),
    Library.PYTHON: (pgqueuer_postgres.PEER, pgqueuer_postgres.PICKUP),
    Library.NODE: (graphile.NPM, graphile.NPM_PICKUP),
    # These have no peer of their own, so they are compared with the Rust one.
    Library.PHP: (graphile.CRATE, graphile.CRATE_PICKUP),
    Library.SQL: (graphile.CRATE, graphile.CRATE_PICKUP),
}
IDLE_SECONDS = 10


def measure_stream(library: Library, bench: Bench) -> Iterator[Row]:
    peer, tuning = PEERS[library]
    factories: dict[str, StreamFactory] = {
        database: partial(library.start_stream, bench, database) for database in Database
    }
    if bench.with_peers:
        factories[peer.name] = partial(peer.start_stream, bench, tuning)
    results = bench.interleave_trials(
        {name: partial(measure_pickup, start) for name, start in factories.items()}
    )
    p50_ms = {name: median(run.p50_ms for run in runs) for name, runs in results.items()}
    p99_ms = {name: median(run.p99_ms for run in runs) for name, runs in results.items()}
    for database in Database:
        p50_name, p99_name = (f"Pickup {rank}, {library}, {database}" for rank in ("p50", "p99"))
        if database in NOTIFYING_DATABASES:
            floor, peer_ms = Floor("at most", 0.8), p50_ms.get(peer.name)
            yield build_ratio_row(p50_name, p50_ms[database], "ms", floor, peer.name, peer_ms)
            yield build_absolute_row(p99_name, p99_ms[database], "ms", Floor("at most", 10))
        else:
            yield build_absolute_row(p50_name, p50_ms[database], "ms", Floor("at most", 15))
            yield build_info_row(p99_name, p99_ms[database], "ms")


def measure_after_idle(bench: Bench) -> Iterator[Row]:
    """Runs one long trial, in which the databases idle concurrently and get their jobs in turn."""
    latencies: dict[Database, list[float]] = {database: [] for database in Database}
    with ExitStack() as stack:
        streams = {
            database: stack.enter_context(Library.RUST.start_stream(bench, database))
            for database in Database
        }
        deadline = time.monotonic() + bench.duration_seconds
        while time.monotonic() < deadline:
            time.sleep(IDLE_SECONDS)
            for database, stream in streams.items():
                time.sleep(random.random())
                stream.send_jobs(1)
                latencies[database] += stream.wait_for_pickups()
    for database, values in latencies.items():
        name = f"Pickup p50 after {IDLE_SECONDS} s idle, Rust, {database}"
        if database in NOTIFYING_DATABASES:
            yield build_info_row(name, median(values), "ms")
        else:
            yield build_absolute_row(name, median(values), "ms", Floor("at most", 60))
