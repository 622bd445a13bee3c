"""Compresses files. A retry resumes from the offsets in the job's progress."""

import gzip
from pathlib import Path

import shiftboss

CHUNK_BYTES = 8 << 20

worker = shiftboss.Worker()


@worker.handler(name="compress", permanent_errors=[FileNotFoundError], timeout="10m")
def compress_file(job: shiftboss.Job) -> dict[str, int]:
    source = Path(job.payload["path"])
    target = source.with_name(f"{source.name}.gz")
    read_offset, written_bytes = job.progress or (0, 0)
    with source.open("rb") as source_file, target.open("ab") as target_file:
        source_file.seek(read_offset)
        target_file.truncate(written_bytes)
        # Concatenated gzip streams form a valid gzip file.
        while chunk := source_file.read(CHUNK_BYTES):
            written_bytes += target_file.write(gzip.compress(chunk))
            target_file.flush()
            job.report_progress([source_file.tell(), written_bytes])
    return {"before": source.stat().st_size, "after": written_bytes}


if __name__ == "__main__":
    worker.run()
