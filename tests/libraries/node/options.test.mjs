// Validation and conversion of the Node library's options. The suite runs this file in Asia/Tokyo.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { test } from "node:test";

import { Client, Producer, runInline, Worker } from "../../../worker/node/dist/index.js";

const Database = createRequire(new URL("../../../worker/node/", import.meta.url))("better-sqlite3");

function createInbox() {
  const database = new Database(":memory:");
  database.exec(`CREATE TABLE shiftboss_inbox (handler, payload, queue, priority, delay, expires,
    max_attempts, timeout, backoff, idempotency_key, unique_key, limit_key, cost, workflow,
    workflow_run, workflow_signal)`);
  const listRows = () => database.prepare("SELECT * FROM shiftboss_inbox").all();
  return { producer: new Producer(database), listRows };
}

function enqueueRow(options, payload = {}) {
  const { producer, listRows } = createInbox();
  producer.enqueue("noop", payload, options);
  return listRows()[0];
}

test("parses durations like the supervisor", () => {
  // The suite writes pairs of a text and the seconds that the supervisor parses from it, or null.
  for (const [text, expected] of JSON.parse(readFileSync("durations.json"))) {
    if (expected === null) assert.throws(() => enqueueRow({ delay: text }), /`delay`/, text);
    else assert.ok(Math.abs(enqueueRow({ delay: text }).delay - expected) < 1e-9, text);
  }
  assert.equal(enqueueRow({ delay: Temporal.Duration.from({ hours: 2 }) }).delay, "7200");
});

test("interprets a time without a zone as local", () => {
  const times = [
    "2030-01-02",
    "2030-01-02 00:00:00",
    "2030-01-01T15:00:00Z",
    "2030-01-01 16:00:00+01:00",
    "2030-01-01T16:00[Europe/Paris]",
    new Date(2030, 0, 2),
    Temporal.PlainDate.from("2030-01-02"),
  ];
  for (const time of times) {
    const { delay, expires } = enqueueRow({ at: time, expires: time });
    for (const text of [delay, expires]) assert.match(text, /^2030-01-01T15:00:00(\.000)?Z$/);
  }
});

test("keeps `at` when `delay` is zero", () => {
  const at = new Date("2030-01-01T00:00:00Z");
  for (const delay of [0, "0s", null]) {
    assert.equal(enqueueRow({ at, delay }).delay, at.toISOString());
    assert.equal(enqueueRow({ delay, at }).delay, at.toISOString());
  }
  assert.throws(() => enqueueRow({ at, delay: 1 }), /not both/);
});

test("throws on an invalid option in every enqueue method", async () => {
  const invalidValues = {
    delay: ["10 mins later", -1, NaN, Infinity, new Date(), true, [5]],
    at: ["tomorrow", "2030-02-30", new Date(NaN), 1893456000000, "", new Date(8e15)],
    expires: ["soon", -5],
    timeout: [0, "0s", "never"],
    backoff: [[], ["1s", "x"], "linear"],
    priority: [32768, 1.5, "high"],
    maxAttempts: [0, 2 ** 32],
    cost: [0],
    queue: ["", "a,b", " a", "é".repeat(101)],
    idempotencyKey: ["", {}, "\ud800"],
    uniqueKey: ["k".repeat(4097)],
    key: [NaN],
    max_attempts: [3],
  };
  const { producer, listRows } = createInbox();
  const validJobs = Array(600).fill({ handler: "noop" });
  for (const [name, values] of Object.entries(invalidValues)) {
    const expected = { name: "TypeError", message: new RegExp(name) };
    for (const options of values.map((value) => ({ [name]: value }))) {
      assert.throws(() => producer.enqueue("noop", {}, options), expected);
      assert.throws(
        () => producer.enqueueMany([...validJobs, { handler: "noop", ...options }]),
        expected,
      );
      await assert.rejects(
        runInline((job) => job.dispatch("noop", {}, options)),
        expected,
      );
      // The URL is malformed, so no request can be made.
      await assert.rejects(new Client("none", "token").enqueue("noop", {}, options), expected);
    }
  }
  assert.throws(() => producer.enqueue(undefined), /`handler`/);
  assert.throws(() => producer.enqueue("noop", {}, { payload: 1 }), /"payload" is not an option/);
  assert.throws(() => producer.enqueue("noop", () => {}), /function cannot be encoded/);
  assert.throws(() => producer.enqueue("noop", "x".repeat(8 << 20)), /8 MiB/);
  assert.throws(() => producer.enqueueMany({ handler: "noop" }), /`jobs`/);
  assert.throws(() => producer.startWorkflow(""), /`workflow`/);
  assert.throws(() => producer.signalWorkflow(undefined, "x"), /`run`/);
  assert.deepEqual(listRows(), []);
});

test("throws immediately on an invalid handler, setting or connection", () => {
  assert.throws(() => new Worker({ slots: 0 }), /`slots`/);
  assert.throws(() => new Worker({ concurrency: 5 }), /"concurrency" is not an option/);
  assert.throws(() => new Worker().handler("a", () => {}, { timeout: NaN }), /`timeout`/);
  assert.throws(() => new Worker().handler("a", async function* () {}), /generator/);
  assert.throws(() => new Producer(Promise.resolve()), /`connection`/);
});

test("preserves the digits of large integers and the type of other numbers", async () => {
  const payload = [
    2n ** 53n,
    -(10n ** 400n),
    2 ** 53 - 1,
    1e21,
    0.1234567890123456,
    "9".repeat(20),
  ];
  assert.deepEqual((await runInline((job) => job.payload, payload)).result, payload);
  for (let offset = 0; offset < 40; offset++) {
    const padded = ["1 ".repeat(20).slice(0, offset), 123, 2n ** 53n + 1n];
    assert.deepEqual((await runInline((job) => job.payload, padded)).result, padded);
  }
  assert.equal(enqueueRow({}, { id: 2n ** 64n }).payload, '{"id":18446744073709551616}');
});
