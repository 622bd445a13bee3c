// The benchmark's Node worker. Its handlers are asynchronous, as is typical in Node.

import { setTimeout } from "node:timers/promises";

import { Worker } from "../../../worker/node/dist/index.js";
import { recordPickup } from "./timestamps.mjs";

await new Worker()
  .handler("noop", async () => {})
  .handler("stamp", async ({ id, payload }) => recordPickup(id, payload))
  .handler("wait", async ({ payload }) => await setTimeout(payload.ms))
  .run();
