// Inserts inbox rows through each supported driver, independently of its connection settings.

/** Column names and their values, all as text. */
export type Row = Record<string, string>;

/** A database of better-sqlite3 or node:sqlite. */
interface Sqlite {
  readonly inTransaction?: boolean;
  readonly isTransaction?: boolean;
  exec(sql: string): unknown;
  prepare(sql: string): {
    get(...values: never[]): unknown;
    run(...values: (string | null)[]): { lastInsertRowid: number | bigint };
  };
}

/** A client or pool of pg, or a connection or pool of mysql2. */
export interface Server {
  query(sql: string, values: (string | null)[]): Promise<unknown>;
}

export type Connection = Sqlite | Server;

/** `insertBatches` runs one statement for each batch of rows, and returns the ids of all rows in order. */
export type Driver =
  | { isAsync: false; insertBatches(batches: Row[][]): string[] }
  | { isAsync: true; insertBatches(batches: Row[][]): Promise<string[]> };

/** `schema` is empty if the store has none. */
export function createDriver(connection: Connection, schema: string, table: string): Driver {
  if (hasMethod(connection, "query")) {
    // A mysql2 callback connection exposes its promise interface through `promise()`.
    const server = (connection as { promise?: () => Server }).promise?.() ?? (connection as Server);
    return hasMethod(connection, "escapeId") || hasMethod(connection, "getConnection")
      ? createMysqlDriver(server, schema ? `\`${schema}\`.${table}` : table)
      : createPostgresDriver(server, schema ? `"${schema}".${table}` : table);
  }
  if (hasMethod(connection, "prepare")) {
    return createSqliteDriver(connection as Sqlite, schema ? `${schema}_${table}` : table);
  }
  throw new TypeError(
    "`connection` must be from pg, mysql2, better-sqlite3 or node:sqlite, and not a promise of one",
  );
}

function hasMethod(value: unknown, name: string): boolean {
  return typeof (value as Record<string, unknown> | undefined)?.[name] === "function";
}

function createSqliteDriver(database: Sqlite, table: string): Driver {
  enableDurableCommits(database);
  const insertBatch = (rows: Row[]) => {
    const values: (string | null)[] = [];
    const sql = buildInsert(table, rows, (value) => (values.push(value), "?"));
    const lastId = BigInt(database.prepare(sql).run(...values).lastInsertRowid);
    return listIds(lastId - BigInt(rows.length - 1), rows.length, 1n);
  };
  return { isAsync: false, insertBatches: (batches) => batches.flatMap(insertBatch) };
}

/** In WAL mode, better-sqlite3's default `synchronous` level can lose commits on power failure. */
function enableDurableCommits(database: Sqlite): void {
  const FULL = 2;
  const level = Number(readScalar(database.prepare("PRAGMA synchronous").get()));
  if (!(database.inTransaction ?? database.isTransaction)) {
    database.exec(`PRAGMA synchronous = ${String(Math.max(level, FULL))}`);
  } else if (level < FULL) {
    throw new Error(
      "create the Producer before the transaction, so that it can make commits durable",
    );
  }
}

function createPostgresDriver(server: Server, table: string): Driver {
  async function insertBatches(batches: Row[][]): Promise<string[]> {
    const ids: string[] = [];
    for (const rows of batches) {
      const values: (string | null)[] = [];
      const sql = buildInsert(table, rows, (value) => `$${String(values.push(value))}`);
      // As text, the id is not affected by the application's parser for int8.
      const result = (await server.query(`${sql} RETURNING id::text`, values)) as {
        rows: unknown[];
      };
      ids.push(...result.rows.map(readScalar));
    }
    return ids;
  }
  return { isAsync: true, insertBatches };
}

function createMysqlDriver(server: Server, table: string): Driver {
  async function insertBatches(batches: Row[][]): Promise<string[]> {
    // Queried before the inserts, so that its failure cannot discard the ids of inserted rows.
    const increment = batches.some((rows) => rows.length > 1)
      ? BigInt(readScalar(await server.query("SELECT @@auto_increment_increment", [])))
      : 1n;
    const ids: string[] = [];
    for (const rows of batches) {
      const result = await server.query(buildInsert(table, rows, formatMysqlLiteral), []);
      const [{ insertId }] = result as [{ insertId: number | string }];
      ids.push(...listIds(BigInt(insertId), rows.length, increment));
    }
    return ids;
  }
  return { isAsync: true, insertBatches };
}

/**
 * Returns a literal that means the same under any connection `charset`, `sql_mode` and `queryFormat`.
 * mysql2's own escaping loses characters outside the charset, and is wrong under NO_BACKSLASH_ESCAPES.
 */
function formatMysqlLiteral(value: string | null): string {
  if (value === null) return "NULL";
  if (!/[^ -~]|['\\?]/.test(value)) return `'${value}'`;
  return `CONVERT(FROM_BASE64('${Buffer.from(value).toString("base64")}') USING utf8mb4)`;
}

/** `formatValue` returns the placeholder or literal for one value. */
function buildInsert(
  table: string,
  rows: Row[],
  formatValue: (value: string | null) => string,
): string {
  const columns = [...new Set(rows.flatMap((row) => Object.keys(row)))];
  const tuples = rows.map(
    (row) => `(${columns.map((name) => formatValue(row[name] ?? null)).join()})`,
  );
  return `INSERT INTO ${table} (${columns.join()}) VALUES ${tuples.join()}`;
}

/** Returns the first value in `result` as text, whether rows are objects, arrays or nested by table. */
function readScalar(result: unknown): string {
  if (Buffer.isBuffer(result)) return result.toString();
  return Object(result) === result
    ? readScalar(Object.values(result as object)[0])
    : String(result);
}

function listIds(firstId: bigint, count: number, increment: bigint): string[] {
  return Array.from({ length: count }, (_, index) => String(firstId + BigInt(index) * increment));
}
