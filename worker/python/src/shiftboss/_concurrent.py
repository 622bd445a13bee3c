"""The concurrent job loop, for a worker that announces `slots`. It runs under asyncio."""

import asyncio
import contextvars
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import Any

from shiftboss import _django, _responses
from shiftboss._channel import Channel
from shiftboss._handler import (
    Capacity,
    EventLoopRequired,
    Handler,
    HandlerKind,
    is_async_result,
    resolve_async_result,
)
from shiftboss._isolation import Isolation
from shiftboss._job import Job
from shiftboss._json import Message
from shiftboss._running_jobs import current_job
from shiftboss._sequential import PendingJob
from shiftboss._signals import Termination
from shiftboss._tasks import install_loop_guards, install_task_factory

Outcome = tuple[Any, BaseException | None]


class CallingThreadExecutor(Executor):
    """Runs submitted functions in the thread that calls `run_until_shutdown`."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], Any] | None] = SimpleQueue()

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._queue.put((future, partial(function, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._queue.put(None)

    def run_until_shutdown(self) -> None:
        for future, function in iter(self._queue.get, None):
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)


class ConcurrentRunner(asyncio.Protocol):
    def __init__(
        self,
        channel: Channel,
        handlers: Mapping[str, Handler],
        isolation: Isolation,
        capacity: Capacity,
    ) -> None:
        self._channel, self._handlers = channel, handlers
        self._isolation, self._capacity = isolation, capacity
        self._sync_executor: Executor = ThreadPoolExecutor(capacity.threads, "shiftboss")
        # A wrapper may block, so it runs in its own thread and never waits for a synchronous job.
        self._wrapper_executor = ThreadPoolExecutor(1, "shiftboss-wrapper")
        self._tasks: dict[int, asyncio.Task[None]] = {}
        isolation.running_jobs.concurrent_seqs = self._tasks
        # The cancellation flag of each job in a thread, by `seq`. Threads are not interruptible.
        self._threaded_jobs: dict[int, bool] = {}
        # Held while process state is restored, so that no thread starts a job meanwhile.
        self._state_lock = threading.Lock()
        self._busy_thread_count = 0
        self._partial_line = bytearray()
        self._end_of_input = asyncio.Event()

    def run_in_background(self, pending: PendingJob | None) -> None:
        """Runs the event loop in a new thread, and synchronous handlers in the calling one.

        Those handlers can then use signals, and objects that are bound to the calling thread.
        """
        executor = self._sync_executor = CallingThreadExecutor()
        loop_result: Future[None] = Future()

        def run_loop() -> None:
            try:
                loop_result.set_result(asyncio.run(self.serve_jobs(pending)))
            except BaseException as error:
                loop_result.set_exception(error)
            executor.shutdown()

        target: Callable[[], None] = partial(contextvars.copy_context().run, run_loop)
        threading.Thread(target=target, name="shiftboss-loop", daemon=True).start()
        try:
            executor.run_until_shutdown()
        except Termination:
            self._channel.discard_responses()
            raise
        loop_result.result()

    async def serve_jobs(self, pending: PendingJob | None = None) -> None:
        loop = asyncio.get_running_loop()
        install_task_factory(loop)
        install_loop_guards(loop)
        if pending:
            self._start_job(pending.job, pending.context, pending)
            # The task's first step sends `slots`, which must precede any `skip`.
            await asyncio.sleep(0)
        self.data_received(self._channel.read_available_bytes())
        await loop.connect_read_pipe(lambda: self, self._channel.jobs_pipe)
        await self._end_of_input.wait()

    def data_received(self, data: bytes) -> None:
        *lines, remainder = data.split(b"\n")
        if lines:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        self._partial_line += remainder
        for line in lines:
            self._handle_message(_responses.decode_message(line))

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_of_input.set()

    def _handle_message(self, message: Message) -> None:
        if message["type"] == "cancel":
            # Deferred, since a task that is cancelled before its first step sends no response.
            asyncio.get_running_loop().call_soon(self._cancel_job, message["seq"])
        elif message["type"] != "job":
            return
        elif "start_by" in message:
            self._channel.write_lines(_responses.encode_skip(message["seq"]))
        elif "payload_error" in message:
            self._channel.write_lines(_responses.encode_invalid_payload(message))
        else:
            job = Job(message, self._channel.send_message)
            self._start_job(job, self._isolation.create_context())

    def _start_job(
        self, job: Job, context: contextvars.Context, pending: PendingJob | None = None
    ) -> None:
        coroutine = self._run_job(job, pending)
        self._tasks[job._message["seq"]] = asyncio.create_task(coroutine, context=context)

    def _cancel_job(self, seq: int) -> None:
        if seq in self._threaded_jobs:
            self._threaded_jobs[seq] = True
        elif seq in self._tasks:
            self._tasks[seq].cancel()

    async def _run_job(self, job: Job, pending: PendingJob | None) -> None:
        seq, name = job._message["seq"], job._message["handler"]
        handler = self._handlers[name]
        current_job.set(job)
        result, error = None, None
        try:
            if pending:
                result = self._classify_result(handler, job, pending.result)
            elif handler.kind is HandlerKind.ASYNC:
                self._isolation.request_health_checks()
                result = handler.function(job)
            else:
                result, error = await self._call_in_thread(handler, job)
            result = await resolve_async_result(result)
        except GeneratorExit:
            raise
        except BaseException as exception:
            error = exception
        del self._tasks[seq]
        self._restore_process_state()
        has_failed = error is not None
        if error is None:
            response = _responses.encode_done(seq, job, result)
        else:
            response = _responses.encode_failure(seq, handler, error)
        del result, error
        self._reset_connections(handler, job, has_failed)
        if self._isolation.restart_reason:
            if not (self._tasks or self._partial_line):
                self._isolation.exit_for_restart(response)
            # With one slot, the supervisor sends no job until the worker is idle.
            self._capacity = Capacity(slots=1, threads=1)
            self._announce_slots()
        self._channel.write_lines(response)

    def _announce_slots(self) -> None:
        slots = self._capacity.describe_slots(self._handlers)
        self._channel.send_message({"type": "slots", **slots})

    async def _call_in_thread(self, handler: Handler, job: Job) -> Outcome:
        seq, context = job._message["seq"], contextvars.copy_context()
        is_sync = handler.kind is HandlerKind.SYNC
        executor = self._sync_executor if is_sync else self._wrapper_executor
        self._threaded_jobs[seq] = False
        try:
            result, error = await asyncio.wrap_future(
                executor.submit(self._call_handler, handler, job, context)
            )
        finally:
            is_cancelled = self._threaded_jobs.pop(seq)
        if error is None:
            # Propagates the wrapper's context variables to the awaitable.
            for variable, value in context.items():
                variable.set(value)
            result = self._classify_result(handler, job, result)
            if is_cancelled and is_async_result(result):
                asyncio.get_running_loop().call_soon(self._cancel_job, seq)
        return result, error

    def _call_handler(self, handler: Handler, job: Job, context: contextvars.Context) -> Outcome:
        with self._state_lock:
            self._busy_thread_count += 1
        try:
            return self._isolation.call_handler(handler, job, context)[:2]
        finally:
            # Signal handlers can be restored only here, if this is the main thread.
            is_main_thread = threading.current_thread() is threading.main_thread()
            with self._state_lock:
                self._busy_thread_count -= 1
                if is_main_thread:
                    self._isolation.restore_process_state()

    def _classify_result(self, handler: Handler, job: Job, result: Any) -> Any:
        """Updates `handler.kind` from the `result` of a call outside the event loop."""
        kind = HandlerKind.WRAPPER if is_async_result(result) else HandlerKind.SYNC
        is_foreign_future = (
            asyncio.isfuture(result) and result.get_loop() is not asyncio.get_running_loop()
        )
        if result is EventLoopRequired or is_foreign_future:
            kind = HandlerKind.ASYNC
        if kind is not handler.kind:
            handler.kind = kind
            self._announce_slots()
        if result is EventLoopRequired:
            return handler.function(job)
        if is_foreign_future and not result.get_loop().is_running():
            # `asyncio.gather`, for example, has bound it to the calling thread's default loop.
            return self._sync_executor.submit(result.get_loop().run_until_complete, result)
        return result

    def _restore_process_state(self) -> None:
        """Does nothing while a thread runs a job, which may depend on state that it changed."""
        with self._state_lock:
            if not self._busy_thread_count:
                self._isolation.restore_process_state()

    def _reset_connections(self, handler: Handler, job: Job, has_failed: bool) -> None:
        reset_connections = partial(
            self._isolation.reset_connections, job._message["handler"], job, has_failed
        )
        if self._tasks:
            if has_failed and not self._threaded_jobs:
                reset_connections(is_only_job=False)
            return
        if handler.kind is HandlerKind.SYNC:
            # A SQLite connection is bound to its thread. Blocking keeps new jobs from starting.
            self._sync_executor.submit(reset_connections).result()
            return
        reset_connections()
        if "django.db" in sys.modules and (asgiref := sys.modules.get("asgiref.sync")):
            # The thread in which `sync_to_async`, and so the asynchronous ORM, runs queries.
            executor = asgiref.SyncToAsync.single_thread_executor
            executor.submit(_django.release_thread_connections)
