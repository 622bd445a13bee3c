"""awa through its Python API: `migrate URL`, `work URL MAX_WORKERS CLAIM_BATCH` or `stream URL`."""

import asyncio
import sys
from dataclasses import dataclass

import awa
import uvloop
from timestamps import read_payloads, record_pickup


@dataclass
class Stamp:
    sent_ns: int


async def run_worker(client: awa.AsyncClient, max_workers: int, claim_batch_size: int) -> None:
    @client.task(Stamp, queue="default")
    async def handle_stamp(job: awa.Job) -> None:
        record_pickup(job.id, job.args.sent_ns)

    queue = {"name": "default", "max_workers": max_workers, "claim_batch_size": claim_batch_size}
    await client.start([queue])
    await asyncio.Event().wait()


async def main(action: str, url: str, *operands: str) -> None:
    client = awa.AsyncClient(url)
    match action:
        case "migrate":
            await client.migrate()
            await client.install_queue_storage()
        case "work":
            await run_worker(client, *map(int, operands))
        case "stream":
            for payload in read_payloads():
                await client.insert(Stamp(**payload))


uvloop.run(main(*sys.argv[1:]))
