// Queues page: job counts per queue, with pause, resume and clear actions.

import { encodePath, getJson, postJson } from "../api.js";
import { tags } from "../dom.js";
import { describeSkippedJobs, formatCount, formatDuration, formatNumber } from "../format.js";
import * as ui from "../widgets.js";

async function clearQueue(confirm, name) {
  const url = encodePath`/queues/${name}/clear`;
  const preview = await postJson(url, { dry_run: true, with_snapshot: true });
  const question = `Delete ${formatCount(preview.removed, "waiting job")} of ${name}?`;
  const detail = `It also cancels ${formatCount(preview.cancelled, "running job")}. Dead letters and jobs enqueued or started from now on are kept. This cannot be undone.`;
  if (!(await confirm(question, tags.p(detail), "Clear"))) return;
  const request = { yes: true, snapshot: preview.snapshot };
  const { removed, cancelled, skipped } = await postJson(url, request);
  return `Deleted ${formatCount(removed, "job")}, and cancelled ${formatNumber(cancelled)}${describeSkippedJobs(skipped)}`;
}

const renderActions = (queue) =>
  tags.div.actions(
    ui.renderPauseToggle(encodePath`/queues/${queue.name}`, queue),
    ui.renderAction("Clear", (confirm) => clearQueue(confirm, queue.name)),
  );

export async function renderQueues() {
  const queues = await getJson("/queues");
  const buildCountColumn =
    (status, field = status) =>
    (queue) =>
      ui.renderCountLink(queue[field], "/jobs", { queue: queue.name, status });
  const columns = {
    Queue: (queue) => ui.renderLink(queue.name, "/jobs", { queue: queue.name }),
    State: (queue) =>
      ui.renderBadge(queue.paused ? "paused" : queue.instances.length > 0 ? "served" : "unserved"),
    ">Workers": (queue) => formatNumber(queue.workers),
    ">Waiting": buildCountColumn("pending"),
    ">Oldest": (queue) => formatDuration(queue.oldest_pending_seconds),
    ">Delayed": buildCountColumn("pending", "delayed"),
    ">Running": buildCountColumn("processing"),
    ">Retrying": buildCountColumn("failed"),
    ">Completed": buildCountColumn("completed"),
    ">Dead": (queue) => ui.renderCountLink(queue.buried, "/dead", { queue: queue.name }),
    ">": renderActions,
  };
  const emptyState = ui.renderSetupHint(
    "No queues yet",
    "A queue is created by its first job: `shiftboss dispatch HANDLER --queue NAME`.",
  );
  return [
    ui.renderHeading("Queues"),
    ui.renderTableCard(queues, columns, emptyState, (queue) => queue.name),
  ];
}
