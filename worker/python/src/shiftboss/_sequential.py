"""The sequential job loop, for a worker that announces `clock`. It has no event loop."""

from collections.abc import Mapping
from contextvars import Context
from time import monotonic_ns
from typing import NamedTuple

from shiftboss import _responses
from shiftboss._channel import Channel
from shiftboss._handler import JSON_TYPES, EventLoopRequired, Handler, is_async_result
from shiftboss._isolation import Isolation
from shiftboss._job import Job


class PendingJob(NamedTuple):
    """A job whose handler returned a `result` that requires an event loop."""

    job: Job
    context: Context
    result: object


def run_jobs(
    channel: Channel, handlers: Mapping[str, Handler], isolation: Isolation
) -> PendingJob | None:
    """Returns `None` at the end of input, or the first job whose result is asynchronous."""
    write_lines, send_message = channel.write_lines, channel.send_message
    running_jobs = isolation.running_jobs
    for message in map(_responses.decode_message, channel.jobs_pipe):
        if message["type"] != "job":
            continue
        seq = message["seq"]
        # The clock must be read after the previous response is written: the supervisor relies on
        # that order to determine which jobs can no longer start.
        if "start_by" in message and monotonic_ns() // 1000 > message["start_by"]:
            write_lines(_responses.encode_skip(seq))
            continue
        if "payload_error" in message:
            write_lines(_responses.encode_invalid_payload(message))
            continue
        name, job, context = (
            message["handler"],
            Job(message, send_message),
            isolation.create_context(),
        )
        running_jobs.sequential_job = job
        result, error, may_have_made_syscall = isolation.call_handler(handlers[name], job, context)
        running_jobs.sequential_job = None
        isolation.restore_process_state(may_have_made_syscall)
        if type(result) not in JSON_TYPES and (
            result is EventLoopRequired or is_async_result(result)
        ):
            return PendingJob(job, context, result)
        has_failed = error is not None
        if error is None:
            response = _responses.encode_done(seq, job, result)
        else:
            response = _responses.encode_failure(seq, handlers[name], error)
        # `result` and `error` reference the job's local variables, including connections.
        del result, error
        isolation.reset_connections(name, job, has_failed)
        if isolation.restart_reason:
            isolation.exit_for_restart(response + _skip_buffered_jobs(channel))
        write_lines(response)
    return None


def _skip_buffered_jobs(channel: Channel) -> bytes:
    """Returns `skip` responses for the pipelined jobs. The supervisor releases unread ones."""
    *lines, _ = channel.read_available_bytes().split(b"\n")
    messages = map(_responses.decode_message, lines)
    return b"".join(
        _responses.encode_skip(message["seq"]) for message in messages if "start_by" in message
    )
