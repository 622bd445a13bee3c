"""Runs a handler in a unit test, without a supervisor."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shiftboss._handler import (
    is_async_callable,
    is_async_result,
    requires_event_loop,
    resolve_async_result,
    resolve_result,
)
from shiftboss._job import Job, NewJob
from shiftboss._json import Message, encode_json


@dataclass
class Report:
    """The outputs of a handler, after the same JSON round trip as in a worker."""

    result: Any = None
    progress: Any = None
    logs: list[str] = field(default_factory=list)
    dispatched: list[NewJob] = field(default_factory=list)
    artifacts: Message = field(default_factory=dict)


def _clone_as_json(value: object) -> Any:
    return json.loads(encode_json(value))


def _create_job_and_report(payload: object, attempt: int, progress: object) -> tuple[Job, Report]:
    def record_message(message: Message) -> None:
        if message["type"] == "log":
            report.logs.append(message["message"])
        else:
            report.progress = _clone_as_json(message["data"])

    metadata = {"seq": 1, "id": 1, "attempt": attempt, "queue": "default"}
    data = {"payload": {} if payload is None else payload, "progress": progress}
    job = Job(_clone_as_json(metadata | data), record_message)
    report = Report(progress=job.progress, dispatched=job._follow_ups, artifacts=job._artifacts)
    return job, report


def run_inline(
    handler: Callable[[Job], Any],
    payload: object = None,
    *,
    attempt: int = 1,
    progress: object = None,
) -> Report:
    """Runs `handler` in the calling thread, and propagates its exceptions."""
    import asyncio

    run_async = partial(run_inline_async, handler, payload, attempt=attempt, progress=progress)
    if is_async_callable(handler):
        return asyncio.run(run_async())
    job, report = _create_job_and_report(payload, attempt, progress)
    try:
        result = resolve_result(handler(job))
    except RuntimeError as error:
        if not requires_event_loop(handler, error):
            raise
        return asyncio.run(run_async())
    if is_async_result(result):
        result = asyncio.run(resolve_async_result(result))
    report.result = _clone_as_json(result)
    return report


async def run_inline_async(
    handler: Callable[[Job], Any],
    payload: object = None,
    *,
    attempt: int = 1,
    progress: object = None,
) -> Report:
    """Like `run_inline`, for a caller in a running event loop."""
    job, report = _create_job_and_report(payload, attempt, progress)
    report.result = _clone_as_json(await resolve_async_result(handler(job)))
    return report
