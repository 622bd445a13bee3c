"""Job backlogs as JSON Lines files, shared by Shiftboss and its peers."""

import json
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

SMALL_BYTES = 20


@dataclass(frozen=True)
class Jobs:
    """`count` jobs with the same `handler` and `payload`."""

    handler: str
    payload: str
    count: int

    def write_file(self, directory: Path) -> Path:
        file = directory / "jobs.jsonl"
        with file.open("w") as lines:
            lines.writelines(repeat(f"{self.payload}\n", self.count))
        return file


def build_noop_jobs(count: int, payload_bytes: int = SMALL_BYTES) -> Jobs:
    """Returns `count` no-op jobs, each with a payload of exactly `payload_bytes`."""
    return Jobs("noop", '{"data":"'.ljust(payload_bytes - 2, "x") + '"}', count)


def build_timed_jobs(handler: str, count: int, **fields: int) -> Jobs:
    """Returns jobs for a `handler` such as `sleep`, with `fields` as the payload."""
    return Jobs(handler, json.dumps(fields), count)
