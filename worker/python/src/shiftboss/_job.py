"""New jobs, running jobs, and the exceptions that control retries."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

from shiftboss._json import Message, encode_bounded_json, encode_payload
from shiftboss._time import Duration, Time, parse_duration
from shiftboss._validation import parse_name, parse_options


class Options(TypedDict, total=False):
    """The flags of `shiftboss dispatch`."""

    queue: str | None
    priority: int | None
    delay: Duration | None
    at: Time | None
    expires: Duration | Time | None
    max_attempts: int | None
    timeout: Duration | None
    backoff: Duration | Sequence[Duration] | None
    idempotency_key: str | None
    unique_key: str | None
    key: str | None
    cost: int | None


class NewJob:
    """A job to enqueue. The constructor validates and copies its arguments."""

    __slots__ = ("_fields", "handler", "json", "options")

    def __init__(self, handler: str, payload: object = None, **options: Unpack[Options]) -> None:
        self.handler = parse_name("handler", handler)
        self.json = encode_payload(payload)
        self._fields = parse_options(options) if options else {}
        self.options = {name: value for name, value in options.items() if value is not None}

    @property
    def payload(self) -> Any:
        return json.loads(self.json)

    def as_message(self) -> Message:
        return {"handler": self.handler, "payload": self.payload, **self._fields}

    def __repr__(self) -> str:
        return f"NewJob({self.handler!r}, {self.payload!r}, **{self.options!r})"


class Job:
    """The job that a handler is running."""

    __slots__ = ("_artifacts", "_follow_ups", "_message", "_send_message", "payload")

    def __init__(self, message: Message, send_message: Callable[[Message], object]) -> None:
        self.payload: Any = message["payload"]
        self._message = message
        self._send_message = send_message
        self._follow_ups: list[NewJob] = []
        self._artifacts: Message = {}

    @property
    def id(self) -> int:
        return int(self._message["id"])

    @property
    def attempt(self) -> int:
        """The attempt number, from 1. Interrupted attempts are counted."""
        return int(self._message["attempt"])

    @property
    def queue(self) -> str:
        return str(self._message["queue"])

    @property
    def workflow(self) -> int | None:
        """The id of the job's workflow run, or `None`."""
        return self._message.get("workflow")

    def save_artifact(self, key: str, content: object) -> None:
        """Stores `content` under `key` in the workflow run, only if the job completes."""
        encoded = encode_bounded_json(f"artifact {key!r}", content)
        self._artifacts[parse_name("key", key)] = json.loads(encoded)

    @property
    def progress(self) -> Any:
        """The last progress that any attempt reported, or `None`."""
        return self._message.get("progress")

    def report_progress(self, data: object) -> None:
        """Stores `data` as the job's progress, which a retry reads from `progress`."""
        self._send_message({"type": "progress", "seq": self._message["seq"], "data": data})
        self._message["progress"] = data

    def log(self, line: object) -> None:
        """Appends `line` to the attempt's stored output."""
        self._send_message({"type": "log", "seq": self._message["seq"], "message": str(line)})

    def dispatch(self, handler: str, payload: object = None, **options: Unpack[Options]) -> None:
        """Enqueues a follow-up job, only if this job completes."""
        self._follow_ups.append(NewJob(handler, payload, **options))


class PermanentError(Exception):
    """Buries the job without a retry. Subclasses have the same effect."""


class RetryLater(Exception):
    """Fails the attempt, and schedules the retry after `delay` instead of the backoff."""

    def __init__(self, delay: Duration, message: str = "") -> None:
        parse_duration("delay", delay)
        super().__init__(message or f"to be retried in {delay}")
        self.delay = delay


class Snooze(Exception):
    """Requeues the job after `delay`. The attempt does not count toward `max_attempts`."""

    def __init__(self, delay: Duration) -> None:
        parse_duration("delay", delay)
        super().__init__(f"snoozed for {delay}")
        self.delay = delay
