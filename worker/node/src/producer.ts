// Enqueues jobs on the application's connection, within its transaction.

import { type Connection, createDriver, type Driver, type Row, type Server } from "./drivers.js";
import { stringifyBoundedJson } from "./json.js";
import {
  convertJobFields,
  convertOptions,
  convertValue,
  IDEMPOTENCY_KEY,
  type Message,
  NAME,
  type NewJob,
  type Options,
  type Rule,
} from "./options.js";

/** The SQLite drivers are synchronous, and so are their transactions. */
type Reply<C, T> = C extends Server ? Promise<T> : T;

/** The inbox columns whose names differ from the protocol's fields. */
const COLUMNS: Record<string, string> = {
  key: "limit_key",
  at: "delay",
  expires_at: "expires",
};
const MAX_STATEMENT_ROWS = 500;
const MAX_STATEMENT_LENGTH = 1 << 20;

const IDENTIFIER: Rule<string> = {
  expected: "made of a-z, 0-9 and _",
  convertValue: (value) =>
    typeof value === "string" && /^[a-z0-9_]*$/.test(value) ? value : undefined,
};
const RUN_ID: Rule<string> = {
  expected: 'a run id, a receipt such as "i42", or [workflow, idempotencyKey]',
  convertValue: (value) => (/^i?\d+$/.test(String(value)) ? String(value) : undefined),
};

/** Writes inbox rows. It never commits, and it validates every row before it writes the first. */
export class Producer<C extends Connection> {
  readonly #driver: Driver;

  constructor(connection: C, names: { schema?: string; tablePrefix?: string } = {}) {
    const { SHIFTBOSS_SCHEMA = "", SHIFTBOSS_TABLE_PREFIX = "shiftboss_" } = process.env;
    const overrides = convertOptions(names, { schema: IDENTIFIER, tablePrefix: IDENTIFIER });
    const schema = convertValue("schema", overrides.schema ?? SHIFTBOSS_SCHEMA, IDENTIFIER);
    const prefix = convertValue(
      "tablePrefix",
      overrides.table_prefix ?? SHIFTBOSS_TABLE_PREFIX,
      IDENTIFIER,
    );
    this.#driver = createDriver(connection, schema, `${prefix}inbox`);
  }

  /** Returns a receipt such as `"i42"`, which commands accept as a job id. */
  enqueue(handler: string, payload: unknown = {}, options: Options = {}): Reply<C, string> {
    return this.#insertRow(payload, () => convertJobFields(handler, options));
  }

  /** Returns the receipts of `jobs` in order. It is atomic only inside a transaction. */
  enqueueMany(jobs: Iterable<NewJob>): Reply<C, string[]> {
    if (!(Symbol.iterator in (Object(jobs) as object)))
      throw new TypeError("`jobs` must be a list or an iterable");
    const buildJobRow = ({ handler, payload = {}, ...options }: NewJob) =>
      buildRow(payload, convertJobFields(handler, options));
    return this.#insertRows(
      () => Array.from(jobs, buildJobRow),
      (receipts) => receipts,
    );
  }

  /** Returns a receipt such as `"i42"`, which commands accept as a run id. */
  startWorkflow(
    workflow: string,
    payload: unknown = {},
    options: { idempotencyKey?: string } = {},
  ): Reply<C, string> {
    return this.#insertRow(payload, () => ({
      workflow: convertValue("workflow", workflow, NAME),
      ...convertOptions(options, { idempotencyKey: IDEMPOTENCY_KEY }),
    }));
  }

  /** `run` is an id, a receipt, or a workflow's name with an idempotency key. */
  signalWorkflow(
    run: number | string | [workflow: string, key: string],
    signal: string,
    data: unknown = {},
  ): Reply<C, string> {
    return this.#insertRow(data, () => ({
      ...(Array.isArray(run)
        ? {
            workflow: convertValue("workflow", run[0], NAME),
            idempotency_key: convertValue("key", run[1], IDEMPOTENCY_KEY),
          }
        : { workflow_run: convertValue("run", run, RUN_ID) }),
      workflow_signal: convertValue("signal", signal, NAME),
    }));
  }

  #insertRow(payload: unknown, buildFields: () => Message): Reply<C, string> {
    return this.#insertRows(
      () => [buildRow(payload, buildFields())],
      ([receipt = ""]) => receipt,
    );
  }

  /** With an asynchronous driver, an error from `buildRows` rejects the promise. */
  #insertRows<T>(buildRows: () => Row[], buildReply: (receipts: string[]) => T): Reply<C, T> {
    const driver = this.#driver;
    const insertRows = () => driver.insertBatches(splitIntoBatches(buildRows()));
    const convertIds = (ids: string[]) => buildReply(ids.map((id) => `i${id}`));
    const reply = driver.isAsync
      ? Promise.try(insertRows).then(convertIds)
      : convertIds(insertRows() as string[]);
    return reply as Reply<C, T>;
  }
}

function buildRow(payload: unknown, fields: Message): Row {
  const row: Row = { payload: stringifyBoundedJson(payload, "`payload`") };
  for (const name in fields) row[COLUMNS[name] ?? name] = String(fields[name]);
  return row;
}

function splitIntoBatches(rows: Row[]): Row[][] {
  const batches: Row[][] = [];
  let batch: Row[] = [];
  let batchLength = 0;
  for (const row of rows) {
    const rowLength = Object.values(row).reduce((sum, value) => sum + value.length, 0);
    const isFull =
      batch.length === MAX_STATEMENT_ROWS || batchLength + rowLength > MAX_STATEMENT_LENGTH;
    if (batches.length === 0 || isFull) {
      batches.push((batch = []));
      batchLength = 0;
    }
    batch.push(row);
    batchLength += rowLength;
  }
  return batches;
}
