"""A registered handler, and the rules that decide whether a call to it is asynchronous."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from shiftboss._job import Job
from shiftboss._json import Message

JSON_TYPES = frozenset({type(None), dict, list, str, int, float, bool})


class HandlerKind(Enum):
    SYNC = auto()
    """A regular function whose last call, if any, returned a value."""
    WRAPPER = auto()
    """A regular function whose last call returned an awaitable."""
    ASYNC = auto()
    """A function that must be called in the event loop."""


@dataclass(slots=True)
class Handler:
    function: Callable[[Job], Any]
    settings: Message
    permanent_errors: tuple[type[BaseException], ...]
    kind: HandlerKind


@dataclass(frozen=True, slots=True)
class Capacity:
    slots: int
    """The maximum number of concurrent jobs."""
    threads: int
    """The maximum number of concurrent jobs with a synchronous handler."""

    def describe_slots(self, handlers: Mapping[str, Handler]) -> Message:
        """Returns the `slots` and `slot_groups` fields of a `ready` or `slots` message."""
        sync_names = [
            name for name, handler in handlers.items() if handler.kind is HandlerKind.SYNC
        ]
        group = {"handlers": sync_names, "slots": min(self.threads, self.slots)}
        return {
            "slots": group["slots"] if len(sync_names) == len(handlers) else self.slots,
            "slot_groups": [group] if sync_names else [],
        }


class EventLoopRequired:
    """Replaces the result of a wrapper that failed because no event loop was running."""


def unwrap_partial(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def is_async_callable(function: object) -> bool:
    """Whether `function` is a coroutine or asynchronous generator function.

    `__wrapped__` is ignored, because a decorator may call `asyncio.run` on it.
    """
    function = unwrap_partial(function)
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, type(function).__call__)
    )


def may_wrap_async_callable(function: object) -> bool:
    """Whether `function` is a lambda, or a decorator around an asynchronous function."""
    function = unwrap_partial(function)
    if not inspect.isfunction(function):
        return is_async_callable(inspect.unwrap(function))
    closure_values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is unassigned.
            closure_values.append(cell.cell_contents)
    return function.__name__ == "<lambda>" or any(
        map(is_async_callable, (inspect.unwrap(function), *closure_values))
    )


def requires_event_loop(function: object, error: BaseException) -> bool:
    """Whether `function` wraps a coroutine and raised `error` for lack of an event loop."""
    return (
        type(error) is RuntimeError
        and str(error).startswith(("no running event loop", "There is no current event loop"))
        and may_wrap_async_callable(function)
    )


def is_async_result(result: object) -> bool:
    return inspect.isawaitable(result) or isinstance(result, AsyncGeneratorType)


def resolve_result(result: Any) -> Any:
    """Consumes `result` if it is a generator, or waits for it if it is a thread future."""
    if isinstance(result, GeneratorType) and not inspect.isawaitable(result):
        return list(result)
    if _is_thread_future(result):
        return result.result()
    return result


async def resolve_async_result(result: Any) -> Any:
    """Awaits `result` repeatedly until it is not awaitable."""
    import asyncio

    while type(result) not in JSON_TYPES:
        if isinstance(result, AsyncGeneratorType):
            return [item async for item in result]
        if _is_thread_future(result):
            result = asyncio.wrap_future(result)
        if not inspect.isawaitable(result):
            return resolve_result(result)
        result = await result
    return result


def _is_thread_future(result: object) -> bool:
    module = sys.modules.get("concurrent.futures")
    return isinstance(result, getattr(module, "Future", ()))
