"""An HTTP client that enqueues, inspects, retries and deletes jobs."""

import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

from shiftboss._job import NewJob, Options
from shiftboss._json import Message, encode_json


class ApiError(Exception):
    """An error response from the server. `status` is its HTTP status code."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Client:
    """A client of `shiftboss serve`. It does not retry failed requests."""

    def __init__(
        self, url: str | None = None, token: str | None = None, *, timeout: float = 30
    ) -> None:
        self._url = (url or os.environ["SHIFTBOSS_SERVER"]).rstrip("/")
        self._token = (token or os.environ["SHIFTBOSS_TOKEN"]).strip()
        if not (self._token.isascii() and self._token.isprintable()):
            # `http.client` would raise an error that quotes the token.
            raise ValueError("token contains a control or non-ASCII character")
        self._timeout = timeout

    def enqueue(self, handler: str, payload: object = None, **options: Unpack[Options]) -> int:
        """Returns the job's id after the job is committed."""
        job = NewJob(handler, payload, **options).as_message()
        return int(self._send_request("POST", "/jobs", job)["id"])

    def enqueue_many(self, jobs: Iterable[NewJob]) -> list[int]:
        """Atomically enqueues up to 100,000 `jobs`, and returns their ids in order."""
        body = {"jobs": [job.as_message() for job in jobs]}
        return list(self._send_request("POST", "/jobs/bulk", body)["ids"])

    def job(self, id: int | str) -> Message:
        """Returns job `id` in the format of `shiftboss inspect --json`."""
        from urllib.parse import quote

        return dict(self._send_request("GET", f"/jobs/{quote(str(id), safe='')}"))

    def size(self, queue: str = "default") -> int:
        """Returns the number of unfinished jobs in `queue`."""
        (counts,) = self._send_request("GET", "/status", {"queue": queue})["queues"]
        return sum(counts[status] for status in ("pending", "delayed", "processing", "failed"))

    def dead_letters(
        self, queue: str | None = None, *, handler: str | None = None, error_type: str | None = None
    ) -> Iterator[Message]:
        """Yields the matching buried jobs, newest first, with one request per page."""
        fields = {"queue": queue, "handler": handler, "error_type": error_type}
        while True:
            page = self._send_request("GET", "/dlq", {**fields, "limit": 200})
            yield from page["items"]
            if page["cursor"] is None:
                return
            fields["cursor"] = page["cursor"]

    def retry_dead_letters(self, ids: Iterable[int]) -> int:
        """Requeues the buried jobs in `ids`, and returns the number requeued."""
        return self._mutate_dead_letters("redrive", list(ids))

    def delete_dead_letters(self, ids: Iterable[int]) -> int:
        """Deletes the buried jobs in `ids`, and returns the number deleted."""
        return self._mutate_dead_letters("purge", list(ids))

    def _mutate_dead_letters(self, action: str, ids: list[int]) -> int:
        return (
            int(self._send_request("POST", f"/dlq/{action}", {"ids": ids})["count"]) if ids else 0
        )

    def _send_request(self, method: str, path: str, fields: Message | None = None) -> Any:
        # Imported lazily to reduce worker boot time.
        from urllib.error import HTTPError
        from urllib.parse import urlencode
        from urllib.request import Request, urlopen

        request = Request(f"{self._url}/v1{path}", method=method)
        if method == "GET":
            parameters = {
                name: value for name, value in (fields or {}).items() if value is not None
            }
            request.full_url += f"?{urlencode(parameters)}"
        else:
            request.data = encode_json(fields)
        request.add_header("Content-Type", "application/json")
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        try:
            with urlopen(request, timeout=self._timeout) as response:
                return json.load(response)
        except HTTPError as error:
            with error:
                content_type = error.headers.get_content_type()
                is_problem = content_type == "application/problem+json"
                detail = json.load(error)["detail"] if is_problem else str(error)
            raise ApiError(error.code, detail) from None
