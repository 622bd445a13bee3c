// Enqueues through each configuration of the drivers for the database at URL. Prints, as JSON, the
// payload that each receipt must have.

import { createRequire } from "node:module";
import { DatabaseSync } from "node:sqlite";

import { Producer } from "../../../worker/node/dist/index.js";

const require = createRequire(new URL("../../../worker/node/", import.meta.url));
const url = process.argv[2];

function listMysqlConfigurations() {
  const openConnection = (options) =>
    require("mysql2/promise").createConnection({ uri: url, ...options });
  async function connectAndRunSql(sql, options) {
    const connection = await openConnection(options);
    await connection.query(sql);
    return connection;
  }
  const setIncrement = "SET auto_increment_increment = 3";
  return {
    nestTables: () => connectAndRunSql(setIncrement, { nestTables: true }),
    nestSeparator: () => openConnection({ nestTables: "_" }),
    rowsAsArray: () => connectAndRunSql(setIncrement, { rowsAsArray: true }),
    typeCast: () => openConnection({ typeCast: false }),
    bigNumberStrings: () => openConnection({ supportBigNumbers: true, bigNumberStrings: true }),
    namedPlaceholders: () => openConnection({ namedPlaceholders: true }),
    queryFormat: () => openConnection({ queryFormat: (sql) => sql }),
    utf8mb3: () => openConnection({ charset: "UTF8_GENERAL_CI" }),
    latin1: () => openConnection({ charset: "LATIN1_SWEDISH_CI" }),
    noBackslashEscapes: () => connectAndRunSql("SET sql_mode = 'NO_BACKSLASH_ESCAPES,ANSI_QUOTES'"),
    callbackPool: () => require("mysql2").createPool(url),
  };
}

function listPostgresConfigurations() {
  const { Pool } = require("pg");
  const createPool = (options) => new Pool({ connectionString: url, ...options });
  const parseInt8 = (oid) => (oid === 20 ? (text) => ({ int8: text }) : String);
  const pool = createPool();
  return {
    binary: () => createPool({ binary: true }),
    typeParser: () => createPool({ types: { getTypeParser: parseInt8 } }),
    rowMode: () => ({ query: (text, values) => pool.query({ text, values, rowMode: "array" }) }),
  };
}

function listSqliteConfigurations() {
  return {
    safeIntegers: () => new (require("better-sqlite3"))(url).defaultSafeIntegers(),
    builtIn: () => new DatabaseSync(url),
    builtInArrays: () => new DatabaseSync(url, { readBigInts: true, returnArrays: true }),
  };
}

const listConfigurations = { mysql: listMysqlConfigurations, postgres: listPostgresConfigurations };
const configurations = (listConfigurations[url.split(":")[0]] ?? listSqliteConfigurations)();
const payloadsByReceipt = {};
for (const [name, openConnection] of Object.entries(configurations)) {
  const producer = new Producer(await openConnection());
  const payloads = [{ name }, { name, text: `Zoë 😀 ' " \\ ? :name` }];
  const receipts = await producer.enqueueMany(
    payloads.map((payload) => ({ handler: "noop", payload })),
  );
  receipts.forEach((receipt, index) => (payloadsByReceipt[receipt] = payloads[index]));
}
console.log(JSON.stringify(payloadsByReceipt));
process.exit();
