"""Temporary PostgreSQL, MariaDB and Redis servers on the loopback interface."""

import os
import re
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from harness.processes import BenchError, ProcessContext, wait_until

HOST = "127.0.0.1"


@contextmanager
def create_temp_directory() -> Iterator[Path]:
    # /tmp is often a tmpfs, where `fsync` has no cost.
    with TemporaryDirectory(prefix="bench-", dir="/var/tmp") as path:
        yield Path(path)


def _find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


@dataclass(frozen=True)
class Connection:
    """A persistent psql session, so that polling starts no process and opens no connection."""

    psql: subprocess.Popen[str]

    def run_query(self, statement: str) -> str:
        """Runs a statement that returns one row or none."""
        assert self.psql.stdin and self.psql.stdout
        print(f"{statement};\n\\echo .", file=self.psql.stdin, flush=True)
        row = ""
        for line in self.psql.stdout:
            if line == ".\n":
                return row
            row = line.strip()
        raise BenchError(f"PostgreSQL rejected `{statement[:200]}`")


@dataclass(frozen=True)
class Postgres:
    bin_directory: Path
    port: int

    def get_url(self, database: str = "bench") -> str:
        return f"postgres://bench@{HOST}:{self.port}/{database}"

    @contextmanager
    def open_connection(self, database: str = "bench") -> Iterator[Connection]:
        flags = ["-XqAt", "--set=ON_ERROR_STOP=1", self.get_url(database)]
        with subprocess.Popen(
            [self.bin_directory / "psql", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={},
        ) as psql:
            yield Connection(psql)

    def recreate_database(self) -> str:
        with self.open_connection("postgres") as connection:
            connection.run_query("set client_min_messages = warning")
            connection.run_query("drop database if exists bench with (force)")
            connection.run_query("create database bench")
        return self.get_url()

    def vacuum_analyze(self) -> None:
        """Updates planner statistics, without which graphile_worker's throughput halves."""
        with self.open_connection() as connection:
            connection.run_query("vacuum analyze")

    def run_pgbench(self, statement: str, client_count: int, seconds: int) -> int:
        """Returns the commit count of clients that repeat the prepared `statement`."""
        flags = (f"-c{client_count}", "-j2", f"-T{seconds}", "-n", "-Mprepared", "-fscript.sql")
        with create_temp_directory() as path:
            (path / "script.sql").write_text(statement)
            output = ProcessContext(path).run_process(
                self.bin_directory / "pgbench", *flags, self.get_url(), timeout=seconds + 60
            )
        return int(re.findall(r"actually processed: (\d+)", output)[0])

    def run_checkpoint(self) -> None:
        with self.open_connection("postgres") as connection:
            connection.run_query("checkpoint")


def _find_postgres_bin_directory() -> Path:
    initdb_paths = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    newest = max(initdb_paths, key=lambda path: float(path.parts[-3]), default=None)
    if newest is None:
        raise BenchError("no PostgreSQL server found: install the package `postgresql`")
    return newest.parent


@contextmanager
def _create_server_context() -> Iterator[ProcessContext]:
    with create_temp_directory() as directory:
        # The servers do not start as root.
        user = "nobody" if os.geteuid() == 0 else None
        if user:
            shutil.chown(directory, user)
        yield ProcessContext(directory, user=user)


@contextmanager
def start_postgres(*flags: str) -> Iterator[Postgres]:
    server = Postgres(_find_postgres_bin_directory(), _find_free_port())
    with _create_server_context() as context:
        directory = context.path
        context.run_process(
            server.bin_directory / "initdb", "-Ubench", "-EUTF8", "--no-locale", directory
        )
        with context.start_process(
            server.bin_directory / "postgres",
            f"-D{directory}",
            f"--listen_addresses={HOST}",
            f"--port={server.port}",
            "--unix_socket_directories=",
            "--shared_buffers=1GB",
            *flags,
            stop_signal=signal.SIGINT,
        ) as process:
            wait_until(
                "accepting connections",
                lambda: "ready to accept" in process.stderr.read_text(),
                [process],
            )
            yield server


@dataclass(frozen=True)
class MariaDB:
    context: ProcessContext
    port: int

    def run_query(self, statement: str) -> str:
        flags = ("--no-defaults", "-uroot", "--socket=data/socket", "-Ne")
        return self.context.run_process("mariadb", *flags, statement).strip()

    def recreate_database(self) -> str:
        self.run_query("drop database if exists bench; create database bench")
        return f"mysql://root@{HOST}:{self.port}/bench"


@contextmanager
def start_mariadb() -> Iterator[MariaDB]:
    with _create_server_context() as context:
        server = MariaDB(context, _find_free_port())
        options = ("--no-defaults", f"--datadir={context.path}/data")
        context.run_process(
            "mariadb-install-db", *options, "--auth-root-authentication-method=normal"
        )
        with context.start_process(
            "/usr/sbin/mariadbd",
            *options,
            f"--bind-address={HOST}",
            f"--port={server.port}",
            "--socket=socket",
            "--innodb-buffer-pool-size=1G",
            "--max-connections=400",
        ) as process:
            wait_until(
                "accepting connections",
                lambda: "ready for connections" in process.stderr.read_text(),
                [process],
            )
            yield server


@contextmanager
def start_redis() -> Iterator[str]:
    """Yields the URL of a server with persistence disabled, its fastest configuration."""
    port = _find_free_port()
    flags = ("--bind", HOST, "--port", port, "--save", "")
    with (
        create_temp_directory() as directory,
        ProcessContext(directory).start_process("redis-server", *flags) as process,
    ):
        wait_until(
            "accepting connections",
            lambda: "Ready to accept" in process.stdout.read_text(),
            [process],
        )
        yield f"redis://{HOST}:{port}"
