"""The Shiftboss worker and producer library.

import shiftboss

worker = shiftboss.Worker()

@worker.handler
def greet(job):
    return f"Hello, {job.payload['name']}"

worker.run()
"""

from shiftboss._client import ApiError, Client
from shiftboss._job import Job, NewJob, Options, PermanentError, RetryLater, Snooze
from shiftboss._producer import Producer
from shiftboss._testing import Report, run_inline, run_inline_async
from shiftboss._worker import Settings, Worker

__all__ = [
    "ApiError",
    "Client",
    "Job",
    "NewJob",
    "Options",
    "PermanentError",
    "Producer",
    "Report",
    "RetryLater",
    "Settings",
    "Snooze",
    "Worker",
    "run_inline",
    "run_inline_async",
]
