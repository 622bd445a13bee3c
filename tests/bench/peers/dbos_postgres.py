"""DBOS on PostgreSQL. Workflows are called directly, which is faster than its queues."""

from contextlib import ExitStack

from harness import install
from harness.bench import Bench
from harness.processes import ProcessContext, check_count
from harness.servers import create_temp_directory

NAME = "DBOS 3.9.0"
TUNINGS = ((2, 1), (2, 4), (2, 16), (4, 1), (4, 4))
"""The process counts, and the thread counts per process."""


def measure_step_rate(bench: Bench, run_count: int) -> float:
    """Returns the steps per second of the fastest of `TUNINGS`, excluding DBOS's startup."""
    return max(_measure_tuning(bench, run_count, *tuning) for tuning in TUNINGS)


def _measure_tuning(bench: Bench, run_count: int, process_count: int, thread_count: int) -> float:
    with create_temp_directory() as path, ExitStack() as stack:
        context, url = ProcessContext(path), bench.postgres.recreate_database()
        program = (install.install_python_packages(), install.PEERS / "dbos_app.py", url)
        context.run_process(*program, "setup", 0, 1)
        bench.flush_dirty_pages()
        processes = [
            stack.enter_context(
                context.start_process(*program, index, run_count // process_count, thread_count)
            )
            for index in range(process_count)
        ]
        failure_count = sum(process.child.wait() != 0 for process in processes)
        check_count("failed DBOS processes", failure_count, 0)
        times = [
            float(text) for process in processes for text in process.stdout.read_text().split()
        ]
    return 5 * run_count / (max(times) - min(times))
