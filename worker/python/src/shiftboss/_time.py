"""Parsing of durations and times, in the formats that `shiftboss dispatch` accepts."""

import re
from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import SupportsFloat

Duration = float | str | timedelta
"""Seconds, text such as `"1h30m"`, or a `timedelta`."""

Time = datetime | date | str
"""A `datetime`, a `date` or ISO 8601 text. Without a zone, it is this process's local time."""

MAX_SECONDS = 100 * 365 * 86_400
MAX_TIME = datetime(9999, 12, 30, tzinfo=UTC)

# Each unit's length in seconds and its spellings, in the required order.
UNITS = (
    (604_800, "weeks?|wks?|w"),
    (86_400, "days?|d"),
    (3600, "hours?|hrs?|h"),
    (60, "minutes?|mins?|m"),
    (1, "seconds?|secs?|s"),
    (1e-3, "milliseconds?|millis?|msecs?|ms"),
    (1e-6, "microseconds?|micros?|[uµ]secs?|[uµ]s"),
    (1e-9, "nanoseconds?|nanos?|nsecs?|ns"),
)
AMOUNT = r"(\d+(?:[.,]\d{1,9})?)"
SEPARATOR = r"(?:,\s+(?=\d)|\s*)"
INTEGER_UNITS = "".join(rf"(?:(\d+)\s*(?:{unit}){SEPARATOR})?" for _, unit in UNITS[:2])
TIME_UNITS = "".join(rf"(?:{AMOUNT}\s*(?:{unit}){SEPARATOR})?" for _, unit in UNITS[2:])
# `1d 2h 30m`, `1d 02:30:00` and `P1DT2H30M`. Group N captures the amount of `UNITS[N - 1]`.
FORMATS = (
    INTEGER_UNITS + TIME_UNITS,
    rf"{INTEGER_UNITS}(\d+):(\d+):{AMOUNT}",
    rf"(?i)P(?:(\d+)W)?(?:(\d+)D)?(?:T(?=\d)(?:{AMOUNT}H)?(?:{AMOUNT}M)?(?:{AMOUNT}S)?)?",
)


def parse_duration(name: str, value: object) -> float:
    """Returns `value` in seconds. `name` identifies the parameter in error messages."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, str):
        if (parsed := parse_duration_text(value)) is None:
            raise ValueError(
                f"{name}={value!r} is not a duration; write it like 90, 500ms, 1h30m or 2d"
            )
        seconds = parsed
    elif not isinstance(value, bool) and hasattr(value, "__float__"):
        seconds = _convert_number(value)
    else:
        raise TypeError(f"{name}={value!r} must be seconds, text or a timedelta")
    if not 0 <= seconds <= MAX_SECONDS:
        raise ValueError(f"{name}={value!r} is not between 0 and 100 years")
    return seconds


def _convert_number(value: SupportsFloat) -> float:
    try:
        return float(value)
    except OverflowError:
        return float("inf")


@lru_cache(256)
def parse_duration_text(text: str) -> float | None:
    """Returns the seconds in `text`, or `None` if it is not a duration."""
    text = text.strip().removeprefix("+")
    if re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text, re.ASCII):
        return float(text)
    for pattern in FORMATS:
        if not (match := re.fullmatch(pattern, text, re.ASCII)):
            continue
        terms = [(amount, unit) for amount, (unit, _) in zip(match.groups(), UNITS) if amount]
        # Only the last amount may have a fraction.
        if terms and all(amount.isdigit() for amount, _ in terms[:-1]):
            return sum(float(amount.replace(",", ".")) * unit for amount, unit in terms)
    return None


def format_time(name: str, value: object) -> str:
    """Returns `value` as RFC 3339 in UTC. A `value` without a zone is local time."""
    if not isinstance(value, date | str):
        raise TypeError(f"{name}={value!r} must be a datetime, a date or ISO 8601 text")
    try:
        parsed = _parse_time_text(value) if isinstance(value, str) else value
        if not isinstance(parsed, datetime):
            parsed = datetime.combine(parsed, time())
        if (parsed := parsed.astimezone(UTC)) > MAX_TIME:
            raise ValueError(f"the maximum is {MAX_TIME}")
    except (ValueError, OverflowError, KeyError, OSError) as error:
        raise ValueError(f"{name}={value!r} is not a valid time: {error}") from None
    return parsed.isoformat()


def _parse_time_text(text: str) -> datetime:
    """Parses ISO 8601 with an optional IANA zone suffix, such as `[Asia/Tokyo]`."""
    text, _, zone = text.removesuffix("]").partition("[")
    parsed = datetime.fromisoformat(text.upper())
    if zone and parsed.tzinfo is None:
        from zoneinfo import ZoneInfo

        return parsed.replace(tzinfo=ZoneInfo(zone))
    return parsed
