"""The Python fixture of the library conformance suite.

Its arguments are `worker`, `async-worker`, `inline`, `client` or `produce URL`.
"""

import asyncio
import os
import sqlite3
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlparse

import shiftboss

worker = shiftboss.Worker()


class Scripted(Exception):
    pass


@worker.handler(name="echo")
def echo_payload(job):
    return job.payload


@worker.handler(
    name="tuned",
    queue="tuned",
    max_attempts=2,
    backoff=[timedelta(0)],
    on_buried="echo",
)
def fail_with_settings(job):
    raise Scripted("tuned")


@worker.handler(name="act")
def run_action(job):
    action = job.payload["do"]
    if action == "raise":
        raise Scripted("naïve \ud800 🚀")
    if action == "permanent":
        raise shiftboss.PermanentError("unrecoverable")
    if action == "retry":
        raise shiftboss.RetryLater(timedelta(hours=2))
    if action == "resume" and job.progress is None:
        job.report_progress({"done": 7})
        raise shiftboss.Snooze(0)
    if action == "log":
        job.log("logged")
        print('{"type":"fail"}', end="")
    if action == "follow":
        job.dispatch("echo", {"from": job.id}, priority=3, delay="1h", max_attempts=9)
    if action == "unencodable":
        return object()
    if action == "crash":
        os._exit(9)
    return job.progress


@worker.handler(name="keep")
def save_state_artifact(job):
    job.save_artifact(str(job.workflow), job.payload)


def sleep_sync(job):
    Path(f"started-{job.id}").touch()
    time.sleep(job.payload["ms"] / 1000)
    return os.getpid()


async def sleep_async(job):
    Path(f"started-{job.id}").touch()
    await asyncio.sleep(job.payload["ms"] / 1000)
    return os.getpid()


def connect_database(url):
    if url.startswith("postgres"):
        import psycopg

        return psycopg.connect(url, row_factory=psycopg.rows.dict_row)
    if url.startswith("mysql"):
        import pymysql

        parts = urlparse(url)
        address = {
            "host": parts.hostname,
            "port": parts.port,
            "database": parts.path[1:],
        }
        return pymysql.connect(user=parts.username, **address)
    return sqlite3.connect(url)


def run_producer(url):
    connection = connect_database(url)
    producer = shiftboss.Producer(connection)
    producer.enqueue("echo", "rolled back")
    producer.start_workflow("w")
    connection.rollback()
    receipts = [
        producer.enqueue("echo", {"text": "é🚀 ' %s ? \\", "big": 2**63 - 1}),
        producer.enqueue(
            "echo",
            queue="q",
            priority=-3,
            at=datetime(2087, 1, 1, tzinfo=UTC),
            expires=datetime(2087, 1, 2, tzinfo=UTC),
            max_attempts=7,
            timeout="5m",
            backoff=[1, "2s"],
            idempotency_key="i",
            unique_key="u",
            key="k",
            cost=2,
        ),
        *producer.enqueue_many(shiftboss.NewJob("echo", [index]) for index in range(1200)),
    ]
    run = producer.start_workflow("w", {"n": 1}, idempotency_key="k")
    producer.signal_workflow(run, "x", 2)
    producer.signal_workflow(("w", "k"), "y", {"k": 3})
    connection.commit()
    print(*receipts)


def run_api_client():
    client = shiftboss.Client()
    first_id = client.enqueue("echo", {"text": "é🚀", "big": 2**63 - 1}, queue="a&b", delay="1h")
    bulk_ids = client.enqueue_many(
        shiftboss.NewJob("echo", [index], queue="a&b") for index in (1, 2)
    )
    dead_letter_ids = [job["id"] for job in client.dead_letters("dead", error_type="Unrecoverable")]
    mutation_counts = (
        client.retry_dead_letters(dead_letter_ids[:2]),
        client.delete_dead_letters(dead_letter_ids[2:]),
    )
    print(
        first_id,
        *bulk_ids,
        client.size("a&b"),
        client.job(first_id)["payload"]["big"],
        *mutation_counts,
    )
    try:
        client.job(999)
    except shiftboss.ApiError as error:
        print(error.status, error)


match sys.argv[1:]:
    case ["client"]:
        run_api_client()
    case ["produce", url]:
        run_producer(url)
    case ["inline"]:
        logged, dispatching = (
            shiftboss.run_inline(run_action, {"do": action}) for action in ("log", "follow")
        )
        resumed = shiftboss.run_inline(run_action, {"do": "resume"}, progress=7)
        print("", *logged.logs, dispatching.dispatched[0].handler, resumed.result)
    case [kind]:
        worker.handler(sleep_async if kind == "async-worker" else sleep_sync, name="wait")
        worker.run()
