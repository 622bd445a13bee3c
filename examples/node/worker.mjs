// Checks links, with up to 100 concurrent jobs in one process.

import { PermanentError, RetryLater, Worker } from "shiftboss";

async function checkLink({ payload, signal }) {
  const { status, headers, url } = await fetch(payload.url, { method: "HEAD", signal });
  if (status === 429) throw new RetryLater(Number(headers.get("retry-after")) || 60);
  if (status === 404) throw new PermanentError(`${url} does not exist`);
  if (status >= 400) throw new Error(`${url} returned status ${status}`);
  return { url, type: headers.get("content-type") };
}

await new Worker().handler("check_link", checkLink, { timeout: "30s" }).run();
