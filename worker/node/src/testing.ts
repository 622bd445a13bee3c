// Runs a handler in a unit test, without a supervisor.

import { type Handler, Job } from "./job.js";
import { cloneAsJson } from "./json.js";
import type { Message, NewJob } from "./options.js";

/** The outputs of a handler, after the same JSON round trip as in a worker. */
export interface Report {
  result: unknown;
  progress: unknown;
  logs: string[];
  dispatched: NewJob[];
  artifacts: Message;
}

/** Runs `handler` in this process. An error that it throws rejects the promise. */
export async function runInline<Payload>(
  handler: Handler<Payload>,
  payload: Payload,
  { attempt = 1, progress }: { attempt?: number; progress?: unknown } = {},
): Promise<Report> {
  const logs: string[] = [];
  const recordLog = ({ type, message }: Message) => type === "log" && logs.push(message as string);
  const metadata = { type: "job", seq: 1, id: 1, attempt, handler: handler.name, queue: "default" };
  const data = {
    payload: cloneAsJson(payload ?? {}, "`payload`"),
    progress: cloneAsJson(progress, "`progress`"),
  };
  const job = new Job<Payload>({ ...metadata, ...data }, recordLog);
  const result = cloneAsJson(await handler(job), "the result");
  return {
    result,
    progress: cloneAsJson(job.progress, "`progress`"),
    logs,
    dispatched: job.followUps,
    artifacts: job.artifacts ?? {},
  };
}
