"""Workers that use the store's database: `django`, `django-persistent` or `dbapi`, and `mixed`."""

import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlparse

import shiftboss

worker = shiftboss.Worker()
url = os.environ["APPLICATION_DATABASE"]

if sys.argv[1] == "dbapi":
    from producer import connect_database

    connection = connect_database(url)
else:
    import django
    from django.conf import settings
    from django.db import connection, transaction

    parts = urlparse(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": parts.hostname,
        "PORT": parts.port,
        "USER": parts.username,
        "NAME": parts.path[1:],
        "OPTIONS": {"application_name": "application"},
        "CONN_MAX_AGE": None if sys.argv[1] == "django-persistent" else 0,
    }
    settings.configure(DATABASES={"default": database})
    django.setup()


@worker.handler(name="query")
def run_query(job):
    cursor = connection.cursor()
    for statement in job.payload:
        cursor.execute(statement)
    result = cursor.fetchone()[0] if cursor.description else None
    cursor.close()
    return result


@worker.handler
def leak_atomic_block(job):
    transaction.Atomic("default", True, False).__enter__()
    run_query(job)


@worker.handler
def run_slow_query(job):
    time.sleep(0.01)
    return run_query(job)


async def query_async(job):
    from asgiref.sync import sync_to_async

    return await sync_to_async(run_query)(job)


async def query_in_thread(job):
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(executor, run_query, job)


if "mixed" in sys.argv:
    executor = ThreadPoolExecutor(1)
    worker.handler(query_in_thread)
    worker.handler(query_async)
worker.run()
