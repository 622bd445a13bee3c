"""The producer's and the handler's side of harness/stream.py, for Shiftboss and its peers."""

import os
import time
from collections.abc import Iterator
from functools import cache


def read_payloads() -> Iterator[dict[str, int]]:
    """Yields the current time for each byte of standard input."""
    while os.read(0, 1):
        yield {"sent_ns": time.monotonic_ns()}


@cache
def _open_execution_log() -> int:
    return os.open(os.environ["BENCH_EXECUTION_LOG"], os.O_WRONLY | os.O_APPEND)


def record_pickup(job_id: int, sent_ns: int) -> None:
    latency_ns = time.monotonic_ns() - sent_ns
    os.write(_open_execution_log(), f"pickup {job_id} {os.getpid()} {latency_ns}\n".encode())
