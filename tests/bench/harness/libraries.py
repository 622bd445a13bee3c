"""The commands of Shiftboss's producer and worker in each language."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

from harness import install
from harness.bench import Bench
from harness.processes import Argument
from harness.shiftboss import Database, Pool, create_store, get_driver_path
from harness.stream import Stream, start_stream

PRODUCERS = install.ROOT / "tests/bench/producers"
WORKERS = install.ROOT / "tests/bench/workers"
PYTHON_PATH = f"PYTHONPATH={install.ROOT}/worker/python/src:{WORKERS}"
PYTHON = ("env", PYTHON_PATH, sys.executable, WORKERS / "worker.py")
NODE = ("node", WORKERS / "worker.mjs")
PHP = ("php", WORKERS / "worker.php")


class Library(StrEnum):
    RUST = "Rust"
    PYTHON = "Python"
    NODE = "Node"
    PHP = "PHP"
    SQL = "SQL"
    """A plain `INSERT`, with the Rust worker."""
    DISPATCH = "`dispatch`"
    """The operation of the CLI and the API, which bypasses the inbox, with the Rust worker."""

    def build_producer_command(self) -> tuple[Argument, ...]:
        match self:
            case Library.PYTHON:
                python = install.install_python_packages()
                return ("env", PYTHON_PATH, python, PRODUCERS / "producer.py")
            case Library.NODE:
                install.build_node_library()
                return ("node", PRODUCERS / "producer.mjs")
            case Library.PHP:
                return ("php", PRODUCERS / "producer.php")
            case Library.RUST:
                return (get_driver_path(), "produce")
            case Library.SQL:
                return (get_driver_path(), "insert")
            case Library.DISPATCH:
                return (get_driver_path(), "dispatch")

    def build_pool(self) -> Pool:
        worker = {Library.PYTHON: PYTHON, Library.NODE: NODE, Library.PHP: PHP}.get(self)
        return Pool(program=("--", *worker) if worker else ())

    @contextmanager
    def start_stream(
        self, bench: Bench, database: Database, producer_count: int = 1, config: str = ""
    ) -> Iterator[Stream]:
        producer = self.build_producer_command()
        with (
            create_store(bench, database, config) as shiftboss,
            start_stream(
                shiftboss.context,
                [(shiftboss.binary, "work", *self.build_pool().build_flags())],
                [(*producer, shiftboss.database_url)] * producer_count,
                lambda: not shiftboss.count_jobs("pending", "processing", "failed", "buried"),
            ) as stream,
        ):
            yield stream
