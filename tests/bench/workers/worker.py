"""The benchmark's Python worker. With the argument `async`, it is asynchronous."""

import sys

import shiftboss
from timestamps import record_pickup

worker = shiftboss.Worker()
worker.handler(lambda job: None, name="noop")
worker.handler(lambda job: record_pickup(job.id, job.payload["sent_ns"]), name="stamp")
worker.handler(lambda job: {"n": job.payload["n"] + 1}, name="count_up")
worker.handler(lambda job: 2 * job.payload["item"], name="double")

if sys.argv[1:]:
    import asyncio

    @worker.handler(name="wait")
    async def sleep_async(job: shiftboss.Job) -> None:
        await asyncio.sleep(job.payload["ms"] / 1000)


worker.run()
