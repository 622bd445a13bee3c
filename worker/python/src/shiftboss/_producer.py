"""Enqueues jobs on the application's connection, within its transaction."""

import inspect
import os
import re
import sys
from binascii import b2a_base64
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, Literal, Protocol, Unpack, get_args

from shiftboss._job import NewJob, Options
from shiftboss._json import encode_payload
from shiftboss._validation import parse_key, parse_name

Dialect = Literal["sqlite", "postgresql", "mysql"]
Row = dict[str, object]

DIALECTS_BY_DRIVER: dict[str, Dialect] = {
    "sqlite3": "sqlite",
    "psycopg": "postgresql",
    "psycopg2": "postgresql",
    "pg8000": "postgresql",
    "pymysql": "mysql",
    "MySQLdb": "mysql",
    "mysql": "mysql",
    "mariadb": "mysql",
}
COLUMNS = {"key": "limit_key", "at": "delay", "expires_at": "expires"}
MAX_STATEMENT_ROWS, MAX_STATEMENT_BYTES = 500, 2 << 20


class Connection(Protocol):
    def cursor(self) -> Any: ...


class Producer:
    """Writes inbox rows on a DB-API or Django connection. It never commits."""

    def __init__(
        self,
        connection: Connection,
        *,
        schema: str | None = None,
        table_prefix: str | None = None,
        dialect: Dialect | None = None,
    ) -> None:
        schema = schema or os.environ.get("SHIFTBOSS_SCHEMA")
        prefix = table_prefix or os.environ.get("SHIFTBOSS_TABLE_PREFIX", "shiftboss_")
        for name in filter(None, (schema, prefix)):
            if not re.fullmatch("[a-z_][a-z0-9_]*", name):
                raise ValueError(f"{name!r} must be made of a-z, 0-9 and _")
        vendor = getattr(connection, "vendor", None)
        self._connection = connection
        self._dialect = dialect or vendor or _detect_dialect(connection)
        if self._dialect not in get_args(Dialect):
            supported = ", ".join(get_args(Dialect))
            raise ValueError(f"dialect={self._dialect!r} must be one of {supported}")
        if inspect.iscoroutinefunction(getattr(connection, "commit", None)):
            raise TypeError(
                "connection must be a synchronous DB-API connection, "
                f"not {type(connection).__name__}"
            )
        self._placeholder = "?" if self._dialect == "sqlite" and not vendor else "%s"
        qualifier_format = {"sqlite": "{}_", "mysql": "`{}`."}.get(self._dialect, '"{}".')
        self._table = f"{qualifier_format.format(schema) if schema else ''}{prefix}inbox"

    def enqueue(self, handler: str, payload: object = None, **options: Unpack[Options]) -> str:
        """Returns a receipt such as `"i42"`, which commands accept as a job id."""
        return self.enqueue_many([NewJob(handler, payload, **options)])[0]

    def enqueue_many(self, jobs: Iterable[NewJob]) -> list[str]:
        """Returns the receipts of `jobs` in order. It is atomic only inside a transaction."""
        with closing(self._connection.cursor()) as cursor:
            batches = (self._insert_rows(cursor, rows) for rows in _split_into_batches(jobs))
            return [f"i{row_id}" for ids in batches for row_id in ids]

    def start_workflow(
        self, workflow: str, payload: object = None, *, idempotency_key: str | None = None
    ) -> str:
        """Returns a receipt such as `"i42"`, which commands accept as a run id."""
        row: Row = {"workflow": parse_name("workflow", workflow)}
        if idempotency_key is not None:
            row["idempotency_key"] = parse_key("idempotency_key", idempotency_key)
        return self._insert_workflow_command(row, payload)

    def signal_workflow(
        self, run: int | str | tuple[str, str], signal: str, data: object = None
    ) -> None:
        """`run` is an id, a receipt, or a workflow's name with an idempotency key."""
        row: Row = {"workflow_signal": parse_name("signal", signal)}
        if isinstance(run, tuple):
            workflow, key = run
            row["workflow"] = parse_name("workflow", workflow)
            row["idempotency_key"] = parse_key("idempotency_key", key)
        elif re.fullmatch("i?[0-9]+", str(run)):
            row["workflow_run"] = str(run)
        else:
            raise ValueError(f"run={run!r} must be an id, a receipt or (workflow, idempotency_key)")
        self._insert_workflow_command(row, data)

    def _insert_workflow_command(self, row: Row, payload: object) -> str:
        row["payload"] = encode_payload(payload).decode()
        with closing(self._connection.cursor()) as cursor:
            return f"i{min(self._insert_rows(cursor, [row]))}"

    def _insert_rows(self, cursor: Any, rows: list[Row]) -> Iterable[int]:
        # Django's wrapper keeps the driver's cursor in `cursor`.
        driver_cursor = getattr(cursor, "cursor", cursor)
        psycopg = sys.modules.get("psycopg")
        if psycopg and isinstance(driver_cursor, psycopg.Cursor):
            driver_cursor.row_factory = psycopg.rows.tuple_row
        columns = sorted(set[str]().union(*rows))
        values = [row.get(column) for row in rows for column in columns]
        placeholders = [self._placeholder] * len(values)
        if isinstance(driver_cursor, getattr(psycopg, "RawCursor", ())):
            placeholders = [f"${index + 1}" for index in range(len(values))]
        elif self._dialect == "mysql":
            _encode_non_ascii_values(values, placeholders)
        tuples = "),(".join(map(",".join, zip(*[iter(placeholders)] * len(columns))))
        sql = f"INSERT INTO {self._table} ({','.join(columns)}) VALUES ({tuples})"
        if self._dialect == "postgresql":
            cursor.execute(f"{sql} RETURNING id", values)
            return sorted(_fetch_integers(cursor))
        cursor.execute(sql, values)
        last_row_id, increment = cursor.lastrowid, 1
        if self._dialect == "sqlite":
            return range(last_row_id - len(rows) + 1, last_row_id + 1)
        if len(rows) > 1:
            cursor.execute("SELECT @@auto_increment_increment")
            (increment,) = _fetch_integers(cursor)
        return range(last_row_id, last_row_id + len(rows) * increment, increment)


def _encode_non_ascii_values(values: list[object], placeholders: list[str]) -> None:
    """Sends text as Base64, so that MySQL's connection character set cannot alter it."""
    for index, value in enumerate(values):
        if isinstance(value, str) and not value.isascii():
            values[index] = b2a_base64(value.encode(), newline=False).decode()
            placeholders[index] = "CONVERT(FROM_BASE64(%s) USING utf8mb4)"


def _detect_dialect(connection: object) -> Dialect:
    for base_class in type(connection).__mro__:
        if dialect := DIALECTS_BY_DRIVER.get(base_class.__module__.partition(".")[0]):
            return dialect
    raise TypeError(
        f"cannot detect the SQL dialect of a {type(connection).__name__}; "
        'pass dialect="sqlite", "postgresql" or "mysql"'
    )


def _fetch_integers(cursor: Any) -> list[int]:
    """Returns the single column of a result whose rows are sequences or dictionaries."""
    return [
        int(next(iter(row.values() if isinstance(row, dict) else row))) for row in cursor.fetchall()
    ]


def _split_into_batches(jobs: Iterable[NewJob]) -> Iterator[list[Row]]:
    rows: list[Row] = []
    batch_bytes = 0
    for job in jobs:
        row: Row = {"handler": job.handler, "payload": job.json.decode()}
        row_bytes = len(job.json)
        for name, value in job._fields.items():
            if isinstance(value, list):
                value = ",".join(map(str, value))
            elif not isinstance(value, int):
                value = str(value)
                row_bytes += len(value.encode())
            row[COLUMNS.get(name, name)] = value
        if len(rows) == MAX_STATEMENT_ROWS or (
            rows and batch_bytes + row_bytes > MAX_STATEMENT_BYTES
        ):
            yield rows
            rows, batch_bytes = [], 0
        rows.append(row)
        batch_bytes += row_bytes
    if rows:
        yield rows
