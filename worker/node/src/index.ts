export { Job, PermanentError, RetryLater, Snooze } from "./job.js";
export type { Duration, Handler, NewJob, Options } from "./job.js";
export { Producer } from "./producer.js";
export type { Connection } from "./producer.js";
export { runInline } from "./testing.js";
export type { Report } from "./testing.js";
export { Worker } from "./worker.js";
export type { Settings } from "./worker.js";
