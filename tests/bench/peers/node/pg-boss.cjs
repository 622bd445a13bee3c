// pg-boss as a benchmark peer.
//
//   pg-boss.cjs migrate URL
//   pg-boss.cjs work URL RETENTION_SECONDS LOOPS BATCH
//   pg-boss.cjs stream URL    enqueues a job for each byte of standard input
const { PgBoss } = require("pg-boss");

const { readPayloads, recordPickup } = require("../../workers/timestamps.mjs");

const [command, connectionString, ...operands] = process.argv.slice(2);
const startBoss = (options) =>
  new PgBoss({ connectionString, schedule: false, supervise: false, ...options }).start();

async function createQueue() {
  const boss = await startBoss();
  await boss.createQueue("stamp");
  await boss.stop();
}

async function runWorker(deleteAfterSeconds, localConcurrency, batchSize) {
  const boss = await startBoss({
    supervise: true,
    superviseIntervalSeconds: deleteAfterSeconds,
    maintenanceIntervalSeconds: deleteAfterSeconds,
  });
  await boss.updateQueue("stamp", { deleteAfterSeconds });
  await boss.work(
    "stamp",
    { localConcurrency, batchSize, pollingIntervalSeconds: 0.5, burstWhenBatchFull: true },
    async (jobs) => jobs.forEach(({ id, data }) => recordPickup(id, data)),
  );
}

async function streamJobs() {
  const boss = await startBoss();
  for (const payload of readPayloads()) await boss.send("stamp", payload);
}

const commands = { migrate: createQueue, work: runWorker, stream: streamJobs };
commands[command](...operands.map(Number));
