"""The job and response pipes between a worker and its supervisor."""

import os
import shlex
import sys
import threading

from shiftboss._json import Message, encode_json


def _open_pipe(descriptor: int, variable: str, flags: int) -> int:
    """Returns `descriptor` if it was inherited, else opens the path in `variable`."""
    # Removed so that a job's child processes cannot open the pipe.
    path = os.environ.pop(variable, None)
    # Under a sandbox or another user, `path` may be inaccessible and `descriptor` valid.
    if path and os.path.exists(path) and not _is_same_file(descriptor, path):
        return os.open(path, flags)
    os.set_inheritable(descriptor, False)
    return descriptor


def _is_same_file(descriptor: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


class Channel:
    def __init__(self) -> None:
        try:
            os.environ["SHIFTBOSS_WORKER"]
            # Opening one pipe may allocate the other's descriptor; `_is_same_file` detects that.
            jobs_descriptor = _open_pipe(3, "SHIFTBOSS_JOBS_PIPE", os.O_RDONLY)
            self._responses_descriptor = _open_pipe(4, "SHIFTBOSS_ANSWERS_PIPE", os.O_WRONLY)
        except (KeyError, OSError) as error:
            command = f"shiftboss work -- {shlex.join(sys.orig_argv)}"
            cause = f" ({error})" if isinstance(error, OSError) else ""
            print(
                f"this program is a Shiftboss worker; start it with `{command}`{cause}",
                file=sys.stderr,
            )
            raise SystemExit(2) from None
        self.jobs_pipe = open(jobs_descriptor, "rb", buffering=64 << 10)  # noqa: SIM115 (open until exit)
        self.is_forked = False
        self._descriptors = (jobs_descriptor, self._responses_descriptor)
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._detach_child)

    def write_lines(self, lines: bytes) -> None:
        """Blocks until every byte of `lines` is in the response pipe."""
        with self._lock:
            while lines:
                lines = lines[os.write(self._responses_descriptor, lines) :]

    def send_message(self, message: Message) -> None:
        if not self.is_forked:
            self.write_lines(encode_json(message) + b"\n")
        elif message["type"] == "log":
            print(message["message"], file=sys.stderr, flush=True)
        else:
            print("[progress from a child process is not stored]", file=sys.stderr)

    def read_available_bytes(self) -> bytes:
        """Makes `jobs_pipe` non-blocking, and returns its buffered and unread bytes."""
        os.set_blocking(self.jobs_pipe.fileno(), False)
        return self.jobs_pipe.read() or b""

    def discard_responses(self) -> None:
        """Discards later writes, so that jobs that fail during shutdown are not reported."""
        with self._lock:
            self._responses_descriptor = os.open(os.devnull, os.O_WRONLY)

    def _detach_child(self) -> None:
        """Closes both pipes in a forked child, but keeps their descriptors allocated."""
        if self.is_forked:
            return
        self.is_forked, self._lock = True, threading.Lock()
        null_descriptor = os.open(os.devnull, os.O_RDWR)
        for descriptor in self._descriptors:
            os.dup2(null_descriptor, descriptor, inheritable=False)
        os.close(null_descriptor)
