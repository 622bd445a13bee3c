"""Streams single jobs through running producers and workers, of Shiftboss or of a peer.

The producers share one pipe as their standard input. For each byte that a producer reads, it
commits one `stamp` job whose payload is the current time. The handler appends a `pickup` entry to
the execution log.
"""

import os
import random
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles
from typing import TextIO

from harness.execution_log import parse_entries
from harness.processes import Argument, Process, ProcessContext, check_count, wait_until
from harness.shiftboss import WARM_UP_SECONDS

WARM_UP_JOB_COUNT = 300
PICKUP_COUNT = 300
INTERVAL_RANGE_SECONDS = (0.005, 0.045)
"""Intervals are random, so that arrivals cannot phase-lock with a poll."""
MAX_BACKLOG = 20_000
"""Bounds the jobs that are sent and not started. It must not exceed a pipe's 65,536 bytes."""


@dataclass(frozen=True)
class Percentiles:
    p50_ms: float
    p99_ms: float


@dataclass
class Stream:
    pipe_fd: int
    execution_log: TextIO
    processes: Sequence[Process]
    is_drained: Callable[[], bool]
    """Returns whether every stored job is durably finished."""
    sent_count: int = 0
    started_count: int = 0

    def send_jobs(self, count: int) -> None:
        self.sent_count += os.write(self.pipe_fd, b"." * count)

    def _read_new_text(self) -> str:
        text = self.execution_log.read()
        self.started_count += text.count("\n")
        return text

    def _wait_for_starts(self) -> str:
        """Waits until every sent job has started. Returns the execution log's unread text."""
        chunks: list[str] = []

        def have_all_started() -> bool:
            chunks.append(self._read_new_text())
            return self.started_count >= self.sent_count

        wait_until("starting every job", have_all_started, self.processes, poll_interval=0.05)
        check_count("started jobs", self.started_count, self.sent_count)
        return "".join(chunks)

    def wait_for_pickups(self) -> list[float]:
        """Returns the latencies in ms of the jobs that were sent since the last wait."""
        return [1000 * entry.seconds for entry in parse_entries(self._wait_for_starts(), "pickup")]

    def measure_pickup(self) -> Percentiles:
        """Measures the latency of `PICKUP_COUNT` jobs that arrive at random intervals."""
        for _ in range(PICKUP_COUNT):
            self.send_jobs(1)
            time.sleep(random.uniform(*INTERVAL_RANGE_SECONDS))
        latencies = self.wait_for_pickups()
        return Percentiles(median(latencies), quantiles(latencies, n=100)[98])

    def measure_sustained_rate(self, seconds: int) -> float:
        """Returns the jobs per second, from the first enqueue until all are durably finished.

        The producers run at full speed for `seconds`, except that they wait at `MAX_BACKLOG`.
        """
        initial_count, start_time = self.sent_count, time.monotonic()
        while time.monotonic() < start_time + seconds:
            self._read_new_text()
            self.send_jobs(self.started_count + MAX_BACKLOG - self.sent_count)
            for process in self.processes:
                process.check_process_alive()
            time.sleep(0.1)
        self._wait_for_starts()
        end_time = wait_until("finishing every job", self.is_drained, self.processes, 0.1)
        return (self.sent_count - initial_count) / (end_time - start_time)


StreamFactory = Callable[[], AbstractContextManager[Stream]]


@contextmanager
def start_stream(
    context: ProcessContext,
    worker_commands: Sequence[Sequence[Argument]],
    producer_commands: Sequence[Sequence[Argument]],
    is_drained: Callable[[], bool],
) -> Iterator[Stream]:
    """Starts the commands, and yields an idle stream that has run its warm-up jobs."""
    with ExitStack() as stack:
        read_fd, write_fd = os.pipe()
        stack.callback(os.close, read_fd)
        stack.callback(os.close, write_fd)
        execution_log = Path(context.environment["BENCH_EXECUTION_LOG"])
        reader = stack.enter_context(execution_log.open("a+"))
        processes = [
            stack.enter_context(context.start_process(*command)) for command in worker_commands
        ]
        processes += [
            # A producer that is blocked in `read` cannot run a signal handler.
            stack.enter_context(
                context.start_process(*command, stop_signal=signal.SIGKILL, stdin=read_fd)
            )
            for command in producer_commands
        ]
        stream = Stream(write_fd, reader, processes, is_drained)
        stream.send_jobs(WARM_UP_JOB_COUNT)
        stream.wait_for_pickups()
        time.sleep(WARM_UP_SECONDS)
        yield stream
        wait_until("finishing every job", is_drained, processes, poll_interval=0.1)


def measure_pickup(start: StreamFactory) -> Percentiles:
    with start() as stream:
        return stream.measure_pickup()
