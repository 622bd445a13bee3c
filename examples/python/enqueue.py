"""Enqueues a `compress` job for each path argument."""

import sqlite3
import sys

import shiftboss

with sqlite3.connect("shiftboss.db") as connection:
    jobs = (shiftboss.NewJob("compress", {"path": path}) for path in sys.argv[1:])
    print(*shiftboss.Producer(connection).enqueue_many(jobs))
