"""A worker with every supported handler form and common result type.

Its optional argument is `threads=N` or `mixed`.
"""

import asyncio
import dataclasses
import datetime
import decimal
import enum
import functools
import os
import sqlite3
import sys
import threading
import time
import uuid
from collections import Counter
from pathlib import Path

import shiftboss

argument = "".join(sys.argv[1:])
if argument.startswith("threads="):
    worker = shiftboss.Worker(threads=int(argument.removeprefix("threads=")))
else:
    worker = shiftboss.Worker()
arrival_counts = Counter()
main_thread_connection = sqlite3.connect(":memory:")


async def wait_at_barrier(job, label=None):
    """Returns once `job.payload` jobs with the same `label` are running concurrently."""
    arrival_counts[label] += 1
    while arrival_counts[label] < job.payload:
        await asyncio.sleep(0.01)
    return label


def add_label(function):
    @functools.wraps(function)
    def call_with_label(job):
        return function(job, "decorated")

    return call_with_label


def run_to_completion(function):
    @functools.wraps(function)
    def run_coroutine(job):
        return asyncio.run(function(job))

    return run_coroutine


class AsyncCallable:
    async def __call__(self, job):
        return await wait_at_barrier(job, "object")


worker.handler(lambda job: wait_at_barrier(job, "lambda"), name="lambda")
worker.handler(add_label(wait_at_barrier), name="decorated")
worker.handler(lambda job: asyncio.create_task(wait_at_barrier(job, "task")), name="task")
worker.handler(lambda job: asyncio.gather(asyncio.sleep(0, 7)), name="gather")
if argument == "mixed":
    worker.handler(functools.partial(wait_at_barrier, label="partial"), name="partial")
    worker.handler(AsyncCallable(), name="object")


@worker.handler(name="synchronized")
@run_to_completion
async def return_from_coroutine(job):
    return "synchronized"


@worker.handler(name="generator")
def yield_numbers(job):
    yield from (1, 2)


@worker.handler
def use_main_thread(job):
    return main_thread_connection.execute("SELECT 7").fetchone()[0]


@worker.handler
def wait_for_gate(job):
    Path(f"started-{job.id}").touch()
    while not os.path.exists("gate"):
        time.sleep(0.01)
    return threading.get_ident()


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Invoice:
    total: decimal.Decimal


@worker.handler
def return_common_types(job):
    return [
        decimal.Decimal("0.10"),
        datetime.datetime(2020, 1, 2, 3, 4, 5, tzinfo=datetime.UTC),
        datetime.date(2020, 1, 2),
        datetime.timedelta(minutes=1),
        {uuid.UUID(int=1): {Color.RED}},
        Path("a/b"),
        Invoice(decimal.Decimal(5)),
    ]


@worker.handler
def return_invalid_result(job):
    job.dispatch("generator")
    cycle = []
    cycle.append(cycle)
    results = {"nan": float("nan"), "cycle": cycle, "bytes": b"x"}
    return "x" * (40 << 20) if job.payload == "large" else results[job.payload]


@worker.handler
def use_invalid_delay(job):
    if job.payload == "dispatch":
        job.dispatch("generator", delay="soon")
    raise (shiftboss.Snooze if job.payload == "snooze" else shiftboss.RetryLater)("soon")


worker.run()
