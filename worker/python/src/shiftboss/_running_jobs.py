"""Identifies the job that the calling code belongs to, and whether it is still running."""

from collections.abc import Container
from contextvars import ContextVar

from shiftboss._job import Job

current_job: ContextVar[Job] = ContextVar("shiftboss_job")
"""Set only in a worker that has announced `slots`."""


class RunningJobs:
    def __init__(self) -> None:
        self.sequential_job: Job | None = None
        self.concurrent_seqs: Container[int] = ()

    def get_current_job(self) -> Job | None:
        return current_job.get(self.sequential_job)

    def is_running(self, job: Job | None) -> bool:
        return job is not None and (
            job is self.sequential_job or job._message["seq"] in self.concurrent_seqs
        )
