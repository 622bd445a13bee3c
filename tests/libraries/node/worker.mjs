// The handlers of tests/suite/libraries/node.rs. The argument `mixed` adds an async function.

import { AsyncLocalStorage } from "node:async_hooks";
import { existsSync, writeFileSync } from "node:fs";
import { setTimeout } from "node:timers";
import { setTimeout as sleep } from "node:timers/promises";

import { RetryLater, Snooze, Worker } from "../../../worker/node/dist/index.js";

async function waitForFile(path, signal) {
  while (!existsSync(path)) await sleep(10, undefined, { signal });
}

async function waitForGate(job) {
  writeFileSync(`started-${job.id}`, "");
  await waitForFile("gate", job.signal);
  return process.pid;
}

function blockUntilGate(job) {
  writeFileSync(`started-${job.id}`, "");
  while (!existsSync("gate")) Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 10);
  return process.pid;
}

function createHttpError(message, options) {
  const config = { headers: { Authorization: "Bearer s3cret" } };
  return Object.assign(new Error(message, options), { config, toJSON: () => config });
}

function createCircularError() {
  const error = createHttpError("circular");
  return Object.assign(error, { cause: error });
}

function throwHttpError(message) {
  throw createHttpError(message);
}

const tenant = new AsyncLocalStorage();

const UNCAUGHT_ERRORS = {
  rejection: () => Promise.reject(createHttpError("late rejection")),
  timer: () => setTimeout(throwHttpError, 0, "late exception"),
  exit: () => setTimeout(() => process.exit(3)),
};

const THROWN_VALUES = {
  error: () => createHttpError("status 401", { cause: createHttpError("socket closed") }),
  aggregate: () => new AggregateError([createHttpError("first"), createHttpError("second")]),
  object: () => ({ message: "plain object", headers: { Authorization: "Bearer s3cret" } }),
  response: () => new Error("failed", { cause: { headers: { Authorization: "Bearer s3cret" } } }),
  circular: createCircularError,
  getter: () => Object.defineProperty(new Error(), "message", { get: () => throwHttpError("x") }),
  null: () => null,
  snooze: () => new Snooze("10 mins later"),
  retry: () => new RetryLater(NaN),
};

const RESULTS = {
  common: () => ({ map: new Map([["a", new Set([2n ** 64n])]]), date: new Date(0) }),
  circular: () => globalThis,
  function: () => waitForGate,
  promise: () => ({ notAwaited: Promise.resolve(1) }),
  oversized: () => "é".repeat(20 << 20),
};

let isConnectionBroken = false;
process.once("SIGUSR2", () => {
  isConnectionBroken = true;
  throwHttpError("connection lost");
});

const worker = new Worker()
  .handler("noop", () => {})
  .handler("arrow", (job) => waitForGate(job))
  .handler("bound", waitForGate.bind(null))
  .handler("thenable", (job) => ({ then: (...callbacks) => waitForGate(job).then(...callbacks) }))
  .handler("blocking", blockUntilGate)
  .handler("generator", () => (function* () {})())
  .handler("stray", (job) => {
    waitForFile("trigger").then(() => UNCAUGHT_ERRORS[job.payload]());
  })
  .handler("use_connection", () => {
    if (isConnectionBroken) throw new Error("the connection is broken");
    return process.pid;
  })
  .handler("floating", (job) => {
    UNCAUGHT_ERRORS.rejection();
    return sleep(20, job.id);
  })
  .handler("throwing_callback", ({ payload, signal }) => {
    UNCAUGHT_ERRORS.timer();
    return waitForFile("absent", payload.usesSignal ? signal : undefined);
  })
  .handler("leave_state", () => {
    process.on("SIGTERM", () => {}).on("unhandledRejection", () => process.exit(4));
    process.chdir("/");
    tenant.enterWith("acme");
  })
  .handler("read_state", () => [
    process.listenerCount("SIGTERM"),
    process.listenerCount("unhandledRejection"),
    existsSync("shiftboss.toml"),
    tenant.getStore(),
  ])
  .handler("throw", (job) => {
    throw THROWN_VALUES[job.payload]();
  })
  .handler("return", (job) => {
    job.dispatch("noop");
    return RESULTS[job.payload]();
  })
  .handler("schedule", (job) => job.dispatch("noop", {}, job.payload));
if (process.argv[2] === "mixed") worker.handler("async", waitForGate);
await worker.run();
