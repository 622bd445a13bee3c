"""Records and plots the pool size under sleeping jobs, CPU-bound jobs and no load."""

import json
import time
from bisect import bisect
from collections.abc import Iterator
from itertools import pairwise

from harness import install, procfs
from harness.bench import Bench
from harness.jobs import build_timed_jobs
from harness.report import Row
from harness.shiftboss import IDLE_GRACE_SECONDS, Pool, create_store
from harness.timeline import record_timeline

OUTPUT_PATH = "docs/scaling.svg"
# Host CPU time has a 10 ms resolution, which is too coarse for adjacent samples.
SAMPLES_PER_POINT = 10


def plot_scaling(bench: Bench) -> Iterator[Row]:
    cores = procfs.count_usable_cores()
    # Long enough to show a scale-down, both under load and when idle.
    phase_seconds = IDLE_GRACE_SECONDS + 4
    loads = {
        "sleeping jobs": build_timed_jobs("sleep", 2000, ms=100),
        "CPU-burning jobs": build_timed_jobs("burn", phase_seconds * 20 * cores, ms=50),
    }
    phase_starts: dict[str, float] = {}
    with create_store(bench) as shiftboss:
        with (
            shiftboss.start_supervisor(Pool(1, 32)) as supervisor,
            record_timeline(supervisor) as timeline,
        ):
            time.sleep(1)
            for label, jobs in loads.items():
                phase_starts[label] = shiftboss.dispatch_jobs(jobs)
                phase_starts["idle"] = shiftboss.wait_for_last_end(supervisor)
            time.sleep(phase_seconds)

        starts = [entry.seconds for entry in shiftboss.execution_log.read_entries("start")]
        ends = [entry.seconds for entry in shiftboss.execution_log.read_entries("end")]
        origin = timeline.samples[0].timestamp
        points = [
            {
                "seconds": sample.timestamp - origin,
                "backlog": sum(
                    loads[label].count for label in loads if phase_starts[label] <= sample.timestamp
                )
                - bisect(starts, sample.timestamp),
                "workers": len(sample.worker_pids),
                "busy": bisect(starts, sample.timestamp) - bisect(ends, sample.timestamp),
                "cpu": (sample.host_cpu_seconds - previous.host_cpu_seconds)
                / (sample.timestamp - previous.timestamp),
            }
            for previous, sample in pairwise(timeline.samples[::SAMPLES_PER_POINT])
        ]
        phase_offsets = {label: start_time - origin for label, start_time in phase_starts.items()}
        recording_path = shiftboss.context.path / "run.json"
        recording_path.write_text(json.dumps({"phases": phase_offsets, "points": points}))
        script = install.ROOT / "tests/bench/draw.py"
        shiftboss.context.run_process(
            install.install_python_packages(), script, recording_path, install.ROOT / OUTPUT_PATH
        )
    yield Row("Plot", ours=OUTPUT_PATH, result="written")
