// The Node fixture of the library conformance suite: `worker`, `async-worker`, `inline`, `client`
// or `produce URL`.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { setTimeout } from "node:timers/promises";

import * as shiftboss from "../../worker/node/dist/index.js";

const require = createRequire(new URL("../../worker/node/", import.meta.url));

class Scripted extends Error {}

function runAction(job) {
  const action = job.payload.do;
  if (action === "raise") throw new Scripted("naïve \ud800 🚀");
  if (action === "permanent") throw new shiftboss.PermanentError("unrecoverable");
  if (action === "retry") return Promise.reject(new shiftboss.RetryLater("2h"));
  if (action === "resume" && job.progress === undefined) {
    job.reportProgress({ done: 7 });
    throw new shiftboss.Snooze(0);
  }
  if (action === "log") {
    job.log("logged");
    process.stdout.write('{"type":"fail"}');
  }
  if (action === "follow") {
    job.dispatch("echo", { from: job.id }, { priority: 3, delay: "1h", maxAttempts: 9 });
  }
  if (action === "unencodable") return globalThis;
  if (action === "crash") process.exit(9);
  return job.progress;
}

function sleepAsync(job) {
  writeFileSync(`started-${job.id}`, "");
  return setTimeout(job.payload.ms, process.pid, { signal: job.signal });
}

function blockThread(job) {
  writeFileSync(`started-${job.id}`, "");
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, job.payload.ms);
  return process.pid;
}

async function connectDatabase(url) {
  if (url.startsWith("mysql")) return require("mysql2/promise").createConnection(url);
  if (!url.startsWith("postgres")) return new (require("better-sqlite3"))(url);
  const client = new (require("pg").Client)(url);
  await client.connect();
  return client;
}

async function runProducer(url) {
  const connection = await connectDatabase(url);
  const runSql = (sql) => (connection.query ? connection.query(sql) : connection.exec(sql));
  if (connection.pragma) {
    const createInTransaction = connection.transaction(() => new shiftboss.Producer(connection));
    assert.throws(createInTransaction, /before the transaction/);
  }
  const producer = new shiftboss.Producer(connection);
  assert.equal(connection.pragma?.("synchronous", { simple: true }) ?? 2, 2);
  await runSql("BEGIN");
  await producer.enqueue("echo", "rolled back");
  await producer.startWorkflow("w");
  await runSql("ROLLBACK");
  await runSql("BEGIN");
  const receipts = [
    await producer.enqueue("echo", { text: "é🚀 ' %s ? \\", big: 2n ** 63n - 1n }),
    await producer.enqueue("echo", undefined, {
      queue: "q",
      priority: -3,
      at: new Date("2087-01-01"),
      expires: new Date("2087-01-02"),
      maxAttempts: 7,
      timeout: "5m",
      backoff: [1, "2s"],
      idempotencyKey: "i",
      uniqueKey: "u",
      key: "k",
      cost: 2,
    }),
    ...(await producer.enqueueMany(
      Array.from({ length: 1200 }, (_, index) => ({ handler: "echo", payload: [index] })),
    )),
  ];
  const runReceipt = await producer.startWorkflow("w", { n: 1 }, { idempotencyKey: "k" });
  await producer.signalWorkflow(runReceipt, "x", 2);
  await producer.signalWorkflow(["w", "k"], "y", { k: 3 });
  await runSql("COMMIT");
  await (connection.end ?? connection.close).call(connection);
  console.log(...receipts);
}

async function runApiClient() {
  const client = new shiftboss.Client();
  const firstId = await client.enqueue(
    "echo",
    { text: "é🚀", big: 2n ** 63n - 1n },
    { queue: "a&b", delay: "1h" },
  );
  const bulkIds = await client.enqueueMany(
    [1, 2].map((index) => ({ handler: "echo", payload: [index], queue: "a&b" })),
  );
  const deadLetterIds = [];
  for await (const job of client.deadLetters({ queue: "dead", errorType: "Unrecoverable" }))
    deadLetterIds.push(job.id);
  const mutationCounts = [
    await client.retryDeadLetters(deadLetterIds.slice(0, 2)),
    await client.deleteDeadLetters(deadLetterIds.slice(2)),
  ];
  console.log(
    firstId,
    ...bulkIds,
    await client.size("a&b"),
    String((await client.job(firstId)).payload.big),
    ...mutationCounts,
  );
  await client.job(999).catch((error) => console.log(error.status, error.message));
}

const [kind, url] = process.argv.slice(2);
if (kind === "client") {
  await runApiClient();
} else if (kind === "produce") {
  await runProducer(url);
} else if (kind === "inline") {
  const logged = await shiftboss.runInline(runAction, { do: "log" });
  const dispatching = await shiftboss.runInline(runAction, { do: "follow" });
  const resumed = await shiftboss.runInline(runAction, { do: "resume" }, { progress: 7 });
  console.log("", ...logged.logs, dispatching.dispatched[0].handler, resumed.result);
} else {
  const failWithSettings = () => Promise.reject(new Scripted("tuned"));
  await new shiftboss.Worker()
    .handler("echo", (job) => job.payload)
    .handler("tuned", failWithSettings, {
      queue: "tuned",
      maxAttempts: 2,
      backoff: [0],
      onBuried: "echo",
    })
    .handler("act", runAction)
    .handler("keep", (job) => job.saveArtifact(String(job.workflow), job.payload))
    .handler("wait", kind === "async-worker" ? async (job) => sleepAsync(job) : blockThread)
    .run();
}
