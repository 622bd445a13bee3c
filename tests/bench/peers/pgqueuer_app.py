"""pgqueuer through its library API.

Arguments: `migrate URL`, `fill URL FILE`, `drain URL BATCH`, `work URL BATCH` or `stream URL`.
"""

import json
import sys
from pathlib import Path

import asyncpg
import uvloop
from pgqueuer.db import AsyncpgDriver
from pgqueuer.models import Job
from pgqueuer.qm import QueueManager
from pgqueuer.queries import Queries
from pgqueuer.types import QueueExecutionMode
from timestamps import read_payloads, record_pickup


async def run_worker(queries: Queries, batch_size: int, mode: QueueExecutionMode) -> None:
    manager = QueueManager(queries)

    @manager.entrypoint("noop")
    async def handle_noop(job: Job) -> None:
        pass

    @manager.entrypoint("stamp")
    async def handle_stamp(job: Job) -> None:
        record_pickup(job.id, json.loads(job.payload)["sent_ns"])

    await manager.run(batch_size=batch_size, mode=mode)


async def main(action: str, url: str, operand: str = "") -> None:
    queries = Queries(AsyncpgDriver(await asyncpg.connect(url)))
    match action:
        case "migrate":
            await queries.install()
        case "fill":
            payloads = Path(operand).read_bytes().splitlines()
            await queries.enqueue(["noop"] * len(payloads), payloads, [0] * len(payloads))
        case "drain":
            await run_worker(queries, int(operand), QueueExecutionMode.drain)
        case "work":
            await run_worker(queries, int(operand), QueueExecutionMode.continuous)
        case "stream":
            for payload in read_payloads():
                await queries.enqueue("stamp", json.dumps(payload).encode())


uvloop.run(main(*sys.argv[1:]))
