// The producer's and the handler's side of harness/stream.py, for Shiftboss and its peers.

import { openSync, readSync, writeSync } from "node:fs";

const readMonotonicNs = () => Number(process.hrtime.bigint());
let executionLog;

/** Yields the current time for each byte of standard input. */
export function* readPayloads() {
  const buffer = Buffer.alloc(1);
  while (readSync(0, buffer)) yield { sent_ns: readMonotonicNs() };
}

export function recordPickup(jobId, payload) {
  const latencyNs = readMonotonicNs() - payload.sent_ns;
  executionLog ??= openSync(process.env.BENCH_EXECUTION_LOG, "a");
  writeSync(executionLog, `pickup ${jobId} ${process.pid} ${latencyNs}\n`);
}
