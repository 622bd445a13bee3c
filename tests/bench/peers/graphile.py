"""Graphile Worker on PostgreSQL: the Rust crate and the npm package."""

import time
from contextlib import ExitStack

from harness import install
from harness.bench import Bench
from harness.jobs import Jobs
from harness.processes import ProcessContext, check_count, wait_until
from harness.servers import create_temp_directory

from peers.peer import Peer, Tuning, build_node_program

JOBS_TABLE = "graphile_worker._private_jobs"
# graphile deletes a job's row only on completion. The newest job is deleted last, so each poll
# reads a single index entry.
NEWEST_JOB_QUERY = f"select id from {JOBS_TABLE} order by id desc limit 1"

CRATE = Peer("graphile_worker 0.14.1", lambda: (install.build_graphile_crate(),), NEWEST_JOB_QUERY)
NPM = Peer("graphile-worker 0.18.1", lambda: build_node_program("graphile.cjs"), NEWEST_JOB_QUERY)

# The arguments are the concurrency, the local queue's size and the batch delay in ms.
CRATE_DRAIN = Tuning(2, (24, 2000, 5))
CRATE_PICKUP = Tuning(1, (24, 2000, 5))
NPM_DRAIN = Tuning(2, (24, 2000, 0))
NPM_PICKUP = Tuning(1, (24, 2000, 0))
NPM_SUSTAINED = Tuning(1, (24, 2000, 50))
ENQUEUE_BATCH_SIZE = 10_000
ENQUEUE_CONNECTIONS = 2


def measure_drain_rate(bench: Bench, peer: Peer, tuning: Tuning, jobs: Jobs) -> float:
    """Returns the jobs per second."""
    with create_temp_directory() as path, ExitStack() as stack:
        context = ProcessContext(path)
        url = peer.create_database(bench, context)
        connection = stack.enter_context(bench.postgres.open_connection())
        spec = f"'{jobs.handler}', '{jobs.payload}'" + ", null" * 6
        added_count = connection.run_query(
            "select count(*) from graphile_worker.add_jobs(array("
            f"select ({spec})::graphile_worker.job_spec from generate_series(1, {jobs.count})))"
        )
        check_count("enqueued jobs", int(added_count), jobs.count)
        bench.postgres.vacuum_analyze()
        bench.flush_dirty_pages()
        start_time = time.monotonic()
        workers = [
            stack.enter_context(context.start_process(*command))
            for command in peer.build_worker_commands(url, tuning)
        ]
        end_time = wait_until(
            "finishing every job", lambda: not connection.run_query(NEWEST_JOB_QUERY), workers
        )
        return jobs.count / (end_time - start_time)


def measure_enqueue_rate(bench: Bench, jobs: Jobs) -> float:
    """Returns the jobs per second. The script reports the duration, excluding Node's startup."""
    with create_temp_directory() as path:
        context = ProcessContext(path)
        url = NPM.create_database(bench, context)
        file = jobs.write_file(path)
        bench.flush_dirty_pages()
        tuning = (ENQUEUE_BATCH_SIZE, ENQUEUE_CONNECTIONS)
        seconds = context.run_process(*NPM.build_program(), "add", url, jobs.handler, file, *tuning)
    with bench.postgres.open_connection() as connection:
        stored_count = int(connection.run_query(f"select count(*) from {JOBS_TABLE}"))
    check_count("enqueued jobs", stored_count, jobs.count)
    return jobs.count / float(seconds)
