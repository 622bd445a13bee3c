"""Samples a supervisor's worker processes from /proc during a measurement."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from threading import Event

from harness import procfs
from harness.processes import Process
from harness.shiftboss import DRIVER

SAMPLE_INTERVAL_SECONDS = 0.02


@dataclass(frozen=True)
class Sample:
    timestamp: float
    worker_pids: frozenset[int]
    host_cpu_seconds: float


@dataclass
class Timeline:
    samples: list[Sample] = field(default_factory=list)

    def slice_samples_from(self, start_time: float) -> "Timeline":
        return Timeline([sample for sample in self.samples if sample.timestamp >= start_time])

    def list_pool_sizes(self) -> list[int]:
        return [len(sample.worker_pids) for sample in self.samples]

    def count_spawns(self) -> int:
        pids = {pid for sample in self.samples for pid in sample.worker_pids}
        return len(pids - self.samples[0].worker_pids)

    def compute_mean_pool_size(self) -> float:
        area = sum(
            len(previous.worker_pids) * (sample.timestamp - previous.timestamp)
            for previous, sample in pairwise(self.samples)
        )
        return area / (self.samples[-1].timestamp - self.samples[0].timestamp)

    def find_first_time_at_pool_size(self, size: int) -> float:
        """Returns the first timestamp with at least `size` workers, or infinity if none has."""
        times = (sample.timestamp for sample in self.samples if len(sample.worker_pids) >= size)
        return min(times, default=float("inf"))


def _take_sample(supervisor: Process) -> Sample:
    children = procfs.list_children(supervisor.child.pid)
    worker_pids = frozenset(pid for pid in children if DRIVER in procfs.read_command_line(pid))
    return Sample(time.monotonic(), worker_pids, procfs.read_host_cpu_seconds())


@contextmanager
def record_timeline(supervisor: Process) -> Iterator[Timeline]:
    timeline = Timeline([_take_sample(supervisor)])
    stop_event = Event()

    def collect_samples() -> None:
        while not stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            timeline.samples.append(_take_sample(supervisor))

    with ThreadPoolExecutor(1) as executor:
        sampling = executor.submit(collect_samples)
        try:
            yield timeline
        finally:
            stop_event.set()
        sampling.result()
