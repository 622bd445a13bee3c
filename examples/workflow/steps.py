"""The Python steps of workflows/release.toml. Run in this directory:

shiftboss workflow start release --payload '{"files":["steps.py","shiftboss.toml"]}'
shiftboss flush
shiftboss workflow approve 1    # or reject, which removes the staging directory
shiftboss flush
shiftboss workflow timeline 1
"""

import gzip
from pathlib import Path

import shiftboss

worker = shiftboss.Worker()


@worker.handler(name="stage")
def create_staging_directory(job: shiftboss.Job) -> dict[str, str]:
    directory = Path(f"staging-{job.workflow}")
    directory.mkdir(exist_ok=True)
    job.save_artifact("manifest", "\n".join(job.payload["files"]))
    return {"directory": str(directory)}


@worker.handler(name="compress", permanent_errors=[FileNotFoundError])
def compress_file(job: shiftboss.Job) -> int:
    source = Path(job.payload["item"])
    target = Path(job.payload["state"]["directory"], f"{source.name}.gz")
    return target.write_bytes(gzip.compress(source.read_bytes()))


worker.run()
