"""Starts, waits for and stops benchmark processes."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile

Argument = str | int | Path

TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 20


class BenchError(Exception):
    """A measurement failed or is invalid."""


@dataclass(frozen=True)
class Process:
    """A child process, and the files that receive its `stdout` and `stderr`."""

    child: subprocess.Popen[bytes]
    name: str
    stdout: Path
    stderr: Path

    def create_error(self, description: str) -> BenchError:
        log = self.stderr.read_text(errors="replace")[-2000:]
        return BenchError(f"`{self.name}` {description}\n{log}")

    def check_process_alive(self) -> None:
        if self.child.poll() is not None:
            raise self.create_error(f"exited early with status {self.child.returncode}")

    def stop_process(self, stop_signal: signal.Signals) -> None:
        self.child.send_signal(stop_signal)
        try:
            self.child.wait(STOP_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()
            raise self.create_error(
                f"ignored {stop_signal.name} for {STOP_TIMEOUT_SECONDS} s"
            ) from None


@dataclass(frozen=True)
class ProcessContext:
    """The working directory, extra environment variables and user for child processes."""

    path: Path
    environment: Mapping[str, str | Path] = field(default_factory=dict)
    user: str | None = None

    @contextmanager
    def start_process(
        self,
        *command: Argument,
        stop_signal: signal.Signals = signal.SIGTERM,
        stdin: int = subprocess.DEVNULL,
    ) -> Iterator[Process]:
        """Starts `command`, and sends it `stop_signal` when the context exits."""
        arguments = [str(argument) for argument in command]
        # Omitted so that the caller's environment cannot select a production database.
        inherited_variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("SHIFTBOSS_", "PG", "CELERY_"))
        }
        with NamedTemporaryFile() as stdout, NamedTemporaryFile() as stderr:
            try:
                child = subprocess.Popen(
                    arguments,
                    cwd=self.path,
                    env={**inherited_variables, **self.environment},
                    user=self.user,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            except FileNotFoundError:
                raise BenchError(f"`{arguments[0]}` is not installed") from None
            process = Process(child, " ".join(arguments), Path(stdout.name), Path(stderr.name))
            try:
                yield process
            finally:
                process.stop_process(stop_signal)

    def run_process(self, *command: Argument, timeout: int = TIMEOUT_SECONDS) -> str:
        """Returns the standard output of `command`. Raises on a timeout or a non-zero status."""
        with self.start_process(*command) as process:
            # `wait(timeout)` polls, whereas a pidfd becomes readable as soon as the process exits.
            pidfd = os.pidfd_open(process.child.pid)
            exited, _, _ = select.select([pidfd], [], [], timeout)
            os.close(pidfd)
            if not exited:
                raise process.create_error(f"did not finish in {timeout} s")
            if process.child.wait() != 0:
                raise process.create_error(f"exited with status {process.child.returncode}")
            return process.stdout.read_text()

    def time_process(self, *command: Argument) -> float:
        """Runs `command` and returns its duration in seconds."""
        start_time = time.monotonic()
        self.run_process(*command)
        return time.monotonic() - start_time


def wait_until(
    description: str,
    condition: Callable[[], bool],
    processes: Sequence[Process],
    poll_interval: float = 0.01,
) -> float:
    """Returns the start time of the first true `condition` call, to exclude its duration."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while (now := time.monotonic()) < deadline:
        if condition():
            return now
        for process in processes:
            process.check_process_alive()
        time.sleep(poll_interval)
    message = f"ran for {TIMEOUT_SECONDS} s without {description}"
    raise processes[0].create_error(message) if processes else BenchError(message)


def check_count(description: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise BenchError(f"expected {expected:,} {description}, found {actual:,}")
