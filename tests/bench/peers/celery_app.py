"""The Celery application. As a script, enqueues a job for each line of a file."""

import json
import os
import sys
import time
from pathlib import Path

from celery import Celery, signals  # type: ignore

app = Celery("celery_app", broker=os.environ["BENCH_BROKER"])
app.conf.task_ignore_result = True


def sleep_and_record_job(job_id: int, ms: int) -> None:
    time.sleep(ms / 1000)
    with open(os.environ["BENCH_EXECUTION_LOG"], "a") as execution_log:
        execution_log.write(f"end {job_id} {os.getpid()} {time.monotonic_ns()}\n")


def announce_ready(**_: object) -> None:
    Path("ready").touch()


task = app.task(name="sleep")(sleep_and_record_job)
signals.worker_ready.connect(announce_ready)

if __name__ == "__main__":
    lines = Path(sys.argv[1]).read_text().splitlines()
    with app.producer_or_acquire() as producer:
        # The start time excludes interpreter startup and connecting to Redis.
        producer.connection.ensure_connection()
        print(time.monotonic())
        for job_id, line in enumerate(lines):
            task.apply_async([job_id], json.loads(line), producer=producer)
