"""Runs the Shiftboss CLI against a temporary store."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from harness import install, procfs
from harness.bench import Bench
from harness.execution_log import ExecutionLog
from harness.jobs import Jobs
from harness.processes import Argument, Process, ProcessContext, check_count, wait_until
from harness.servers import create_temp_directory

DRIVER = "shiftboss-bench"
TRUE_HANDLER_CONFIG = '[handlers.noop]\ncommand = ["true"]\n'
WARM_UP_SECONDS = 0.5
IDLE_GRACE_SECONDS = 15
"""Shiftboss's default idle grace period, which the benchmarks do not override."""


class Database(StrEnum):
    POSTGRES = "PostgreSQL"
    SQLITE = "SQLite"
    MARIADB = "MariaDB"


NOTIFYING_DATABASES = (Database.POSTGRES, Database.SQLITE)
"""The databases with enqueue notifications, which have their own floors."""


def get_driver_path() -> Path:
    return install.build_shiftboss() / DRIVER


@dataclass(frozen=True)
class Pool:
    min_workers: int = 4
    max_workers: int = 4
    boot_ms: int = 0
    is_built_in: bool = False
    """Whether to use the built-in command worker instead of the benchmark driver."""
    program: tuple[Argument, ...] = ()
    """Overrides the worker: optional `work` flags, then `--` and the command."""

    def build_flags(self) -> list[Argument]:
        size_flags: list[Argument] = ["--workers", self.max_workers]
        if self.min_workers != self.max_workers:
            size_flags = ["--min-workers", self.min_workers, "--max-workers", self.max_workers]
        program = self.program or ("--", get_driver_path(), "worker", self.boot_ms)
        return size_flags if self.is_built_in else [*size_flags, *program]


@dataclass
class Shiftboss:
    binary: Path
    context: ProcessContext
    database_url: str
    execution_log: ExecutionLog
    enqueued_count: int = 0

    def run_command(self, *arguments: Argument) -> str:
        return self.context.run_process(self.binary, *arguments)

    def time_command(self, *arguments: Argument) -> float:
        return self.context.time_process(self.binary, *arguments)

    def dispatch_jobs(self, jobs: Jobs, *flags: str) -> float:
        """Enqueues `jobs`, and returns the command's start time."""
        file = jobs.write_file(self.context.path)
        start_time = time.monotonic()
        self.run_command("dispatch", jobs.handler, "--from", file, *flags)
        self.enqueued_count += jobs.count
        return start_time

    def count_jobs(self, *statuses: str) -> int:
        queues = json.loads(self.run_command("status", "--json"))["queues"]
        return sum(int(queue[status]) for queue in queues for status in statuses)

    def drain_backlog(self, pool: Pool) -> float:
        """Returns the duration of `flush` in seconds, after checking that all jobs completed."""
        seconds = self.time_command("flush", *pool.build_flags())
        check_count("completed jobs", self.count_jobs("completed"), self.enqueued_count)
        return seconds

    def wait_for_completion(self, supervisor: Process) -> None:
        wait_until(
            "finishing every job",
            lambda: self.count_jobs("completed") + self.count_jobs("buried") >= self.enqueued_count,
            [supervisor],
            poll_interval=0.1,
        )
        check_count("completed jobs", self.count_jobs("completed"), self.enqueued_count)

    def wait_for_last_end(self, supervisor: Process) -> float:
        """Returns the timestamp of the last job's `end` entry in the execution log."""
        return self.execution_log.wait_for_entries("end", self.enqueued_count, supervisor)[
            -1
        ].seconds

    @contextmanager
    def start_supervisor(self, pool: Pool) -> Iterator[Process]:
        """Yields a supervisor after its workers boot. On exit, waits for all jobs to complete."""
        with self.context.start_process(self.binary, "work", *pool.build_flags()) as supervisor:
            wait_until(
                "starting its workers",
                lambda: len(procfs.list_children(supervisor.child.pid)) >= pool.min_workers,
                [supervisor],
            )
            time.sleep(pool.boot_ms / 1000 + WARM_UP_SECONDS)
            yield supervisor
            supervisor.check_process_alive()
            self.wait_for_completion(supervisor)


@contextmanager
def create_store(
    bench: Bench, database: Database = Database.SQLITE, config: str = ""
) -> Iterator[Shiftboss]:
    with create_temp_directory() as path:
        (path / "shiftboss.toml").write_text(config)
        if database is Database.POSTGRES:
            database_url = bench.postgres.recreate_database()
        elif database is Database.MARIADB:
            database_url = bench.mariadb.recreate_database()
        else:
            database_url = str(path / "shiftboss.db")
        execution_log = ExecutionLog(path / "execution_log")
        context = ProcessContext(
            path, {"SHIFTBOSS_DATABASE": database_url, "BENCH_EXECUTION_LOG": execution_log.path}
        )
        shiftboss = Shiftboss(
            install.build_shiftboss() / "shiftboss", context, database_url, execution_log
        )
        shiftboss.run_command("migrate")
        bench.flush_dirty_pages()
        yield shiftboss
