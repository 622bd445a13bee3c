"""A job queue on PostgreSQL, as a program with the commands `migrate`, `work` and `stream`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from harness import install
from harness.bench import Bench
from harness.libraries import PYTHON_PATH
from harness.processes import Argument, ProcessContext
from harness.servers import create_temp_directory
from harness.stream import Stream, start_stream

Command = tuple[Argument, ...]


@dataclass(frozen=True)
class Tuning:
    process_count: int
    work_arguments: Command


@dataclass(frozen=True)
class Peer:
    name: str
    build_program: Callable[[], Command]
    unfinished_job_query: str
    """Returns a row unless every job is durably finished."""

    def create_database(self, bench: Bench, context: ProcessContext) -> str:
        url = bench.postgres.recreate_database()
        context.run_process(*self.build_program(), "migrate", url)
        return url

    def build_worker_commands(self, url: str, tuning: Tuning) -> list[Command]:
        return [(*self.build_program(), "work", url, *tuning.work_arguments)] * tuning.process_count

    @contextmanager
    def start_stream(
        self, bench: Bench, tuning: Tuning, producer_count: int = 1
    ) -> Iterator[Stream]:
        with create_temp_directory() as path:
            context = ProcessContext(path, {"BENCH_EXECUTION_LOG": path / "execution_log"})
            url = self.create_database(bench, context)
            bench.flush_dirty_pages()
            with (
                bench.postgres.open_connection() as connection,
                start_stream(
                    context,
                    self.build_worker_commands(url, tuning),
                    [(*self.build_program(), "stream", url)] * producer_count,
                    lambda: not connection.run_query(self.unfinished_job_query),
                ) as stream,
            ):
                yield stream


def build_python_program(script: str) -> Command:
    return ("env", PYTHON_PATH, install.install_python_packages(), install.PEERS / script)


def build_node_program(script: str) -> Command:
    node_path = f"NODE_PATH={install.install_node_peers()}"
    return ("env", node_path, "node", install.PEERS / "node" / script)
