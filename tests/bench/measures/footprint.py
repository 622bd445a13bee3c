"""Shiftboss's memory and CPU usage when idle, under a large backlog and with large data."""

import json
import re
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

from harness import install, procfs
from harness.bench import Bench
from harness.jobs import Jobs, build_noop_jobs
from harness.processes import BenchError, check_count, wait_until
from harness.report import Floor, Row, build_absolute_row
from harness.shiftboss import (
    NOTIFYING_DATABASES,
    TRUE_HANDLER_CONFIG,
    Database,
    Pool,
    Shiftboss,
    create_store,
)

IDLE_SECONDS = 10
BACKLOGS = {
    "500,000 small jobs": [build_noop_jobs(500_000)],
    # The large payloads arrive after the claim size has adapted to small ones.
    "small and 1 MiB jobs": [build_noop_jobs(30_000), build_noop_jobs(100, 2**20)] * 2,
}
BASE_MIB, PAYLOAD_BUDGET_MIB = 64, 128
MAX_PAYLOAD = json.dumps("x" * (8 * 2**20 - 2))
PAYLOAD_WORKER = install.ROOT / "tests/libraries/payload_worker.py"
# A child's `ru_maxrss` starts at the RSS of its parent, so a small process starts the command.
PRINT_CHILD_PEAK_RSS = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def _sample_idle_usage(bench: Bench, database: Database, pool: Pool) -> tuple[float, float]:
    """Returns the process tree's PSS in MiB, and its CPU usage in percent of a core."""
    with (
        create_store(bench, database, TRUE_HANDLER_CONFIG) as shiftboss,
        shiftboss.start_supervisor(pool) as supervisor,
    ):
        tree = procfs.list_process_tree(supervisor.child.pid)
        initial_cpu_seconds = sum(map(procfs.read_cpu_seconds, tree))
        time.sleep(IDLE_SECONDS)
        if procfs.list_process_tree(supervisor.child.pid) != tree:
            raise BenchError("processes started or ended in an idle pool")
        cpu_seconds_used = sum(map(procfs.read_cpu_seconds, tree)) - initial_cpu_seconds
        return sum(map(procfs.read_pss_mib, tree)), 100 * cpu_seconds_used / IDLE_SECONDS


def _measure_idle_usage(bench: Bench, label: str, database: Database, pool: Pool) -> list[Row]:
    pss, cpu = zip(*bench.repeat_trial(label, partial(_sample_idle_usage, bench, database, pool)))
    return [
        build_absolute_row(f"{label}: PSS", median(pss), "MiB", Floor("at most", 16)),
        build_absolute_row(f"{label}: CPU", median(cpu), "% of a core", Floor("at most", 0.3)),
    ]


def _measure_peak_rss_mib(bench: Bench, database: Database, backlog: list[Jobs]) -> float:
    with create_store(bench, database) as shiftboss:
        for jobs in backlog:
            shiftboss.dispatch_jobs(jobs)
        # Uses `work` instead of `flush`, because VmHWM is readable only before the process exits.
        with shiftboss.start_supervisor(Pool()) as supervisor:
            shiftboss.wait_for_completion(supervisor)
            return procfs.read_peak_rss_mib(supervisor.child.pid)


def _build_payload_pool(worker_count: int, slot_count: int = 100) -> Pool:
    program = ("--concurrency", slot_count, "--", sys.executable, PAYLOAD_WORKER, 0)
    return Pool(worker_count, worker_count, program=program)


def _measure_large_jobs(shiftboss: Shiftboss, jobs: Jobs, pool: Pool) -> float:
    shiftboss.dispatch_jobs(jobs)
    with shiftboss.start_supervisor(pool) as supervisor:
        shiftboss.wait_for_completion(supervisor)
        return procfs.read_peak_rss_mib(supervisor.child.pid)


def _measure_slow_readers(shiftboss: Shiftboss) -> float:
    shiftboss.dispatch_jobs(Jobs("consume", MAX_PAYLOAD, 1))
    token = shiftboss.run_command("token", "add", "bench", "--role=viewer").strip()
    with shiftboss.context.start_process(shiftboss.binary, "serve", "--port=0") as server:
        find_urls = partial(re.findall, r"(http://\S+)/\n")
        wait_until("listening", lambda: bool(find_urls(server.stderr.read_text())), [server])
        url = f"{find_urls(server.stderr.read_text())[0]}/v1/jobs/1"

        def read_job_slowly(_index: int) -> bool:
            request, byte_count = Request(url, headers={"Authorization": f"Bearer {token}"}), 0
            with build_opener(ProxyHandler({})).open(request) as response:
                while chunk := response.read(256 * 2**10):
                    byte_count += len(chunk)
                    time.sleep(0.05)
            return byte_count > len(MAX_PAYLOAD)

        with ThreadPoolExecutor(100) as clients:
            check_count("complete responses", sum(clients.map(read_job_slowly, range(100))), 100)
        return procfs.read_peak_rss_mib(server.child.pid)


def _measure_missed_ticks(shiftboss: Shiftboss) -> float:
    flags = ("--every=1h", "--missed=all", "--overlap=allow", "--queue=unserved")
    for index in range(50):
        payload = f"--payload={json.dumps('x' * 10_000)}"
        shiftboss.run_command("schedule", "add", "consume", f"--name=s{index}", payload, *flags)
    with closing(sqlite3.connect(shiftboss.database_url, isolation_level=None)) as connection:
        connection.execute("UPDATE shiftboss_schedules SET next_at = 0, wake_at = 0")
    with shiftboss.start_supervisor(_build_payload_pool(1)) as supervisor:
        wait_until("ticking", lambda: shiftboss.count_jobs("pending") >= 50_000, [supervisor], 0.5)
        return procfs.read_peak_rss_mib(supervisor.child.pid)


def _measure_attempt_commands(shiftboss: Shiftboss) -> float:
    """Returns the highest peak RSS of the commands that print all attempts of one job."""
    shiftboss.run_command("dispatch", "fail", "--max-attempts=1548", "--backoff=0")
    with shiftboss.start_supervisor(_build_payload_pool(1)) as supervisor:
        wait_until(
            "burying the job", lambda: shiftboss.count_jobs("buried") == 1, [supervisor], 0.5
        )
    commands = ("inspect 1", "inspect 1 --json", "list --with-attempts --json", "log --all --json")
    run_command = partial(shiftboss.context.run_process, sys.executable, "-c", PRINT_CHILD_PEAK_RSS)
    return max(float(run_command(shiftboss.binary, *command.split())) for command in commands)


def _measure_large_data(bench: Bench) -> Iterator[Row]:
    def build_row(
        name: str, database: Database, measure: Callable[[Shiftboss], float], max_mib: int
    ) -> Row:
        with create_store(bench, database) as shiftboss:
            peak_mib = measure(shiftboss)
        return build_absolute_row(f"{name}, {database}", peak_mib, "MiB", Floor("at most", max_mib))

    max_mib = BASE_MIB + PAYLOAD_BUDGET_MIB
    backlogs = {
        "60 payloads of 8 MiB": (Jobs("consume", MAX_PAYLOAD, 60), _build_payload_pool(1)),
        "60 results of 8 MiB": (Jobs("return_result", "{}", 60), _build_payload_pool(20, 3)),
        "600,000 follow-up jobs": (Jobs("dispatch_small", "{}", 1), _build_payload_pool(1)),
    }
    for database in Database:
        for label, (jobs, pool) in backlogs.items():
            measure = partial(_measure_large_jobs, jobs=jobs, pool=pool)
            yield build_row(f"Supervisor's peak RSS, {label}", database, measure, max_mib)
        name = "Server's peak RSS, 100 slow readers of 8 MiB"
        yield build_row(name, database, _measure_slow_readers, max_mib)
    name = "Supervisor's peak RSS, 50,000 missed ticks of 10 KB"
    yield build_row(name, Database.SQLITE, _measure_missed_ticks, max_mib)
    name = "Commands' peak RSS, 1,548 attempts of 500 KB"
    yield build_row(name, Database.SQLITE, _measure_attempt_commands, BASE_MIB)


def measure_memory(bench: Bench) -> Iterator[Row]:
    for database in NOTIFYING_DATABASES:
        yield from _measure_idle_usage(bench, f"Idle, {database}", database, Pool(is_built_in=True))
        for label, backlog in BACKLOGS.items():
            name = f"Supervisor's peak RSS, {label}, {database}"
            peaks = bench.repeat_trial(
                name, partial(_measure_peak_rss_mib, bench, database, backlog)
            )
            yield build_absolute_row(name, max(peaks), "MiB", Floor("at most", 64))
    yield from _measure_large_data(bench)


def measure_idle_pool(bench: Bench) -> Iterator[Row]:
    pool = Pool(4, 32, is_built_in=True)
    yield from _measure_idle_usage(bench, "Idle, pool 4 to 32", Database.SQLITE, pool)
