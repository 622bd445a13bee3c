// The job and response pipes between a worker and its supervisor.

import { constants, fstatSync, openSync, statSync, type BigIntStats, writeSync } from "node:fs";
import { Socket } from "node:net";

import type { SupervisorMessage } from "./job.js";
import { parseJson, stringifyJson } from "./json.js";
import type { Message } from "./options.js";

const PIPE_BUF = 4096;

let jobsFd = 3;
let responsesFd = 4;

/** Opens both pipes. Exits with status 2 if no supervisor started this process. */
export function openPipes(): void {
  if (process.env.SHIFTBOSS_WORKER) {
    // O_NONBLOCK keeps `open` from waiting for a writer if the supervisor has died.
    const jobs = openPipe(3, "SHIFTBOSS_JOBS_PIPE", constants.O_RDONLY | constants.O_NONBLOCK);
    const responses = openPipe(4, "SHIFTBOSS_ANSWERS_PIPE", constants.O_WRONLY);
    if (jobs !== undefined && responses !== undefined) {
      [jobsFd, responsesFd] = [jobs, responses];
      return;
    }
  }
  const command = `shiftboss work -- node ${process.argv.slice(1).join(" ")}`;
  console.error(`this program is a Shiftboss worker; start it with \`${command}\``);
  process.exit(2);
}

/** Returns `fd` if it is the inherited pipe, else a descriptor for the path in `variable`. */
function openPipe(fd: number, variable: string, flags: number): number | undefined {
  const path = process.env[variable] ?? "";
  Reflect.deleteProperty(process.env, variable);
  const inheritedId = getFifoId(() => fstatSync(fd, { bigint: true }));
  const pathId = getFifoId(() => statSync(path, { bigint: true }));
  if (pathId !== undefined && pathId !== inheritedId) return openSync(path, flags);
  // Under a sandbox, `path` may be inaccessible and `fd` valid.
  return inheritedId === undefined ? undefined : fd;
}

/** Returns the device and inode, or `undefined` if `stat` fails or describes no FIFO. */
function getFifoId(stat: () => BigIntStats): string | undefined {
  try {
    const stats = stat();
    return stats.isFIFO() ? `${String(stats.dev)}:${String(stats.ino)}` : undefined;
  } catch {
    return undefined;
  }
}

/** Blocks until every byte of `text` is in the response pipe. */
export function writeLines(text: string): void {
  const writtenBytes = writeSync(responsesFd, text);
  // A write of up to PIPE_BUF bytes is atomic, and a UTF-16 code unit takes at most 3 bytes.
  if (text.length * 3 <= PIPE_BUF || writtenBytes === Buffer.byteLength(text)) return;
  const bytes = Buffer.from(text);
  for (let offset = writtenBytes; offset < bytes.length;)
    offset += writeSync(responsesFd, bytes, offset);
}

export function sendMessage(message: Message): void {
  writeLines(`${stringifyJson(message)}\n`);
}

/** Yields the messages of each read, until the supervisor closes the job pipe. */
export async function* readMessageBatches(): AsyncGenerator<SupervisorMessage[]> {
  const pipe = new Socket({ fd: jobsFd, writable: false }).setEncoding("utf8");
  let partialLine = "";
  for await (const chunk of pipe as AsyncIterable<string>) {
    const end = chunk.lastIndexOf("\n");
    if (end < 0) {
      partialLine += chunk;
      continue;
    }
    const lines = (partialLine + chunk.slice(0, end)).split("\n");
    partialLine = chunk.slice(end + 1);
    yield lines.map((line) => parseJson(line) as SupervisorMessage);
  }
}

/** Returns CLOCK_MONOTONIC in microseconds. */
export function readMonotonicMicros(): number {
  const [seconds, nanoseconds] = process.hrtime();
  return seconds * 1e6 + Math.floor(nanoseconds / 1e3);
}
