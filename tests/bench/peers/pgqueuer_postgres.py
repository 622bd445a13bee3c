"""pgqueuer on PostgreSQL."""

import time
from contextlib import ExitStack

from harness.bench import Bench
from harness.jobs import Jobs
from harness.processes import ProcessContext, check_count, wait_until
from harness.servers import create_temp_directory

from peers.peer import Peer, Tuning, build_python_program

PEER = Peer(
    "pgqueuer 2.5.0",
    lambda: build_python_program("pgqueuer_app.py"),
    "select id from pgqueuer order by id desc limit 1",
)
# The argument is the batch size.
DRAIN = Tuning(2, (1000,))
PICKUP = Tuning(1, (10,))
SUSTAINED = Tuning(1, (1000,))


def measure_drain_rate(bench: Bench, jobs: Jobs) -> float:
    """Returns the jobs per second."""
    program = PEER.build_program()
    with create_temp_directory() as path, ExitStack() as stack:
        context = ProcessContext(path)
        url = PEER.create_database(bench, context)
        context.run_process(*program, "fill", url, jobs.write_file(path))
        bench.postgres.vacuum_analyze()
        bench.flush_dirty_pages()
        connection = stack.enter_context(bench.postgres.open_connection())
        start_time = time.monotonic()
        workers = [
            stack.enter_context(
                context.start_process(*program, "drain", url, *DRAIN.work_arguments)
            )
            for _ in range(DRAIN.process_count)
        ]
        # A worker exits when the queue is empty, so an early exit is not an error.
        end_time = wait_until(
            "finishing every job",
            lambda: (
                all(worker.child.poll() is not None for worker in workers)
                or not connection.run_query(PEER.unfinished_job_query)
            ),
            [],
        )
        completed_count_query = "select count(*) from pgqueuer_log where status = 'successful'"
        check_count(
            "jobs run by pgqueuer", int(connection.run_query(completed_count_query)), jobs.count
        )
    return jobs.count / (end_time - start_time)
