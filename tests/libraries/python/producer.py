"""Producer scenarios: `durations FILE`, `times`, `invalid` or `cursors`."""

import asyncio
import os
import sqlite3
import sys
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from urllib.parse import urlparse

import shiftboss


def connect_database(url, **options):
    if url.startswith("postgres"):
        import psycopg

        return psycopg.connect(url, **options)
    if url.startswith("mysql"):
        import pymysql

        parts = urlparse(url)
        address = {"host": parts.hostname, "port": parts.port, "user": parts.username}
        return pymysql.connect(database=parts.path[1:], **address, **options)
    return sqlite3.connect(url)


def enqueue_option_sets(url, option_sets):
    """Prints a receipt or an error message for each set of options."""
    connection = connect_database(url)
    for options in option_sets:
        try:
            print(shiftboss.Producer(connection).enqueue(**{"handler": "h"} | options))
        except (TypeError, ValueError) as error:
            print("error:", error)
    connection.commit()


def enqueue_with_each_cursor(url):
    if url.startswith("postgres"):
        import psycopg
        from psycopg import rows

        factories = (
            rows.scalar_row,
            rows.namedtuple_row,
            rows.kwargs_row(lambda id: 0),
        )
        variants = [{"row_factory": factory} for factory in factories]
        variants += [
            {"cursor_factory": factory} for factory in (psycopg.RawCursor, psycopg.ClientCursor)
        ]
        try:
            shiftboss.Producer(asyncio.run(psycopg.AsyncConnection.connect(url)))
            raise AssertionError("an asynchronous connection was accepted")
        except TypeError as error:
            assert "synchronous" in str(error)
    else:
        from pymysql import cursors

        classes = (cursors.DictCursor, cursors.SSCursor, cursors.SSDictCursor)
        variants = [{"cursorclass": cursor_class} for cursor_class in classes]
        variants += [{"charset": charset} for charset in ("utf8", "latin1")]
    for options in variants:
        connection = connect_database(url, **options)
        jobs = [shiftboss.NewJob("h", "Zoë 😀", queue="é😀")] * 2
        print(*shiftboss.Producer(connection).enqueue_many(jobs), sep="\n")
        connection.commit()


def build_nested_list(depth):
    return [build_nested_list(depth - 1)] if depth else "[["


TIMES = [
    {"at": datetime(2100, 1, 1, tzinfo=UTC), "delay": 0},
    {"delay": timedelta(0), "at": datetime(2100, 1, 1, 9)},
    {"at": "2100-01-01 09:00:00", "expires": "2100-01-02 09:00:00"},
    {"at": "2100-01-01T01:00:00+01:00", "payload": build_nested_list(128)},
    {"at": "2099-12-31T19:00[America/New_York]", "expires": date(2100, 1, 3)},
]
INVALID_OPTIONS = [
    {"handler": "a,b"},
    {"payload": "x" * (9 << 20)},
    {"payload": build_nested_list(129)},
    {"queue": ""},
    {"priority": 40_000},
    {"priority": 1.5},
    {"delay": float("nan")},
    {"delay": timedelta(seconds=-1)},
    {"at": "tomorrow"},
    {"at": "2100-02-30"},
    {"at": "2100-01-01", "delay": 5},
    {"expires": "soon"},
    {"max_attempts": 0},
    {"timeout": 0},
    {"backoff": []},
    {"backoff": "1s,soon"},
    {"idempotency_key": ""},
    {"unique_key": "k" * 5000},
    {"key": object()},
    {"cost": -1},
]

if __name__ == "__main__":
    url = os.environ["SHIFTBOSS_DATABASE"]
    match sys.argv[1:]:
        case ["durations", path]:
            lines = Path(path).read_text("utf-8").splitlines()
            enqueue_option_sets(url, [{"timeout": line} for line in lines])
        case ["times"]:
            enqueue_option_sets(url, TIMES)
        case ["invalid"]:
            enqueue_option_sets(url, INVALID_OPTIONS)
        case ["cursors"]:
            enqueue_with_each_cursor(url)
