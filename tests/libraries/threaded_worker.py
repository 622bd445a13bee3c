"""A protocol worker that runs each job's scripted payload in a thread.

The argument is a JSON object of fields for its `ready` line.
"""

import json
import os
import sys
import threading
import time

write_lock = threading.Lock()


def send_message(message):
    with write_lock:
        os.write(4, json.dumps(message).encode() + b"\n")


def record_event(event, job):
    with open("execution.log", "a") as execution_log:
        execution_log.write(f"{event} {job['id']} {os.getpid()} {job['handler']}\n")


def run_job(job):
    script = job["payload"]
    record_event("start", job)
    if "slots" in script:
        send_message({"type": "slots", "slots": script["slots"]})
    while "gate" in script and not os.path.exists(f"{script['gate']}.gate"):
        time.sleep(0.02)
    if script.get("crash"):
        os._exit(9)
    record_event("end", job)
    send_message({"type": "done", "seq": job["seq"]} | script.get("response", {}))


send_message({"type": "ready", "protocol": 1} | json.loads(sys.argv[1]))
with open(3) as lines:
    for message in map(json.loads, lines):
        if message["type"] == "job":
            threading.Thread(target=run_job, args=[message], daemon=True).start()
