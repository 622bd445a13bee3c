"""Finds and resets the DB-API connections that persist between jobs."""

import gc
import sys
import threading
from contextlib import suppress
from time import monotonic
from typing import Any

CONNECTION_CLASSES = (
    ("sqlite3", "Connection"),
    ("psycopg", "Connection"),
    ("psycopg2.extensions", "connection"),
    ("pymysql.connections", "Connection"),
)
# libpq's `PQTRANS_INTRANS` and `PQTRANS_INERROR`.
IN_TRANSACTION, IN_ERROR = 2, 3
# MySQL's `SERVER_STATUS_IN_TRANS`.
MYSQL_IN_TRANSACTION = 1
# Heap scans after failures take at most about 1/20 of a worker's time.
SCAN_INTERVAL_FACTOR = 20


def _get_libpq_status(connection: Any) -> int | None:
    return getattr(getattr(connection, "info", None), "transaction_status", None)


def is_in_transaction(connection: Any) -> bool:
    with suppress(Exception):  # Some drivers raise once the connection is closed.
        return bool(
            getattr(connection, "in_transaction", False)
            or _get_libpq_status(connection) in (IN_TRANSACTION, IN_ERROR)
            or getattr(connection, "server_status", 0) & MYSQL_IN_TRANSACTION
        )
    return False


def _is_broken(connection: Any) -> bool:
    """Whether `connection` was closed by the server or the network, not by `close`."""
    return bool(
        getattr(connection, "broken", False)  # psycopg
        or getattr(connection, "closed", 0) == 2  # psycopg2
        or not (getattr(connection, "open", True) or connection._closed)  # PyMySQL
    )


def _has_application_threads() -> bool:
    return any(
        thread is not threading.main_thread() and not thread.name.startswith("shiftboss")
        for thread in threading.enumerate()
    )


class ApplicationConnections:
    """Finds connections by scanning the heap, since drivers have no registry of them."""

    def __init__(self) -> None:
        self.connections: list[Any] = []
        self._next_scan_time = 0.0
        self.scan_heap()
        # A transaction that is open at boot may contain session settings.
        self._boot_transactions = list(filter(is_in_transaction, self.connections))

    def scan_heap(self) -> None:
        driver_classes = (
            getattr(sys.modules.get(module), name, None) for module, name in CONNECTION_CLASSES
        )
        if classes := tuple(filter(None, driver_classes)):
            self.connections, start_time = [], monotonic()
            # `isinstance` would read `__class__`, which evaluates lazy proxies.
            self.connections = [
                instance for instance in gc.get_objects() if issubclass(type(instance), classes)
            ]
            duration = monotonic() - start_time
            self._next_scan_time = start_time + duration * SCAN_INTERVAL_FACTOR

    def scan_heap_if_due(self) -> None:
        if monotonic() >= self._next_scan_time:
            self.scan_heap()

    def roll_back_transactions(self, has_job_failed: bool, is_only_job: bool) -> bool:
        """Returns whether any transaction was rolled back."""
        has_rolled_back = False
        for connection in filter(is_in_transaction, self.connections):
            is_aborted = _get_libpq_status(connection) == IN_ERROR
            if not is_only_job or _has_application_threads():
                # The transaction may belong to other code that is still running.
                if not (is_aborted and has_job_failed):
                    continue
            elif connection in self._boot_transactions and not (is_aborted or has_job_failed):
                continue
            with suppress(Exception):
                connection.rollback()
                has_rolled_back = True
        return has_rolled_back

    def has_broken_connection(self) -> bool:
        if not any(map(_is_broken, self.connections)):
            return False
        # Rescan, because the application may already have replaced the connection.
        self.connections, self._boot_transactions = [], []
        gc.collect()
        self.scan_heap()
        return any(map(_is_broken, self.connections))
