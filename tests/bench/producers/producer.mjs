// With `URL`, commits a job for each byte of standard input. With `URL BATCH ROUNDS`, prints the
// seconds that ROUNDS transactions of BATCH jobs take.

import { createRequire } from "node:module";

import { Producer } from "../../../worker/node/dist/index.js";
import { readPayloads } from "../workers/timestamps.mjs";

const require = createRequire(new URL("../../../worker/node/", import.meta.url));
const [url, batchSize, rounds] = process.argv.slice(2);
const drivers = {
  mysql: () => require("mysql2/promise").createConnection(url),
  postgres: () => new (require("pg").Client)(url).connect(),
  // better-sqlite3 does not sync its commits in WAL mode by default.
  file: () => new (require("better-sqlite3"))(url).exec("PRAGMA synchronous = FULL"),
};
const connection = await drivers[/^(mysql|postgres)/.exec(url)?.[0] ?? "file"]();
const executeSql = (sql) => (connection.query ? connection.query(sql) : connection.exec(sql));

const [producer, startTime] = [new Producer(connection), performance.now()];
if (batchSize === undefined) {
  for (const payload of readPayloads()) await producer.enqueue("stamp", payload);
} else {
  const createJob = () => ({ handler: "noop", payload: { data: "xxxxxxxxx" } });
  for (let round = 0; round < Number(rounds); round++) {
    await executeSql("BEGIN");
    await producer.enqueueMany(Array.from({ length: Number(batchSize) }, createJob));
    await executeSql("COMMIT");
  }
  console.log((performance.now() - startTime) / 1000);
}
process.exit();
