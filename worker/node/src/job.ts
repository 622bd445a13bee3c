// Running jobs, and the errors that control retries.

import { format } from "node:util";

import { formatError } from "./errors.js";
import { cloneAsJson } from "./json.js";
import {
  convertJobFields,
  convertValue,
  DURATION,
  type Message,
  NAME,
  type NewJob,
  type Options,
} from "./options.js";
import type { Duration } from "./time.js";

/** The value that a handler returns, or resolves to, is the job's result. */
export type Handler<Payload = unknown> = (job: Job<Payload>) => unknown;

export interface SupervisorMessage {
  type: string;
  seq: number;
  id: number;
  attempt: number;
  handler: string;
  queue: string;
  payload: unknown;
  workflow?: number;
  start_by?: number;
  progress?: unknown;
}

/** The job that a handler is running. */
// eslint-disable-next-line @typescript-eslint/no-unnecessary-type-parameters -- types `payload`
export class Job<Payload = unknown> {
  readonly id: number;
  /** The attempt number, from 1. Interrupted attempts are counted. */
  readonly attempt: number;
  readonly queue: string;
  readonly payload: Payload;
  /** The last progress that any attempt reported. */
  progress: unknown;
  /** The jobs that will be enqueued if this one completes. */
  readonly followUps: NewJob[] = [];
  /** The id of the job's workflow run, if any. */
  readonly workflow: number | undefined;
  /** The artifacts that are stored if this job completes. */
  artifacts: Message | undefined;
  readonly #seq: number;
  readonly #sendMessage: (message: Message) => void;
  #controller?: AbortController;

  constructor(message: SupervisorMessage, sendMessage: (message: Message) => void) {
    this.id = message.id;
    this.attempt = message.attempt;
    this.queue = message.queue;
    this.payload = message.payload as Payload;
    this.progress = message.progress;
    this.workflow = message.workflow;
    this.#seq = message.seq;
    this.#sendMessage = sendMessage;
  }

  /** Aborts when the job times out or is cancelled. Pass it to the job's asynchronous calls. */
  get signal(): AbortSignal {
    return (this.#controller ??= new AbortController()).signal;
  }

  /** Aborts `signal`. The worker calls this when it receives `cancel`. */
  abort(reason?: unknown): void {
    (this.#controller ??= new AbortController()).abort(reason);
  }

  /** Appends `line` to the attempt's stored output. */
  log(line: unknown): void {
    const message = Error.isError(line) ? formatError(line) : format(line);
    this.#sendMessage({ type: "log", seq: this.#seq, message });
  }

  /** Stores `data` as the job's progress, which a retry reads from `progress`. */
  reportProgress(data: unknown): void {
    this.#sendMessage({ type: "progress", seq: this.#seq, data });
    this.progress = data;
  }

  /** Stores `content` under `key` in the workflow run, only if the job completes. */
  saveArtifact(key: string, content: unknown): void {
    const name = convertValue("key", key, NAME);
    this.artifacts = { ...this.artifacts, [name]: cloneAsJson(content, "`content`") };
  }

  /** Enqueues a follow-up job, only if this job completes. */
  dispatch(handler: string, payload: unknown = {}, options: Options = {}): void {
    convertJobFields(handler, options);
    this.followUps.push({ handler, payload: cloneAsJson(payload, "`payload`"), ...options });
  }
}

/** Buries the job without a retry. Subclasses have the same effect. */
export class PermanentError extends Error {}

/** Fails the attempt, and schedules the retry after `delay` instead of the backoff. */
export class RetryLater extends Error {
  constructor(
    readonly delay: Duration,
    message = `to be retried in ${formatDelay(delay)}`,
  ) {
    super(message);
  }
}

/** Requeues the job after `delay`. The attempt does not count toward `maxAttempts`. */
export class Snooze extends Error {
  constructor(readonly delay: Duration) {
    super(`snoozed for ${formatDelay(delay)}`);
  }
}

/** Throws if `delay` is not a duration. A negative number is clamped to 0. */
export function getDelaySeconds(delay: Duration): number {
  return convertValue("delay", typeof delay === "number" ? Math.max(delay, 0) : delay, DURATION);
}

function formatDelay(delay: Duration): string {
  const seconds = getDelaySeconds(delay);
  return typeof delay === "string" ? delay : `${String(seconds)}s`;
}
