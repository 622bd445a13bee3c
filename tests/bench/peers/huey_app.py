"""The huey application. As a script, enqueues a job for each line of a file."""

import json
import os
import sys
from pathlib import Path

from huey import SqliteHuey  # type: ignore

huey = SqliteHuey(filename="huey.db", fsync=False, results=False)
job_count = 0


def count_job(_payload: object) -> None:
    global job_count
    job_count += 1


def write_job_count() -> None:
    """huey deletes a job before running it, so an empty queue does not prove completion."""
    Path(f"{os.getpid()}.count").write_text(str(job_count))


# A task's name includes its module, which differs when this file is the script.
count_job.__module__ = "huey_app"
enqueue_job = huey.task()(count_job)
huey.on_shutdown()(write_job_count)

if __name__ == "__main__":
    for line in Path(sys.argv[1]).read_text().splitlines():
        enqueue_job(json.loads(line))
