"""Registers handlers, and selects the sequential or the concurrent job loop."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from shiftboss import _sequential
from shiftboss._channel import Channel
from shiftboss._handler import (
    Capacity,
    Handler,
    HandlerKind,
    is_async_callable,
    may_wrap_async_callable,
    unwrap_partial,
)
from shiftboss._isolation import Isolation
from shiftboss._job import Job
from shiftboss._json import Message
from shiftboss._signals import install_stop_handlers
from shiftboss._time import Duration
from shiftboss._validation import parse_integer, parse_name, parse_settings

F = TypeVar("F", bound=Callable[[Job], Any])

DEFAULT_SLOTS = 100


class Settings(TypedDict, total=False):
    """A handler's settings, which the config file and a job can override."""

    name: str
    queue: str
    max_attempts: int
    backoff: Duration | Sequence[Duration]
    timeout: Duration
    at_most_once: bool
    limit: str
    cost: int
    on_disconnect: Literal["stop", "continue"]
    on_buried: str
    permanent_errors: Sequence[type[BaseException]]


class Worker:
    """Runs up to `slots` concurrent jobs, at most `threads` of them synchronous."""

    def __init__(self, *, slots: int | None = None, threads: int = 1) -> None:
        self._slots = None if slots is None else parse_integer("slots", slots)
        self._threads = parse_integer("threads", threads)
        self._handlers: dict[str, Handler] = {}

    @overload
    def handler(self, function: F, /, **settings: Unpack[Settings]) -> F: ...

    @overload
    def handler(self, /, **settings: Unpack[Settings]) -> Callable[[F], F]: ...

    def handler(
        self, function: F | None = None, /, **settings: Unpack[Settings]
    ) -> F | Callable[[F], F]:
        """Registers `function` under `name`, by default `__name__`, and returns it unchanged."""
        announced_settings = parse_settings(settings)
        explicit_name = announced_settings.pop("name", None)
        permanent_errors = announced_settings.pop("permanent_errors", ())

        def register_function(function: F) -> F:
            if not callable(function):
                raise TypeError(f"to name a handler, write name={function!r}")
            name = explicit_name or parse_name("name", _get_default_name(function))
            if name in self._handlers:
                raise ValueError(f"there are two handlers named {name!r}")
            kind = HandlerKind.ASYNC if is_async_callable(function) else HandlerKind.SYNC
            self._handlers[name] = Handler(function, announced_settings, permanent_errors, kind)
            return function

        return register_function if function is None else register_function(function)

    def run(self) -> None:
        """Runs jobs until the supervisor closes the worker's input."""
        if _is_multiprocessing_import():
            return
        kinds = {handler.kind for handler in self._handlers.values()}
        if self._threads > 1 or kinds == {HandlerKind.ASYNC}:
            # Imported lazily: `asyncio` doubles the boot time of a synchronous worker.
            import asyncio

            return asyncio.run(self.serve())
        capacity, pending = self._get_capacity(), None
        is_sequential = HandlerKind.ASYNC not in kinds and _get_concurrency() in (None, 1)
        functions = (handler.function for handler in self._handlers.values())
        if (self._slots or _get_concurrency() or 1) > 1 and not (
            HandlerKind.ASYNC in kinds or any(map(may_wrap_async_callable, functions))
        ):
            print(
                "synchronous handlers run one at a time; for more, use Worker(threads=N)",
                file=sys.stderr,
            )
        install_stop_handlers()
        if is_sequential:
            channel, isolation = self._connect_to_supervisor({"clock": monotonic_ns() // 1000})
            pending = _sequential.run_jobs(channel, self._handlers, isolation)
            if pending is None:
                return
        # Imported before the state snapshot, so that any later import is attributable to a job.
        from shiftboss._concurrent import ConcurrentRunner

        if not is_sequential:
            channel, isolation = self._connect_to_supervisor(
                capacity.describe_slots(self._handlers)
            )
        runner = ConcurrentRunner(channel, self._handlers, isolation, capacity)
        runner.run_in_background(pending)

    async def serve(self) -> None:
        """Like `run`, for a caller in a running event loop."""
        if _is_multiprocessing_import():
            return
        from shiftboss._concurrent import ConcurrentRunner

        capacity = self._get_capacity()
        channel, isolation = self._connect_to_supervisor(capacity.describe_slots(self._handlers))
        await ConcurrentRunner(channel, self._handlers, isolation, capacity).serve_jobs()

    def _get_capacity(self) -> Capacity:
        slots = self._slots or _get_concurrency() or max(DEFAULT_SLOTS, self._threads)
        return Capacity(slots, self._threads)

    def _connect_to_supervisor(self, capabilities: Message) -> tuple[Channel, Isolation]:
        """Opens the pipes, records the process state, and sends `ready`."""
        channel = Channel()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)
        isolation = Isolation(channel)
        handlers = {name: handler.settings for name, handler in self._handlers.items()}
        ready = {"type": "ready", "protocol": 1, "pid": os.getpid(), "handlers": handlers}
        channel.send_message(ready | capabilities)
        return channel, isolation


def _get_default_name(function: object) -> str:
    function = function if hasattr(function, "__name__") else unwrap_partial(function)
    return getattr(function, "__name__", type(function).__name__)


def _get_concurrency() -> int | None:
    value = os.environ.get("SHIFTBOSS_CONCURRENCY")
    return int(value) if value else None


def _is_multiprocessing_import() -> bool:
    """Whether a `spawn` or `forkserver` child is importing the worker's main module."""
    module = sys.modules.get("multiprocessing.process")
    return bool(module and getattr(module.current_process(), "_inheriting", False))
