"""Manages Django's database connections around a job, as Django does around a request."""

import re
import sys
import threading
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from shiftboss._connections import is_in_transaction
from shiftboss._running_jobs import RunningJobs

# `SET` at the start of a statement, or `set_config`, unless it is scoped to the transaction.
SESSION_SETTING_PATTERN = r"""(?isx)
    (?:^|;) (?:\s|--[^\n]*|/\*.*?\*/)*+ SET \s++ (?!(?:LOCAL|TRANSACTION|CONSTRAINTS)\b)
    | \b set_config \s* \( (?![^()]*,\s*true\s*\))
"""


class DjangoConnections:
    def __init__(self, running_jobs: RunningJobs) -> None:
        from django.db.backends.signals import connection_created

        # Every thread's connections, including those of `sync_to_async` and of thread pools.
        self._connections: WeakSet[Any] = WeakSet()
        self._lock = threading.Lock()
        self._running_jobs = running_jobs
        self._session_setting = re.compile(SESSION_SETTING_PATTERN)
        for connection in _list_thread_connections():
            self._add_connection(connection)
        connection_created.connect(self._add_connection)

    def _add_connection(self, connection: Any, **_: object) -> None:
        with self._lock:
            self._connections.add(connection)
        # Session settings from earlier `connection_created` receivers are retained.
        vars(connection).pop("is_usable", None)
        wrappers = connection.execute_wrappers
        if connection.vendor != "sqlite" and self._execute_query not in wrappers:
            # Not appended, since an enclosing `execute_wrapper` block pops the last one.
            wrappers.insert(0, self._execute_query)

    def _execute_query(self, execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
        """After a session-level `SET`, makes the connection unusable once its job ends."""
        connection = context["connection"]
        text = sql.as_string(connection.connection) if hasattr(sql, "as_string") else sql
        if isinstance(text, str) and self._session_setting.search(text):
            owner = self._running_jobs.get_current_job()
            # Django's health check calls `is_usable`, including in application threads.
            connection.is_usable = lambda: (
                self._running_jobs.is_running(owner) and type(connection).is_usable(connection)
            )
        return execute(sql, params, many, context)

    def request_health_checks(self) -> None:
        """Enables Django's health check for the next use of each idle connection."""
        with self._lock:
            for connection in self._connections:
                if connection.autocommit and not connection.in_atomic_block:
                    connection.health_check_enabled = True
                    connection.health_check_done = False


def release_thread_connections() -> bool:
    """Applies `CONN_MAX_AGE` in this thread. Returns whether it rolled back a transaction."""
    has_rolled_back = False
    for connection in _list_thread_connections():
        if connection.connection is None and not connection.in_atomic_block:
            continue
        # Errors mean that the connection is already broken. Django then discards it.
        with suppress(Exception):
            is_open = connection.in_atomic_block or is_in_transaction(connection.connection)
            has_rolled_back |= is_open
            if has_session_settings := vars(connection).pop("is_usable", None):
                # Django's `close` alone would return it to a pool with its settings.
                with suppress(Exception):
                    connection.connection.close()
            if is_open:
                _abort_transaction(connection)
            elif has_session_settings:
                connection.close()
            else:
                connection.close_if_unusable_or_obsolete()
    return has_rolled_back


def _abort_transaction(connection: Any) -> None:
    # Inside `atomic`, `close` would leave the connection unable to reconnect.
    connection.in_atomic_block = connection.needs_rollback = False
    connection.savepoint_ids, connection.atomic_blocks = [], []
    connection.run_on_commit = []
    try:
        # `close` does nothing to an in-memory SQLite database.
        connection.rollback()
        connection.set_autocommit(connection.settings_dict["AUTOCOMMIT"])
    finally:
        connection.close()


def _list_thread_connections() -> list[Any]:
    if not sys.modules["django.conf"].settings.configured:
        return []
    connections = sys.modules["django.db"].connections
    if sys.modules["django"].VERSION < (4, 1):
        return list(connections.all())
    return list(connections.all(initialized_only=True))
