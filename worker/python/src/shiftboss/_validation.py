"""Validation of job options and handler settings, and their conversion to protocol values.

The supervisor applies the same rules, but only after the caller has received a receipt.
"""

import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from enum import Enum
from functools import partial
from typing import Any

from shiftboss._json import Message
from shiftboss._time import format_time, parse_duration, parse_duration_text

Parser = Callable[[str, Any], object]

MAX_NAME_BYTES = 200
MAX_KEY_BYTES = 4096

_invalid_name = re.compile(r"[,\x00-\x1f\x7f-\x9f]|^\s|\s$")


def _convert_to_string(name: str, value: object) -> str:
    if isinstance(value, Enum):
        value = value.value
    # The default `__str__` of most other types is a `repr`, which may contain an address.
    if not isinstance(value, str | int | float) and (
        type(value).__str__ is object.__str__ or isinstance(value, bytes)
    ):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return str(value)


def parse_key(name: str, value: object, max_bytes: int = sys.maxsize) -> str:
    """Returns `value`, such as a string, an integer or a UUID, as a non-empty string."""
    text = value if type(value) is str else _convert_to_string(name, value)
    try:
        byte_count = len(text.encode())
    except UnicodeEncodeError:
        raise ValueError(f"{name}={text!r} contains a lone surrogate") from None
    if not byte_count:
        raise ValueError(f"{name} cannot be empty")
    if byte_count > max_bytes:
        raise ValueError(f"{name} is {byte_count} bytes long; the limit is {max_bytes}")
    return text


def parse_name(name: str, value: object) -> str:
    text = parse_key(name, value, MAX_NAME_BYTES)
    if _invalid_name.search(text):
        raise ValueError(
            f"{name}={text!r} contains a comma, a control character, "
            "or leading or trailing white space"
        )
    return text


def parse_integer(name: str, value: Any, minimum: int = 1, maximum: int = 2**32 - 1) -> int:
    if isinstance(value, str) and re.fullmatch(r"[+-]?[0-9]+", value):
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}={value!r} must be an integer")
    if not minimum <= value <= maximum:
        raise ValueError(f"{name}={value!r} is not between {minimum} and {maximum}")
    return int(operator.index(value))


def _parse_timeout(name: str, value: object) -> object:
    if value == "none":
        return value
    if (seconds := parse_duration(name, value)) < 1e-9:
        raise ValueError(f'{name} cannot be 0; for no limit, pass {name}="none"')
    return seconds


def _parse_backoff(name: str, value: object) -> object:
    if value == "exponential":
        return value
    if isinstance(value, str):
        value = value.split(",")
    steps = value if isinstance(value, Sequence) else [value]
    if not steps:
        raise ValueError(f"{name} needs at least one duration")
    return [parse_duration(name, step) for step in steps]


def _parse_expiry(name: str, value: object) -> object:
    """Returns a duration as seconds, and a time as a string."""
    is_time_text = (
        isinstance(value, str)
        and parse_duration_text(value) is None
        and re.match(r"\d{4}-?\d\d", value)
    )
    if isinstance(value, date) or is_time_text:
        return format_time(name, value)
    return parse_duration(name, value)


def _parse_choice(name: str, value: object, choices: tuple[object, ...]) -> object:
    if value not in choices:
        raise ValueError(f"{name}={value!r} must be {' or '.join(map(repr, choices))}")
    return choices[choices.index(value)]


def _parse_error_classes(name: str, value: Any) -> object:
    classes = (value,) if isinstance(value, type | str) else tuple(value)
    for item in classes:
        if not (isinstance(item, type) and issubclass(item, BaseException)):
            raise TypeError(f"{name} must contain exception classes, not {item!r}")
    return classes


COMMON_PARSERS: dict[str, Parser] = {
    "queue": parse_name,
    "max_attempts": parse_integer,
    "timeout": _parse_timeout,
    "backoff": _parse_backoff,
    "cost": parse_integer,
}
OPTION_PARSERS: dict[str, Parser] = COMMON_PARSERS | {
    "priority": partial(parse_integer, minimum=-32768, maximum=32767),
    "delay": parse_duration,
    "at": format_time,
    "expires": _parse_expiry,
    "idempotency_key": parse_key,
    "unique_key": partial(parse_key, max_bytes=MAX_KEY_BYTES),
    "key": partial(parse_key, max_bytes=MAX_KEY_BYTES),
}
SETTING_PARSERS: dict[str, Parser] = COMMON_PARSERS | {
    "name": parse_name,
    "at_most_once": partial(_parse_choice, choices=(True, False)),
    "limit": parse_name,
    "on_disconnect": partial(_parse_choice, choices=("stop", "continue")),
    "on_buried": parse_name,
    "permanent_errors": _parse_error_classes,
}


def _parse_fields(kind: str, fields: Mapping[str, object], parsers: dict[str, Parser]) -> Message:
    if unknown_names := fields.keys() - parsers.keys():
        valid_names = ", ".join(parsers)
        raise TypeError(f"{min(unknown_names)!r} is not {kind}; choose from {valid_names}")
    return {name: parsers[name](name, value) for name, value in fields.items() if value is not None}


def parse_options(options: Mapping[str, object]) -> Message:
    """Returns a job's `options` under their protocol names."""
    fields = _parse_fields("an option", options, OPTION_PARSERS)
    if "at" in fields and fields.pop("delay", 0):
        raise TypeError("give `at` or `delay`, not both")
    if isinstance(fields.get("expires"), str):
        fields["expires_at"] = fields.pop("expires")
    return fields


def parse_settings(settings: Mapping[str, object]) -> Message:
    return _parse_fields("a setting", settings, SETTING_PARSERS)
