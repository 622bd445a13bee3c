"""The rate of single-job commits that workers keep up with, and the effect of a held snapshot.

Each trial is long, so it runs once regardless of `--runs`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from harness.bench import Bench, Trial
from harness.libraries import Library
from harness.report import Floor, Row, build_info_row, build_ratio_row
from harness.shiftboss import Database
from harness.stream import Percentiles, Stream, StreamFactory
from peers import graphile, pgqueuer_postgres, sustained_only

from measures.throughput import UNIT, measure_bare_insert_rate

PRODUCER_COUNT = 8
LIBRARIES = (Library.RUST, Library.PYTHON, Library.NODE)
PEERS = (
    (graphile.NPM, graphile.NPM_SUSTAINED),
    (pgqueuer_postgres.PEER, pgqueuer_postgres.SUSTAINED),
    (sustained_only.PG_BOSS, sustained_only.PG_BOSS_TUNING),
    (sustained_only.AWA, sustained_only.AWA_TUNING),
)
BARE_INSERTS = "Bare INSERTs by pgbench"


def _start_with_pruning(bench: Bench, library: Library) -> AbstractContextManager[Stream]:
    config = f'retention = "{sustained_only.RETENTION_SECONDS}s"'
    return library.start_stream(bench, Database.POSTGRES, PRODUCER_COUNT, config)


def measure_sustained_load(bench: Bench) -> Iterator[Row]:
    def measure_rate(start: StreamFactory) -> float:
        with start() as stream:
            return stream.measure_sustained_rate(bench.duration_seconds)

    trials: dict[str, Trial] = {
        library: partial(measure_rate, partial(_start_with_pruning, bench, library))
        for library in LIBRARIES
    }
    peers = PEERS if bench.with_peers else ()
    for peer, tuning in peers:
        start = partial(peer.start_stream, bench, tuning, PRODUCER_COUNT)
        trials[peer.name] = partial(measure_rate, start)
    trials[BARE_INSERTS] = partial(
        measure_bare_insert_rate, bench, PRODUCER_COUNT, bench.duration_seconds
    )
    rates = {name: runs[0] for name, runs in bench.interleave_trials(trials, 1).items()}
    best_peer = max((peer.name for peer, _ in peers), key=rates.__getitem__, default="")
    for name, rate in rates.items():
        label = f"Sustained, {PRODUCER_COUNT} producers, PostgreSQL: {name}"
        if name in LIBRARIES:
            floor = Floor("at least", 2)
            yield build_ratio_row(label, rate, UNIT, floor, best_peer, rates.get(best_peer))
        else:
            row = build_info_row(label, rate, UNIT)
            yield replace(row, ours="-", peer=row.ours)


def _measure_rate_then_pickup(bench: Bench, holds_snapshot: bool) -> tuple[float, Percentiles]:
    with (
        _start_with_pruning(bench, Library.RUST) as stream,
        bench.postgres.open_connection() as connection,
    ):
        if holds_snapshot:
            connection.run_query("begin isolation level repeatable read")
            connection.run_query("select 1")
        return stream.measure_sustained_rate(bench.duration_seconds), stream.measure_pickup()


def measure_held_snapshot(bench: Bench) -> Iterator[Row]:
    name, baseline = f"under a snapshot held for {bench.duration_seconds} s", "no snapshot"
    trial = partial(_measure_rate_then_pickup, bench)
    results = bench.interleave_trials(
        {name: partial(trial, True), baseline: partial(trial, False)}, 1
    )
    [(rate, pickup)], [(baseline_rate, baseline_pickup)] = results[name], results[baseline]
    yield build_ratio_row(
        f"Sustained, Rust, {name}", rate, UNIT, Floor("at least", 0.8), baseline, baseline_rate
    )
    yield build_ratio_row(
        f"Pickup p50, Rust, {name}",
        pickup.p50_ms,
        "ms",
        Floor("at most", 2),
        baseline,
        baseline_pickup.p50_ms,
    )
