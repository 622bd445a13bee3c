"""Isolates each job from the process state that earlier jobs changed."""

import contextvars
import os
import sys
import traceback
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, NoReturn

from shiftboss import _django
from shiftboss._channel import Channel
from shiftboss._connections import ApplicationConnections
from shiftboss._handler import (
    JSON_TYPES,
    EventLoopRequired,
    Handler,
    requires_event_loop,
    resolve_result,
)
from shiftboss._job import Job
from shiftboss._process_state import ProcessState
from shiftboss._running_jobs import RunningJobs
from shiftboss._signals import Termination
from shiftboss._timers import install_timer_guard

ROLLBACK_WARNING = "[the job left a database transaction open; it was rolled back]"


class Isolation:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.running_jobs = RunningJobs()
        install_timer_guard(channel, self.running_jobs)
        self._process_state = ProcessState()
        self._connections = ApplicationConnections()
        self._scanned_handlers: set[str] = set()
        self._django: _django.DjangoConnections | None = None
        self._context = contextvars.copy_context()
        # The decimal context is a context variable, but it is also mutable.
        self._decimal = sys.modules.get("decimal")
        self._decimal_context = self._decimal and self._decimal.getcontext().copy()
        self.create_context: Callable[[], contextvars.Context] = (
            self._create_decimal_context if self._decimal else self._context.copy
        )
        self._min_syscall_ns = _measure_min_syscall_ns()
        self.restart_reason: str | None = None
        """Set when this process must exit instead of running another job."""

    def _create_decimal_context(self) -> contextvars.Context:
        context = self._context.copy()
        decimal: Any = self._decimal
        decimal_context: Any = self._decimal_context
        context.run(decimal.setcontext, decimal_context.copy())
        return context

    def request_health_checks(self) -> None:
        if "django.db" in sys.modules:
            self._django = self._django or _django.DjangoConnections(self.running_jobs)
            self._django.request_health_checks()

    def call_handler(
        self, handler: Handler, job: Job, context: contextvars.Context
    ) -> tuple[Any, BaseException | None, bool]:
        """Calls `handler` in this thread, outside any event loop.

        Returns its result, its exception, and whether it ran long enough to make a system call.
        """
        error, may_have_made_syscall = None, True
        try:
            if "django.db" in sys.modules:
                self.request_health_checks()
            start_time = monotonic_ns()
            result = context.run(handler.function, job)
            duration = monotonic_ns() - start_time
            if type(result) in JSON_TYPES:
                may_have_made_syscall = duration >= self._min_syscall_ns
            else:
                result = context.run(resolve_result, result)
        except Termination:
            raise
        except BaseException as exception:
            result, error = None, exception
            if requires_event_loop(handler.function, exception):
                result, error = EventLoopRequired, None
        if self._channel.is_forked:
            _exit_forked_child(error)
        if "django.db" in sys.modules and _django.release_thread_connections():
            job.log(ROLLBACK_WARNING)
        return result, error, may_have_made_syscall

    def restore_process_state(self, may_have_made_syscall: bool = True) -> None:
        try:
            self._process_state.restore_snapshot(may_have_made_syscall)
        except (OSError, ValueError) as error:
            self.restart_reason = f"the process state cannot be restored ({error})"

    def reset_connections(
        self, handler_name: str, job: Job, has_failed: bool, is_only_job: bool = True
    ) -> None:
        """`is_only_job` means that no other job runs or starts during the call."""
        connections = self._connections
        if handler_name not in self._scanned_handlers:
            # A lazy connection is usually opened by the first job of a handler.
            self._scanned_handlers.add(handler_name)
            connections.scan_heap()
        elif has_failed:
            connections.scan_heap_if_due()
        if connections.connections:
            if connections.roll_back_transactions(has_failed, is_only_job):
                job.log(ROLLBACK_WARNING)
            if has_failed and connections.has_broken_connection():
                self.restart_reason = "the application holds a broken database connection"

    def exit_for_restart(self, last_responses: bytes) -> NoReturn:
        """Exits without waiting for threads, so that the supervisor replaces the worker."""
        os.write(2, f"the worker is restarting: {self.restart_reason}\n".encode())
        self._channel.write_lines(last_responses)
        os._exit(1)


def _measure_min_syscall_ns() -> int:
    """Returns a lower bound on the duration of a handler that makes a system call."""
    context, durations = contextvars.copy_context(), []
    for _ in range(200):
        start_time = monotonic_ns()
        context.run(os.getppid)
        durations.append(monotonic_ns() - start_time)
    return min(durations)


def _exit_forked_child(error: BaseException | None) -> NoReturn:
    """Exits a child of `os.fork` whose handler has returned, so that it runs no other job."""
    status = 0
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = error.code or 0
        elif error is not None:
            status = 1
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
