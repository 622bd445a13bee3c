"""Runs five-step DBOS workflows and prints the start and end times.

Arguments: `URL EXECUTOR_ID RUN_COUNT THREAD_COUNT`.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from dbos import DBOS

url, executor_id = sys.argv[1:3]
run_count, thread_count = map(int, sys.argv[3:5])
DBOS(
    config={
        "name": "bench",
        "system_database_url": url.replace("postgres:", "postgresql:"),
        "executor_id": executor_id,
        "log_level": "ERROR",
    }
)


@DBOS.step()
def increment_counter(state: dict[str, int]) -> dict[str, int]:
    return {"n": state["n"] + 1}


@DBOS.workflow()
def run_five_steps(state: dict[str, int]) -> dict[str, int]:
    for _ in range(5):
        state = increment_counter(state)
    return state


DBOS.launch()
start_time = time.monotonic()
with ThreadPoolExecutor(thread_count) as pool:
    assert all(state == {"n": 5} for state in pool.map(run_five_steps, [{"n": 0}] * run_count))
print(start_time, time.monotonic())
DBOS.destroy()
