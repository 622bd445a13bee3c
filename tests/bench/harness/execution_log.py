"""Reads the execution log that handlers write: `EVENT JOB_ID PID NANOSECONDS` per line."""

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Literal

from harness.processes import Process, wait_until

Event = Literal["start", "end", "pickup"]


@dataclass(frozen=True)
class LogEntry:
    job_id: str
    pid: int
    seconds: float
    """A `time.monotonic` timestamp; for a `pickup`, the latency since the enqueue."""


def parse_entries(text: str, event: Event) -> list[LogEntry]:
    # The last element is empty, or a partially written line.
    lines = map(str.split, text.split("\n")[:-1])
    return [
        LogEntry(job_id, int(pid), int(nanoseconds) / 1e9)
        for line_event, job_id, pid, nanoseconds in lines
        if line_event == event
    ]


@dataclass(frozen=True)
class ExecutionLog:
    path: Path

    def _read_text(self) -> str:
        return self.path.read_text() if self.path.exists() else ""

    def read_entries(self, event: Event) -> list[LogEntry]:
        """Returns the entries of `event` by timestamp, or in file order for `pickup`."""
        entries = parse_entries(self._read_text(), event)
        if event == "pickup":
            return entries
        return sorted(entries, key=lambda entry: entry.seconds)

    def wait_for_entries(self, event: Event, count: int, writer: Process) -> list[LogEntry]:
        """Waits until the log has `count` entries of `event`, and returns them."""
        wait_until(
            f"writing `{event}` {count} times",
            # Counts substrings, because parsing on every poll would distort the measurement.
            lambda: self._read_text().rpartition("\n")[0].count(event) >= count,
            [writer],
            poll_interval=0.05,
        )
        return self.read_entries(event)

    def list_running_counts(self) -> list[tuple[float, int]]:
        """Returns `(timestamp, running job count)` for each change in that count."""
        changes = sorted(
            [(entry.seconds, 1) for entry in self.read_entries("start")]
            + [(entry.seconds, -1) for entry in self.read_entries("end")]
        )
        times, deltas = zip(*changes)
        return list(zip(times, accumulate(deltas)))
