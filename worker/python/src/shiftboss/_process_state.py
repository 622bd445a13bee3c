"""Process-wide state that a job can change, and its restoration to the values at boot.

`restore_snapshot` runs after every job, so it is optimized for the case that nothing changed.
"""

import _locale
import _signal  # type: ignore[import-not-found]
import _socket
import gc
import io
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import call
from typing import Any

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]

SIGNALS = (
    signal.SIGALRM,
    signal.SIGCHLD,
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGPIPE,
    signal.SIGPROF,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGVTALRM,
)
TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
STREAM_SETTINGS = ("encoding", "errors", "line_buffering", "write_through")
RESOURCE_LIMITS = ("AS", "CPU", "DATA", "FSIZE", "NOFILE", "NPROC")


def _read_interpreter_state() -> tuple[Any, ...]:
    return (
        sys.getrecursionlimit(),
        sys.get_int_max_str_digits(),
        gc.isenabled(),
        _socket.getdefaulttimeout(),
        sys.stdin,
        sys.stdout,
        sys.stderr,
    )


def _list_libc_accessors() -> list[Accessors]:
    accessors: list[Accessors] = [(partial(_locale.setlocale, _locale.LC_ALL),) * 2]
    # `signal.getsignal` is 20 times slower. `None` is a C handler, which cannot be restored.
    return accessors + [
        (partial(_signal.getsignal, int(number)), partial(_signal.signal, int(number)))
        for number in SIGNALS
        if _signal.getsignal(number) is not None
    ]


def _read_resource_limits() -> dict[int, tuple[int, int]]:
    was_imported = "resource" in sys.modules
    import resource

    if not was_imported:
        # `_list_module_hooks` checks the limits only if the application imported `resource`.
        del sys.modules["resource"]
    resource_ids = (getattr(resource, f"RLIMIT_{name}") for name in RESOURCE_LIMITS)
    return {resource_id: resource.getrlimit(resource_id) for resource_id in resource_ids}


class ProcessState:
    def __init__(self) -> None:
        self._resource_limits = _read_resource_limits()
        accessors = _list_libc_accessors()
        self._getters = [getter for getter, _ in accessors]
        self._setters = [setter for _, setter in accessors]
        self._values = list(map(call, self._getters))
        self._directory = os.open(".", os.O_PATH)
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        # A timer that is armed at boot belongs to the application, such as a profiler.
        self._timers = [timer for timer in TIMERS if not signal.getitimer(timer)[0]]
        self._cancels_alarm = signal.ITIMER_REAL in self._timers
        self._signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        self._live_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        self._environment = self._live_environment.copy()
        self._warning_filters = list(warnings.filters)
        self._streams = [sys.stdout, sys.stderr]
        self._stream_descriptors = [os.dup(1), os.dup(2)]
        self._stream_settings: dict[object, dict[str, Any]] = {}
        for stream in self._streams:
            self._intercept_reconfigure(stream)
        self._interpreter_state = _read_interpreter_state()
        # `None` forces the next `restore_snapshot` to restore the interpreter state.
        self._expected_state: tuple[Any, ...] | None = self._interpreter_state
        self._module_count = len(sys.modules)
        self._module_hooks = self._list_module_hooks()

    def restore_snapshot(self, may_have_made_syscall: bool = True) -> None:
        """Raises `OSError` or `ValueError` if a change is irreversible.

        Kernel state costs several system calls to check, so it is skipped unless
        `may_have_made_syscall` is true.
        """
        if _read_interpreter_state() != self._expected_state:
            self._restore_interpreter_state()
        try:
            sys.stdout.flush()
            sys.stderr.flush()
        except (OSError, ValueError):
            self._restore_interpreter_state()
        if not may_have_made_syscall:
            return
        if self._cancels_alarm:
            _signal.alarm(0)
        os.fchdir(self._directory)
        os.umask(self._umask)
        if len(sys.modules) != self._module_count:
            self._record_new_imports()
        if self._live_environment != self._environment:
            self._restore_environment()
        if warnings.filters != self._warning_filters:
            warnings.resetwarnings()
            warnings.filters.extend(self._warning_filters)  # type: ignore[attr-defined]
        if list(map(call, self._getters)) != self._values:
            self._restore_libc_state()
        for hook in self._module_hooks:
            hook()

    def _restore_interpreter_state(self) -> None:
        max_depth, max_digits, is_gc_enabled, timeout, stdin, *_ = self._interpreter_state
        sys.setrecursionlimit(max_depth)
        sys.set_int_max_str_digits(max_digits)
        (gc.enable if is_gc_enabled else gc.disable)()
        _socket.setdefaulttimeout(timeout)
        sys.stdin = stdin
        self._restore_streams()
        self._expected_state = _read_interpreter_state()

    def _intercept_reconfigure(self, stream: object) -> None:
        """Wraps `stream.reconfigure` to record changes, which avoids polling for them."""
        if not isinstance(stream, io.TextIOWrapper):
            return
        settings = {name: getattr(stream, name) for name in STREAM_SETTINGS}

        def reconfigure_stream(**changes: Any) -> None:
            type(stream).reconfigure(stream, **changes)
            # `newline` is not readable, so the standard streams' default is restored.
            self._stream_settings[stream] = settings | {"newline": "\n"}
            self._expected_state = None

        vars(stream)["reconfigure"] = reconfigure_stream

    def _restore_libc_state(self) -> None:
        for timer in self._timers:
            signal.setitimer(timer, 0)
        for getter, setter, value in zip(self._getters, self._setters, self._values):
            if getter() != value:
                setter(value)
        if threading.current_thread() is threading.main_thread():
            signal.pthread_sigmask(signal.SIG_SETMASK, self._signal_mask)

    def _restore_streams(self) -> None:
        for index, name in enumerate(("stdout", "stderr")):
            original, current = self._streams[index], getattr(sys, name)
            with suppress(Exception):
                current.flush()
                if current is not original and current.buffer is original.buffer:
                    # Finalizing the job's wrapper would close the shared buffer.
                    current.detach()
            setattr(sys, name, original)
            # Finalizing a stream from `open(1)` closes the descriptor, so it must precede `dup2`.
            del current
            os.dup2(self._stream_descriptors[index], index + 1)
            try:
                original.flush()
                if settings := self._stream_settings.pop(original, None):
                    type(original).reconfigure(original, **settings)  # type: ignore[union-attr]
            except ValueError:
                self._streams[index] = _open_standard_stream(index + 1)
                self._intercept_reconfigure(self._streams[index])
                setattr(sys, name, self._streams[index])

    def _restore_environment(self) -> None:
        for name in self._live_environment.keys() - self._environment.keys():
            del os.environb[name]
        os.environb.update(self._environment)
        time.tzset()

    def _record_new_imports(self) -> None:
        """Retains new environment variables, because the module that set them runs only once."""
        self._environment = self._live_environment | self._environment
        self._module_count = len(sys.modules)
        self._module_hooks = self._list_module_hooks()

    def _list_module_hooks(self) -> list[Callable[[], object]]:
        hooks: list[Callable[[], object]] = []
        if "resource" in sys.modules:
            hooks.append(self._restore_resource_limits)
        if faulthandler := sys.modules.get("faulthandler"):
            hooks.append(faulthandler.cancel_dump_traceback_later)
        if events := sys.modules.get("asyncio.events"):
            hooks.append(partial(_reset_closed_event_loop, events))
        return hooks

    def _restore_resource_limits(self) -> None:
        import resource

        for resource_id, limits in self._resource_limits.items():
            if resource.getrlimit(resource_id) != limits:
                resource.setrlimit(resource_id, limits)


def _open_standard_stream(descriptor: int) -> io.TextIOWrapper:
    return open(descriptor, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)


def _reset_closed_event_loop(events: Any) -> None:
    """Undoes `asyncio.run` and `loop.close`, after which `get_event_loop` is unusable."""
    local = getattr(getattr(events, "_event_loop_policy", None), "_local", None)
    if local is not None and (local._loop is None or local._loop.is_closed()):
        local._loop, local._set_called = None, False
