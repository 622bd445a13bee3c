// Runs jobs sequentially until a handler returns a promise, and concurrently after that.

import { AsyncResource } from "node:async_hooks";
import { types } from "node:util";

import { encodeDone, encodeFailure } from "./responses.js";
import { readMonotonicMicros, sendMessage, writeLines } from "./channel.js";
import {
  abortAttempt,
  Attempt,
  currentAttempt,
  finishAttempt,
  installProcessHooks,
  isRetiring,
} from "./isolation.js";
import { type Handler, Job, type SupervisorMessage } from "./job.js";
import type { Message } from "./options.js";

const DEFAULT_SLOTS = 100;

export class Executor {
  readonly #handlers: ReadonlyMap<string, Handler>;
  /** The handlers that are not known to return a promise. They share one slot. */
  readonly #blockingHandlers = new Set<string>();
  readonly #slots: number;
  /** Whether `slots` has been announced. */
  #isConcurrent: boolean;
  /** The attempts whose promise is pending, by `seq`. */
  readonly #pendingAttempts = new Map<number, Attempt>();
  /** The responses of promises that settled in the same tick, which are written together. */
  #responseBuffer = "";
  /** Every job starts from this async context, so none inherits another's AsyncLocalStorage values. */
  readonly #rootScope = new AsyncResource("ShiftbossWorker");
  readonly #directory = process.cwd();

  /** `slots` is the configured concurrency, if any. */
  constructor(handlers: ReadonlyMap<string, Handler>, slots: number | undefined) {
    this.#handlers = handlers;
    for (const [name, handler] of handlers) {
      if (!types.isAsyncFunction(handler)) this.#blockingHandlers.add(name);
    }
    this.#slots = slots ?? DEFAULT_SLOTS;
    this.#isConcurrent = (slots ?? 1) > 1 || this.#blockingHandlers.size < handlers.size;
  }

  /** Returns the fields of a `ready` or `slots` message that describe the worker's concurrency. */
  describeConcurrency(): Message {
    if (!this.#isConcurrent) return { clock: readMonotonicMicros() };
    const handlers = [...this.#blockingHandlers];
    const group = { handlers, slots: 1, blocking: true };
    return { slots: this.#slots, slot_groups: handlers.length > 0 ? [group] : [] };
  }

  handleMessage(message: SupervisorMessage): void {
    if (message.type === "cancel") {
      const attempt = this.#pendingAttempts.get(message.seq);
      if (attempt) abortAttempt(attempt);
    } else if (message.type === "job") {
      // The clock must be read after the previous response is written: the supervisor relies on
      // that order to determine which jobs can no longer start.
      if (
        message.start_by !== undefined &&
        (this.#isConcurrent || isRetiring || readMonotonicMicros() > message.start_by)
      ) {
        writeLines(`{"type":"skip","seq":${String(message.seq)}}\n`);
      } else {
        installProcessHooks();
        const attempt = new Attempt(message.handler, new Job(message, sendMessage));
        this.#rootScope.runInAsyncScope(this.#startJob, undefined, message.seq, attempt);
      }
    }
  }

  readonly flushResponses = (): void => {
    const text = this.#responseBuffer;
    this.#responseBuffer = "";
    if (text !== "") writeLines(text);
  };

  readonly #startJob = (seq: number, attempt: Attempt): void => {
    currentAttempt.enterWith(attempt);
    let result: unknown;
    try {
      result = this.#handlers.get(attempt.handler)?.(attempt.job);
      if (isThenable(result)) {
        this.#awaitResult(seq, attempt, result);
        return;
      }
    } catch (error) {
      writeLines(this.#failJob(seq, attempt, error));
      return;
    }
    writeLines(this.#completeJob(seq, attempt, result));
  };

  #awaitResult(seq: number, attempt: Attempt, result: PromiseLike<unknown>): void {
    Promise.resolve(result).then(
      (value) => {
        this.#pendingAttempts.delete(seq);
        this.#queueResponse(this.#completeJob(seq, attempt, value));
      },
      (error: unknown) => {
        this.#pendingAttempts.delete(seq);
        this.#queueResponse(this.#failJob(seq, attempt, error));
      },
    );
    this.#pendingAttempts.set(seq, attempt);
    if (this.#blockingHandlers.size > 0 && this.#blockingHandlers.delete(attempt.handler)) {
      this.#isConcurrent = true;
      sendMessage({ type: "slots", ...this.describeConcurrency() });
    }
  }

  #queueResponse(line: string): void {
    if (this.#responseBuffer === "") process.nextTick(this.flushResponses);
    this.#responseBuffer += line;
  }

  /** Returns the encoded `done` response, or a failure if `attempt` or the encoding threw. */
  #completeJob(seq: number, attempt: Attempt, result: unknown): string {
    try {
      if (attempt.uncaught) throw attempt.uncaught.error;
      if (typeof result === "object" && types.isGeneratorObject(result)) {
        throw new TypeError(
          `the handler "${attempt.handler}" returned a generator, which never ran`,
        );
      }
      const line = encodeDone(seq, attempt.job, result);
      this.#finishJob(attempt);
      return line;
    } catch (error) {
      return this.#failJob(seq, attempt, error);
    }
  }

  /** Returns the encoded `fail` or `snooze` response. */
  #failJob(seq: number, attempt: Attempt, error: unknown): string {
    this.#finishJob(attempt);
    try {
      return encodeFailure(seq, attempt.uncaught ? attempt.uncaught.error : error);
    } catch (encodingError) {
      // The `delay` of a Snooze or a RetryLater is invalid.
      return encodeFailure(seq, encodingError);
    }
  }

  #finishJob(attempt: Attempt): void {
    finishAttempt(attempt);
    if (this.#pendingAttempts.size === 0) restoreDirectory(this.#directory);
  }
}

/** Reverts a job's `process.chdir`. `process.cwd()` is cached, so it is rarely a system call. */
function restoreDirectory(directory: string): void {
  try {
    if (process.cwd() === directory) return;
  } catch {
    // The job's working directory was removed.
  }
  try {
    process.chdir(directory);
  } catch {
    // A deployment removed the worker's own directory.
  }
}

function isThenable(value: unknown): value is PromiseLike<unknown> {
  return typeof (value as Partial<PromiseLike<unknown>> | undefined)?.then === "function";
}
