// Handler registration and the worker process's life cycle.

import { types } from "node:util";

import { openPipes, readMessageBatches, sendMessage } from "./channel.js";
import { formatError } from "./errors.js";
import { Executor } from "./executor.js";
import { exitProcess } from "./isolation.js";
import type { Handler } from "./job.js";
import {
  convertOptions,
  convertValue,
  type Message,
  NAME,
  POSITIVE_INTEGER,
  SETTING_RULES,
  type Settings,
} from "./options.js";

/** Runs the jobs of handlers that return a promise concurrently, and all others one at a time. */
export class Worker {
  readonly #handlers = new Map<string, Handler>();
  readonly #settings = new Map<string, Message>();
  readonly #slots: number | undefined;

  /** `slots` limits concurrent jobs. It defaults to the pool's `concurrency`, else 100. */
  constructor(options: { slots?: number } = {}) {
    this.#slots = convertOptions(options, { slots: POSITIVE_INTEGER }).slots as number | undefined;
  }

  handler<Payload>(name: string, handler: Handler<Payload>, settings: Settings = {}): this {
    convertValue("name", name, NAME);
    if (this.#handlers.has(name)) throw new Error(`there are two handlers named "${name}"`);
    if (typeof handler !== "function" || types.isGeneratorFunction(handler)) {
      throw new TypeError(`the handler "${name}" must be a function, and not a generator`);
    }
    this.#settings.set(name, convertOptions(settings, SETTING_RULES));
    this.#handlers.set(name, handler as Handler);
    return this;
  }

  /** Runs jobs until the supervisor closes the job pipe, then awaits `cleanUp` and exits. */
  async run(cleanUp?: () => unknown): Promise<never> {
    openPipes();
    const concurrency = process.env.SHIFTBOSS_CONCURRENCY;
    const slots = this.#slots ?? POSITIVE_INTEGER.convertValue(concurrency);
    const executor = new Executor(this.#handlers, slots);
    // Writes the buffered responses of finished jobs if another job exits the process.
    process.on("exit", executor.flushResponses);
    try {
      const handlers = Object.fromEntries(this.#settings);
      sendMessage({
        type: "ready",
        protocol: 1,
        pid: process.pid,
        handlers,
        ...executor.describeConcurrency(),
      });
      for await (const batch of readMessageBatches())
        for (const message of batch) executor.handleMessage(message);
      await cleanUp?.();
    } catch (error) {
      // The process hooks would only log a rejection of this promise.
      console.error(formatError(error));
      exitProcess(1);
    }
    // An open connection pool would keep the process alive.
    exitProcess(0);
  }
}
