"""Operator command latency on a store of 5M jobs, and its effect on running workers."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import median

from harness import procfs
from harness.bench import Bench
from harness.jobs import build_noop_jobs
from harness.libraries import Library
from harness.processes import check_count
from harness.report import Floor, Row, build_absolute_row, build_info_row
from harness.shiftboss import Database, Pool, Shiftboss, create_store
from harness.stream import start_stream

from measures import http_api

MILLION = 1_000_000
READ_COMMANDS = (
    "status",
    "queues",
    "list",
    "list --status=pending",
    "list --status=completed",
    "list --status=failed",
    "list --status=buried --with-attempts",
    "list --handler=rare",
    "list --queue=dead --status=completed",
    "inspect 2500000",
    "dlq",
    "dlq list",
    "dlq list --error-type=Other",
    "dlq list dead --handler=failing --from=1h",
    "log",
    "log --event=buried",
    "log --handler=rare",
    "log --job=500000",
    "metrics",
    "audit",
    "instances",
)
BULK_COMMANDS = {
    "Redrive 1M": "dlq redrive dead --all",
    "Purge 1M waiting": "purge --queue=dead --status=pending --yes",
}


def _populate_store(shiftboss: Shiftboss) -> None:
    """Creates 1M buried, 3M completed and 1M waiting jobs. The oldest has the handler `rare`."""
    shiftboss.run_command("dispatch", "rare", "--queue=later")
    shiftboss.dispatch_jobs(replace(build_noop_jobs(MILLION), handler="failing"), "--queue=dead")
    shiftboss.dispatch_jobs(build_noop_jobs(3 * MILLION))
    work_arguments = ("work", "--quiet", "--stop-when-empty", "--queue=dead,default")
    shiftboss.context.run_process(
        shiftboss.binary, *work_arguments, *Pool().build_flags(), timeout=900
    )
    shiftboss.dispatch_jobs(build_noop_jobs(MILLION), "--queue=later")
    check_count("buried jobs", shiftboss.count_jobs("buried"), MILLION)
    check_count("completed jobs", shiftboss.count_jobs("completed"), 3 * MILLION)


def _measure_bulk_command(shiftboss: Shiftboss, name: str, command: str) -> Iterator[Row]:
    """Runs `command` while a producer enqueues one job every 20 ms."""
    producer = (*Library.DISPATCH.build_producer_command(), shiftboss.database_url)
    with (
        start_stream(shiftboss.context, [], [producer], lambda: True) as stream,
        shiftboss.context.start_process(shiftboss.binary, *command.split()) as process,
    ):
        peak_mib, start_time = 0.0, time.monotonic()
        while process.child.poll() is None:
            # /proc/PID/status has no VmHWM for a zombie process.
            with suppress(IndexError):
                peak_mib = procfs.read_peak_rss_mib(process.child.pid)
            stream.send_jobs(1)
            time.sleep(0.02)
        seconds = time.monotonic() - start_time
        if "1,000,000" not in process.stdout.read_text():
            raise process.create_error("did not change 1M jobs")
        max_ms, floor = max(stream.wait_for_pickups()), Floor("at most", 1000)
    yield build_info_row(name, seconds, "s")
    yield build_absolute_row(f"{name}: peak memory", peak_mib, "MiB", Floor("at most", 64))
    yield build_absolute_row(f"{name}: worst pickup meanwhile", max_ms, "ms", floor)


def measure_operations(database: Database, bench: Bench) -> Iterator[Row]:
    with create_store(bench, database) as shiftboss:
        _populate_store(shiftboss)
        bench.flush_dirty_pages()
        trials = {
            command: partial(shiftboss.time_command, *command.split()) for command in READ_COMMANDS
        }
        times = {
            command: median(durations)
            for command, durations in bench.interleave_trials(trials).items()
        }
        slowest = max(READ_COMMANDS, key=times.__getitem__)
        name = f"Slowest of {len(READ_COMMANDS)} reads at 5M jobs, {database} (`{slowest}`)"
        yield build_absolute_row(name, times[slowest] * 1000, "ms", Floor("at most", 100))
        yield http_api.measure_dashboard_pages(bench, shiftboss, database)
        with shiftboss.context.start_process(shiftboss.binary, "work", *Pool().build_flags()):
            time.sleep(1)
            for name, command in BULK_COMMANDS.items():
                yield from _measure_bulk_command(shiftboss, f"{name}, {database}", command)
