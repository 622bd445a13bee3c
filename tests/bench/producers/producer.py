"""Enqueues jobs through the Python library.

With `URL`, it commits a job for each byte of standard input. With `URL BATCH ROUNDS`, it prints
the seconds that ROUNDS transactions of BATCH jobs take.
"""

import sqlite3
import sys
import time
from urllib.parse import urlparse

import psycopg
import pymysql
import shiftboss
from timestamps import read_payloads

url, is_stream = sys.argv[1], len(sys.argv) == 2
parts = urlparse(url)
if parts.scheme == "mysql":
    address = {"host": parts.hostname, "port": parts.port, "database": parts.path[1:]}
    connection = pymysql.connect(user=parts.username, autocommit=is_stream, **address)
elif parts.scheme:
    connection = psycopg.connect(url, autocommit=is_stream)
else:
    connection = sqlite3.connect(url, isolation_level=None if is_stream else "DEFERRED")

producer, start_time = shiftboss.Producer(connection), time.monotonic()
if is_stream:
    for payload in read_payloads():
        producer.enqueue("stamp", payload)
else:
    batch_size, rounds = map(int, sys.argv[2:])
    for _ in range(rounds):
        jobs = (shiftboss.NewJob("noop", {"data": "xxxxxxxxx"}) for _ in range(batch_size))
        producer.enqueue_many(jobs)
        connection.commit()
    print(time.monotonic() - start_time)
