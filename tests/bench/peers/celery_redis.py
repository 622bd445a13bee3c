"""Celery on Redis, with its autoscaler."""

import time

from harness import install
from harness.execution_log import ExecutionLog
from harness.jobs import Jobs
from harness.processes import ProcessContext, check_count, wait_until
from harness.servers import create_temp_directory, start_redis
from harness.shiftboss import WARM_UP_SECONDS, Pool

NAME = "Celery 5.7.0"
TUNING = (
    "--prefetch-multiplier=128",
    "--without-gossip",
    "--without-mingle",
    "--without-heartbeat",
)


def time_burst(pool: Pool, jobs: Jobs) -> float:
    """Returns the seconds from the first enqueue on an idle pool to the last job's end."""
    python = install.install_python_packages()
    with create_temp_directory() as path, start_redis() as broker:
        execution_log = ExecutionLog(path / "execution_log")
        context = ProcessContext(
            path,
            {
                "PYTHONPATH": install.PEERS,
                "BENCH_BROKER": broker,
                "BENCH_EXECUTION_LOG": execution_log.path,
            },
        )
        command = (python, "-m", "celery", "--app=celery_app", "worker", *TUNING)
        autoscale_flag = f"--autoscale={pool.max_workers},{pool.min_workers}"
        with context.start_process(*command, autoscale_flag) as worker:
            wait_until("becoming ready", (path / "ready").exists, [worker])
            time.sleep(WARM_UP_SECONDS)
            start_time = float(
                context.run_process(python, "-m", "celery_app", jobs.write_file(path))
            )
            ends = execution_log.wait_for_entries("end", jobs.count, worker)
        check_count("jobs run by Celery", len({end.job_id for end in ends}), jobs.count)
    return ends[-1].seconds - start_time
