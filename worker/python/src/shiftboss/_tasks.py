"""Guards the event loop against tasks and callbacks that outlive their job."""

import asyncio
from collections.abc import Coroutine, Generator
from traceback import walk_tb
from typing import Any

from shiftboss._job import Job
from shiftboss._running_jobs import current_job
from shiftboss._signals import Termination


def _format_job_label(job: Job) -> str:
    return f"job {job.id} ({job._message['handler']})"


class ExitGuard(Coroutine[Any, Any, Any]):
    """Proxies a coroutine, and converts the exceptions that would stop the event loop."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    def send(self, value: Any) -> Any:
        return self._resume_coroutine(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume_coroutine(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)

    @staticmethod
    def _resume_coroutine(method: Any, *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except (SystemExit, KeyboardInterrupt) as error:
            raise RuntimeError(f"a task raised {error!r}") from error


def install_task_factory(loop: asyncio.AbstractEventLoop) -> None:
    """Guards each task that a job creates, and names it after the job for asyncio's log."""
    previous_factory: Any = loop.get_task_factory()

    def create_task(
        loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any
    ) -> asyncio.Task[Any]:
        job = current_job.get(None)
        if job and asyncio.iscoroutine(coroutine):
            coroutine = ExitGuard(coroutine)
        task: asyncio.Task[Any] = (
            previous_factory(loop, coroutine, **options)
            if previous_factory
            else asyncio.Task(coroutine, loop=loop, **options)
        )
        if job and not options.get("name"):
            task.set_name(f"{task.get_name()} of {_format_job_label(job)}")
        return task

    loop.set_task_factory(create_task)


def install_loop_guards(loop: Any) -> None:
    """Keeps a job's callbacks from stopping `loop` with `stop`, `sys.exit` or an interrupt."""
    if not isinstance(loop, asyncio.BaseEventLoop):
        return
    original_stop, original_run_once = loop.stop, loop._run_once  # type: ignore[attr-defined]

    def stop_loop() -> None:
        if job := current_job.get(None):
            raise RuntimeError(f"{_format_job_label(job)} cannot stop the worker's event loop")
        original_stop()

    # Guarding the iteration covers every kind of callback, with no cost per callback.
    def run_iteration() -> None:
        try:
            original_run_once()
        except (SystemExit, KeyboardInterrupt) as error:
            job = _find_callback_job(error)
            if job is None or isinstance(error, Termination):
                raise
            message = f"a callback of {_format_job_label(job)} raised {error!r}"
            loop.call_exception_handler({"message": message, "exception": error})

    vars(loop).update(stop=stop_loop, _run_once=run_iteration)


def _find_callback_job(error: BaseException) -> Job | None:
    """Returns the job, if any, that scheduled the callback that raised `error`."""
    for frame, _ in walk_tb(error.__traceback__):
        if isinstance(handle := frame.f_locals.get("self"), asyncio.Handle):
            job: Job | None = handle._context.get(current_job)  # type: ignore[attr-defined]
            return job
    return None
