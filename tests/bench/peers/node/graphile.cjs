// graphile-worker as a benchmark peer.
//
//   graphile.cjs migrate URL
//   graphile.cjs work URL CONCURRENCY LOCAL_QUEUE BATCH_DELAY_MS   (-1 disables either of the last two)
//   graphile.cjs stream URL                            enqueues a job for each byte of standard input
//   graphile.cjs add URL TASK FILE BATCH CONNECTIONS   prints the seconds taken
const { readFileSync } = require("node:fs");
const { Logger, makeWorkerUtils, run, runMigrations } = require("graphile-worker");
const { Pool } = require("pg");

const { readPayloads, recordPickup } = require("../../workers/timestamps.mjs");

// The SQL function is faster than the library's `addJobs`, which returns every new row.
const ADD_JOBS = `
  select count(*) from graphile_worker.add_jobs(array(
    select ($1, payload, null, null, null, null, null, null)::graphile_worker.job_spec
    from json_array_elements($2) as payload))`;

async function enqueueJobs(connectionString, task, file, batchSize, connectionCount) {
  const pool = new Pool({ connectionString, max: connectionCount });
  const startTime = performance.now();
  const payloads = readFileSync(file, "utf8").trimEnd().split("\n");
  const batches = [];
  for (let offset = 0; offset < payloads.length; offset += batchSize) {
    batches.push(pool.query(ADD_JOBS, [task, `[${payloads.slice(offset, offset + batchSize)}]`]));
  }
  await Promise.all(batches);
  console.log((performance.now() - startTime) / 1000);
  await pool.end();
}

function runWorker(connectionString, concurrentJobs, queueSize, batchDelayMs) {
  run({
    taskList: { noop: () => {}, stamp: (payload, { job }) => recordPickup(job.id, payload) },
    logger: new Logger(() => () => {}),
    preset: {
      worker: {
        connectionString,
        concurrentJobs,
        maxPoolSize: concurrentJobs + 1,
        localQueue: { size: queueSize },
        completeJobBatchDelay: batchDelayMs,
        failJobBatchDelay: batchDelayMs,
      },
    },
  });
}

async function streamJobs(connectionString) {
  const producer = await makeWorkerUtils({ connectionString });
  for (const payload of readPayloads()) await producer.addJob("stamp", payload);
}

const [command, connectionString, ...operands] = process.argv.slice(2);
const commands = {
  migrate: () => runMigrations({ connectionString }),
  work: () => runWorker(connectionString, ...operands.map(Number)),
  stream: () => streamJobs(connectionString),
  add: (task, file, ...sizes) => enqueueJobs(connectionString, task, file, ...sizes.map(Number)),
};
commands[command](...operands);
