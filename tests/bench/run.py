"""Benchmarks Shiftboss against its peers, and exits with status 1 if a floor is missed."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from harness import install
from harness.bench import Bench
from harness.processes import BenchError
from harness.report import Row, format_row, format_table
from harness.shiftboss import Database
from measures import (
    contention,
    endurance,
    extremes,
    footprint,
    http_api,
    inbox,
    languages,
    latency,
    library_pickup,
    multi_supervisor,
    operations,
    plot,
    producers,
    scale_up,
    start_markers,
    sustained,
    throughput,
    workflows,
)

Measure = Callable[[Bench], Iterator[Row]]

GROUPS: dict[str, dict[str, Measure]] = {
    "library-pickup": {
        **{
            f"pickup-{library.name.lower()}": partial(library_pickup.measure_stream, library)
            for library in library_pickup.PEERS
        },
        "pickup-idle": library_pickup.measure_after_idle,
    },
    "inbox": {
        "inbox-drain": inbox.measure_inbox_drain,
        "wakeup-cost": inbox.measure_wakeup_cost,
    },
    "speed": {
        "drain-postgres": throughput.measure_drain_postgres,
        "drain-sqlite": throughput.measure_drain_sqlite,
        "drain-mariadb": throughput.measure_drain_mariadb,
        "commands": throughput.measure_command_handler,
        "pickup": latency.measure_pickup,
        "enqueue": throughput.measure_bulk_enqueue,
        "http": http_api.measure_http_enqueue,
        "killed-worker": latency.measure_worker_kill,
        "memory": footprint.measure_memory,
    },
    "languages": {
        "python": languages.measure_python_worker,
        "node": languages.measure_node_worker,
        "php": languages.measure_php_worker,
        "slots": languages.measure_concurrent_workers,
        "producers": producers.measure_producers,
    },
    "load": {
        "recovered": start_markers.measure_recovered_jobs,
        "at-most-once": start_markers.measure_at_most_once_jobs,
        "sustained": sustained.measure_sustained_load,
        "mixed": contention.measure_mixed_load,
        "large-tables": contention.measure_large_tables,
        "long-snapshot": sustained.measure_held_snapshot,
        "fleet": multi_supervisor.measure_supervisors,
    },
    "workflows": {"five-steps": workflows.measure_five_steps, "fan-out": workflows.measure_fan_out},
    "operating": {
        f"operating-{database.name.lower()}": partial(operations.measure_operations, database)
        for database in Database
    },
    "extremes": {
        **{
            f"extremes-{database.name.lower()}": partial(extremes.measure_workloads, database)
            for database in Database
        },
        "distance": extremes.measure_network_latency,
    },
    "scaling": {
        "burst": scale_up.measure_burst,
        "sleeping": scale_up.measure_sleeping_jobs,
        "cpu-bound": scale_up.measure_cpu_bound_jobs,
        "slow-boot": scale_up.measure_slow_boot,
        "memory-bound": scale_up.measure_memory_bound_jobs,
        "steady": endurance.measure_steady_load,
        "lulls": endurance.measure_periodic_bursts,
        "reload": endurance.measure_reload,
        "idle": footprint.measure_idle_pool,
        "plot": plot.plot_scaling,
    },
}
MEASURES = {name: measure for group in GROUPS.values() for name, measure in group.items()}


def parse_arguments() -> argparse.Namespace:
    names = ". ".join(f"{group}: {', '.join(GROUPS[group])}" for group in GROUPS)
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"{names}.")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="groups or measures (default: all)"
    )
    parser.add_argument("--runs", type=int, default=3, help="repeats (default: 3)")
    parser.add_argument(
        "--duration", type=int, default=300, help="seconds of each long trial (default: 300)"
    )
    parser.add_argument("--no-peers", action="store_true", help="run only Shiftboss")
    arguments = parser.parse_args()
    if arguments.runs < 1 or arguments.duration < 1:
        parser.error("--runs and --duration must be at least 1")
    for name in arguments.names:
        if name not in GROUPS and name not in MEASURES:
            parser.error(f"unknown group or measure `{name}`. Choose from {names}")
    return arguments


def run_measure(name: str, bench: Bench) -> Iterator[Row]:
    """Reports a `BenchError` as a missed floor, so that the remaining measures still run."""
    print(name, file=sys.stderr)
    try:
        for row in MEASURES[name](bench):
            print(f"  {format_row(row)}", file=sys.stderr)
            yield row
    except BenchError as error:
        print(f"  {error}", file=sys.stderr)
        yield Row(name, ours="could not be measured")


def main() -> int:
    arguments = parse_arguments()
    requested_names = arguments.names or GROUPS
    names = dict.fromkeys(
        measure_name for name in requested_names for measure_name in GROUPS.get(name, [name])
    )
    # Unwinding stops the servers and removes their data.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    install.build_shiftboss()
    with ExitStack() as cleanup:
        bench = Bench(arguments.runs, not arguments.no_peers, arguments.duration, cleanup)
        rows = [row for name in names for row in run_measure(name, bench)]
    print(format_table(rows))
    return int(any(row.is_missed for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except BenchError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("interrupted")
