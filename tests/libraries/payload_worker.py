"""A protocol worker with 100 slots, whose jobs receive or return large amounts of data.

A handler's name selects its response. With the argument N, no job ends until N jobs have started.
"""

import json
import sys
import threading

MAX_JSON_BYTES = 8 << 20
LARGE_TEXT = b'"' + b"x" * (MAX_JSON_BYTES - 2) + b'"'
ERROR_TEXT = b'"' + b"x" * 250_000 + b'"'
RESPONSES = {
    "consume": [b'"type":"done"'],
    "return_result": [b'"type":"done","result":', LARGE_TEXT],
    "dispatch_small": [
        b'"type":"done","dispatch":[',
        b",".join([b'{"handler":"h","queue":"q"}'] * 600_000),
        b"]",
    ],
    "dispatch_large": [
        b'"type":"done","dispatch":[',
        b",".join([b'{"handler":"h","queue":"q","payload":' + LARGE_TEXT + b"}"] * 3),
        b"]",
    ],
    "fail": [b'"type":"fail","output":', ERROR_TEXT, b',"error":{"trace":', ERROR_TEXT, b"}"],
}

write_lock = threading.Lock()
all_started = threading.Event()


def send_message(*parts):
    with write_lock, open(4, "wb", closefd=False) as responses:
        responses.writelines([b"{", *parts, b"}\n"])


def run_job(seq, handler):
    all_started.wait()
    send_message(b'"seq":%d,' % seq, *RESPONSES[handler])


send_message(b'"type":"ready","protocol":1,"slots":100')
with open(3, "rb") as lines:
    start_count = 0
    for job in map(json.loads, lines):
        if job["type"] != "job":
            continue
        with open("payload_sizes.log", "a") as log:
            log.write(f"{len(job['payload'])} {len(job.get('progress', ''))}\n")
        threading.Thread(target=run_job, args=[job["seq"], job["handler"]], daemon=True).start()
        start_count += 1
        if start_count >= int(sys.argv[1]):
            all_started.set()
