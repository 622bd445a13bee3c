"""A complete worker without a library: shiftboss work -- python3 worker.py"""

import json
import os
from pathlib import Path

# The paths work even under a launcher that does not pass descriptors 3 and 4.
jobs_pipe = os.environ.get("SHIFTBOSS_JOBS_PIPE") or 3
responses_pipe = os.environ.get("SHIFTBOSS_ANSWERS_PIPE") or 4

with open(jobs_pipe, encoding="utf-8") as jobs, open(responses_pipe, "w", buffering=1) as responses:

    def send_message(**message: object) -> None:
        print(json.dumps(message), file=responses)

    send_message(type="ready", protocol=1, pid=os.getpid(), handlers={"count_words": {}})
    for job in map(json.loads, jobs):
        try:
            words = Path(job["payload"]["path"]).read_text().split()
        except Exception as error:
            failure = {"type": type(error).__name__, "message": str(error)}
            send_message(type="fail", seq=job["seq"], error=failure)
        else:
            send_message(type="done", seq=job["seq"], result=len(words))
