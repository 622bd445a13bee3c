"""Decodes supervisor messages and encodes job responses."""

import json
import re
import traceback

from shiftboss._handler import Handler
from shiftboss._job import Job, PermanentError, RetryLater, Snooze
from shiftboss._json import Message, encode_bounded_json, encode_json
from shiftboss._time import parse_duration

MAX_LINE_BYTES = 32 << 20
# The supervisor truncates an error's `message` and `trace` to at most this length.
MAX_ERROR_CHARACTERS = 256 << 10

# Unlike `json.loads`, `raw_decode` does not scan for white space around the value.
_decode_json = json.JSONDecoder().raw_decode


def decode_message(line: bytes) -> Message:
    """Sets `payload_error` if `payload` is not decodable, as with a huge integer."""
    try:
        message: Message = _decode_json(line.decode())[0]
    except (ValueError, RecursionError) as error:
        # The fields before and after the payload are always decodable.
        header_fields = json.loads(line[: line.index(b',"payload":')] + b"}")
        start_by = re.search(rb',"start_by":(\d+)}$', line)
        start_by_field = {"start_by": int(start_by[1])} if start_by else {}
        return {**header_fields, "payload_error": str(error), **start_by_field}
    return message


def encode_skip(seq: int) -> bytes:
    return b'{"type":"skip","seq":%d}\n' % seq


def encode_done(seq: int, job: Job, result: object) -> bytes:
    """Encodes `done`, with `result_error` instead of a `result` that cannot be stored."""
    if result is None and not job._follow_ups and not job._artifacts:
        return b'{"type":"done","seq":%d}\n' % seq
    fields = b""
    if job._follow_ups:
        fields += b',"dispatch":' + encode_json(
            [follow_up.as_message() for follow_up in job._follow_ups]
        )
    if job._artifacts:
        fields += b',"artifacts":' + encode_json(job._artifacts)
    if result is not None:
        try:
            encoded = encode_bounded_json("the result", result)
            if len(fields) + len(encoded) + 64 > MAX_LINE_BYTES:
                raise ValueError("the result, follow-ups and artifacts exceed 32 MiB")
            fields += b',"result":' + encoded
        except Exception as error:
            text = str(traceback.TracebackException(type(error), error, None))
            cause = {"type": "invalid_result", "message": text[:MAX_ERROR_CHARACTERS]}
            fields += b',"result_error":' + encode_json(cause)
    return b'{"type":"done","seq":%d%b}\n' % (seq, fields)


def encode_invalid_payload(message: Message) -> bytes:
    error = {"type": "invalid_payload", "message": message["payload_error"]}
    response = {"type": "fail", "seq": message["seq"], "error": error, "retry": False}
    return encode_json(response) + b"\n"


def encode_failure(seq: int, handler: Handler, error: BaseException) -> bytes:
    delay = None
    if isinstance(error, Snooze | RetryLater):
        try:
            delay = parse_duration("delay", error.delay)
        except (AttributeError, TypeError, ValueError) as delay_error:
            # A subclass may set `delay` without calling the validating constructor.
            delay_error.__cause__, error = error, delay_error
    if isinstance(error, Snooze):
        return encode_json({"type": "snooze", "seq": seq, "seconds": delay}) + b"\n"
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    summary = traceback.TracebackException(type(error), error, frames)
    response: Message = {"type": "fail", "seq": seq}
    response["error"] = {
        "type": type(error).__name__,
        "message": str(summary)[:MAX_ERROR_CHARACTERS],
        "trace": "".join(summary.format())[:MAX_ERROR_CHARACTERS],
    }
    if delay is not None:
        response["retry_in"] = delay
    elif isinstance(error, (PermanentError, *handler.permanent_errors)):
        response["retry"] = False
    return encode_json(response) + b"\n"
