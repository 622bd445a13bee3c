"""JSON encoding of payloads, results, progress and artifacts."""

import json
import os
import re
import sys
from collections import deque
from collections.abc import Mapping, MappingView
from collections.abc import Set as AbstractSet
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from itertools import accumulate
from typing import Any

Message = dict[str, Any]

MAX_VALUE_BYTES = 8 << 20
MAX_DEPTH = 128

# Classes that are encoded as `str(value)`. Importing them would increase the boot time.
STRING_CLASSES = (
    ("decimal", "Decimal"),
    ("fractions", "Fraction"),
    ("uuid", "UUID"),
    ("ipaddress", "_IPAddressBase"),
    ("zoneinfo", "ZoneInfo"),
    ("django.utils.functional", "Promise"),
)


def _convert_value(value: Any) -> object:
    """Returns a JSON-compatible equivalent of a `value` that `json` cannot encode."""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, AbstractSet | MappingView | deque | range):
        return list(value)  # type: ignore[arg-type]
    for module, name in STRING_CLASSES:
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            return str(value)
    if is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if hasattr(type(value), "model_dump"):  # Pydantic
        return value.model_dump(mode="json")
    if hasattr(type(value), "tolist"):  # NumPy, array.array
        return value.tolist()
    raise TypeError(f"a value of type {type(value).__name__} cannot be encoded as JSON")


def _convert_nested_values(value: object) -> object:
    """Applies `_convert_value` recursively, including to dictionary keys."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple):
        return [_convert_nested_values(item) for item in value]
    if isinstance(value, dict):
        return {_convert_key(key): _convert_nested_values(item) for key, item in value.items()}
    return _convert_nested_values(_convert_value(value))


def _convert_key(key: object) -> object:
    converted = _convert_nested_values(key)
    if isinstance(converted, list | dict):
        raise TypeError(f"a key of type {type(key).__name__} cannot be encoded as JSON")
    return converted


_encoder = json.JSONEncoder(
    separators=(",", ":"), ensure_ascii=False, allow_nan=False, default=_convert_value
)


def encode_json(value: object) -> bytes:
    try:
        text = _encoder.encode(value)
    except TypeError:
        # `json` does not call `default` for keys.
        text = _encoder.encode(_convert_nested_values(value))
    # A lone surrogate, as in a file name that is not UTF-8, becomes its JSON escape.
    return text.encode("utf-8", "backslashreplace")


def encode_bounded_json(name: str, value: object) -> bytes:
    """Like `encode_json`, but raises `ValueError` if `value` exceeds the store's limits."""
    encoded = encode_json(value)
    if len(encoded) > MAX_VALUE_BYTES:
        raise ValueError(f"{name} is {len(encoded)} bytes of JSON; the limit is 8 MiB")
    if len(encoded) > 2 * MAX_DEPTH and _exceeds_max_depth(encoded):
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} levels deep")
    return encoded


def encode_payload(payload: object) -> bytes:
    return encode_bounded_json("the payload", {} if payload is None else payload)


def _exceeds_max_depth(encoded: bytes) -> bool:
    if encoded.count(b"[") + encoded.count(b"{") <= MAX_DEPTH:
        return False
    brackets = re.sub(rb'"(?:[^"\\]++|\\.)*+"|[^][{}"]++', b"", encoded)
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    return max(depths, default=0) > MAX_DEPTH
