"""huey on SQLite, without fsync."""

import signal
import sqlite3
import time
from contextlib import closing

from harness import install
from harness.bench import Bench
from harness.jobs import Jobs
from harness.processes import ProcessContext, check_count, wait_until
from harness.servers import create_temp_directory

NAME = "huey 3.6.3"
TUNING = ("--workers=4", "--worker-type=process", "--quiet", "--no-periodic")


def measure_drain_rate(bench: Bench, jobs: Jobs) -> float:
    """Returns the jobs per second."""
    python = install.install_python_packages()
    with create_temp_directory() as path:
        context = ProcessContext(path, {"PYTHONPATH": install.PEERS})
        context.run_process(python, "-m", "huey_app", jobs.write_file(path))
        bench.flush_dirty_pages()
        command = (python, "-m", "huey.bin.huey_consumer", "huey_app.huey", *TUNING)
        start_time = time.monotonic()
        with (
            context.start_process(*command, stop_signal=signal.SIGINT) as consumer,
            closing(sqlite3.connect(path / "huey.db")) as connection,
        ):
            end_time = wait_until(
                "emptying its queue",
                lambda: not connection.execute("select 1 from task limit 1").fetchall(),
                [consumer],
            )
        job_counts = (int(file.read_text()) for file in path.glob("*.count"))
        check_count("jobs run by huey", sum(job_counts), jobs.count)
    return jobs.count / (end_time - start_time)
