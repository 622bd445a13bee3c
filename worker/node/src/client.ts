// An HTTP client that enqueues, inspects, retries and deletes jobs.

import { parseJson, stringifyJson } from "./json.js";
import {
  convertJob,
  convertJobFields,
  convertOptions,
  type Message,
  NAME,
  type NewJob,
  type Options,
  type Rule,
} from "./options.js";

/** A job in the API's format. Only `Client.job` includes the payload, result and attempts. */
export interface StoredJob extends Message {
  id: number;
  handler: string;
  queue: string;
  status: "pending" | "processing" | "failed" | "completed" | "buried" | "cancelled";
  error: { type: string; message: string } | null;
}

type Counts = Record<"pending" | "delayed" | "processing" | "failed", number>;

const FILTER_RULES: Record<string, Rule> = {
  queue: NAME,
  handler: NAME,
  errorType: {
    expected: "a string",
    convertValue: (value) => (typeof value === "string" ? value : undefined),
  },
};

/** An error response from the server. `status` is its HTTP status code. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    detail: string,
  ) {
    super(detail);
  }
}

/** A client of `shiftboss serve`. It does not retry failed requests. */
export class Client {
  readonly #url: string;
  readonly #token: string;
  readonly #timeout: number;

  /** `timeout` is in seconds. */
  constructor(
    url = process.env.SHIFTBOSS_SERVER,
    token = process.env.SHIFTBOSS_TOKEN,
    { timeout = 30 } = {},
  ) {
    if (!url || !token)
      throw new TypeError("give a URL and a token, or set SHIFTBOSS_SERVER and SHIFTBOSS_TOKEN");
    this.#url = url.replace(/\/+$/, "");
    this.#token = token;
    this.#timeout = timeout;
  }

  /** Resolves to the job's id after the job is committed. */
  async enqueue(handler: string, payload: unknown = {}, options: Options = {}): Promise<number> {
    const job = { ...convertJobFields(handler, options), payload };
    return (await this.#sendRequest("/jobs", job)).id as number;
  }

  /** Atomically enqueues up to 100,000 `jobs`, and resolves to their ids in order. */
  async enqueueMany(jobs: Iterable<NewJob>): Promise<number[]> {
    const body = { jobs: [...jobs].map(convertJob) };
    return (await this.#sendRequest("/jobs/bulk", body)).ids as number[];
  }

  async job(id: number | string): Promise<StoredJob> {
    return (await this.#sendRequest(`/jobs/${encodeURIComponent(id)}`)) as StoredJob;
  }

  /** Resolves to the number of unfinished jobs in `queue`. */
  async size(queue = "default"): Promise<number> {
    const [counts] = (await this.#sendRequest(`/status?queue=${encodeURIComponent(queue)}`))
      .queues as [Counts];
    return counts.pending + counts.delayed + counts.processing + counts.failed;
  }

  /** Yields the buried jobs that match `filters`, newest first, with one request per page. */
  async *deadLetters(
    filters: { queue?: string; handler?: string; errorType?: string } = {},
  ): AsyncGenerator<StoredJob> {
    const parameters = convertOptions(filters, FILTER_RULES) as Record<string, string>;
    const query = new URLSearchParams({ ...parameters, limit: "200" });
    for (;;) {
      const { items, cursor } = await this.#sendRequest(`/dlq?${query.toString()}`);
      yield* items as StoredJob[];
      if (cursor === null) return;
      query.set("cursor", cursor as string);
    }
  }

  /** Requeues the buried jobs in `ids`, and resolves to the number requeued. */
  retryDeadLetters(ids: number[]): Promise<number> {
    return this.#mutateDeadLetters("redrive", ids);
  }

  /** Deletes the buried jobs in `ids`, and resolves to the number deleted. */
  deleteDeadLetters(ids: number[]): Promise<number> {
    return this.#mutateDeadLetters("purge", ids);
  }

  async #mutateDeadLetters(action: string, ids: number[]): Promise<number> {
    if (ids.length === 0) return 0;
    return (await this.#sendRequest(`/dlq/${action}`, { ids })).count as number;
  }

  async #sendRequest(path: string, body?: object): Promise<Message> {
    const response = await fetch(`${this.#url}/v1${path}`, {
      method: body ? "POST" : "GET",
      headers: { authorization: `Bearer ${this.#token}`, "content-type": "application/json" },
      body: body && stringifyJson(body),
      redirect: "error",
      signal: AbortSignal.timeout(this.#timeout * 1000),
    });
    const text = await response.text();
    if (response.ok) return parseJson(text) as Message;
    const isProblem = response.headers.get("content-type") === "application/problem+json";
    const detail = isProblem
      ? ((parseJson(text) as Message).detail as string)
      : response.statusText;
    throw new ApiError(response.status, detail);
  }
}
