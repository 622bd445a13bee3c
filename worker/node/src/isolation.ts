// Isolates each job from the callbacks and listeners that other jobs registered.

import { AsyncLocalStorage } from "node:async_hooks";

import { sendMessage } from "./channel.js";
import { formatError } from "./errors.js";
import type { Job } from "./job.js";

type Listener = (...args: unknown[]) => void;

/** One attempt of a job, which is the async context of every callback that it schedules. */
export class Attempt {
  isFinished = false;
  /** The first exception that one of its callbacks threw while it was running. */
  uncaught: { error: unknown } | undefined;
  /** The listeners on `process` that are removed when it finishes. */
  listeners: [event: string, listener: Listener][] | undefined;

  constructor(
    readonly handler: string,
    readonly job: Job,
  ) {}
}

/** The time for a job to settle after an uncaught exception; equal to the cancellation timeout. */
const ABORT_TIMEOUT_MS = 2000;
/** The events of `process` whose listeners change how the worker stops or fails. */
const SCOPED_EVENTS = /^(SIG[A-Z0-9]+|uncaughtException|unhandledRejection)$/;

export const currentAttempt = new AsyncLocalStorage<Attempt>();
/** The original `process.exit`, which `installProcessHooks` wraps. */
export const exitProcess: (code?: number | string | null) => never = process.exit.bind(process);

let areHooksInstalled = false;
/** Whether `retire` has been sent. */
export let isRetiring = false;

/** Called before each job. An error before the first call crashes the worker as a boot failure. */
export function installProcessHooks(): void {
  if (areHooksInstalled) return;
  areHooksInstalled = true;
  process.on("unhandledRejection", (reason) => {
    logStrayError("an unhandled rejection", reason);
  });
  process.on("uncaughtException", handleUncaughtException);
  process.on("newListener", (event: string | symbol, listener: Listener) => {
    const attempt = currentAttempt.getStore();
    if (attempt && typeof event === "string" && SCOPED_EVENTS.test(event)) {
      (attempt.listeners ??= []).push([event, listener]);
    }
  });
  const exit = process.exit.bind(process);
  process.exit = (...args) => {
    if (!currentAttempt.getStore()?.isFinished) return exit(...args);
    throw new Error(`process.exit(${args.join()}) was refused, because the job has finished`);
  };
}

export function finishAttempt(attempt: Attempt): void {
  attempt.isFinished = true;
  attempt.listeners?.forEach(([event, listener]) => process.off(event, listener));
}

/** Aborts `job.signal` in the context of `attempt`, to attribute listener errors to it. */
export function abortAttempt(attempt: Attempt, reason?: unknown): void {
  currentAttempt.run(attempt, () => {
    attempt.job.abort(reason);
  });
}

function handleUncaughtException(error: unknown): void {
  logStrayError("an uncaught exception", error);
  const attempt = currentAttempt.getStore();
  // State that jobs share, such as a connection, may be inconsistent.
  isRetiring = true;
  sendMessage({ type: "retire" });
  if (!attempt || attempt.isFinished || attempt.uncaught) return;
  attempt.uncaught = { error };
  abortAttempt(attempt, error);
  // The job may never settle, because its callback threw. A response while it may still be running
  // could let its retry overlap it, so the worker exits instead.
  setTimeout(() => {
    if (!attempt.isFinished) exitProcess(1);
  }, ABORT_TIMEOUT_MS);
}

function logStrayError(kind: string, error: unknown): void {
  const attempt = currentAttempt.getStore();
  const details = `${kind}: ${formatError(error)}`;
  if (!attempt) {
    logWorkerMessage(`code outside any job caused ${details}`);
  } else if (attempt.isFinished) {
    const { handler, job } = attempt;
    logWorkerMessage(`job ${String(job.id)} (${handler}) finished, and then caused ${details}`);
  } else {
    attempt.job.log(details);
  }
}

/** Sends a `log` without `seq`, because standard error is attributed to the running job. */
function logWorkerMessage(message: string): void {
  sendMessage({ type: "log", message });
}
