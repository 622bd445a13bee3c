// Overview page: cluster totals, charts and alerts.

import { getClusterResource, getJson, session } from "../api.js";
import { renderChart } from "../chart.js";
import { createElement, tags } from "../dom.js";
import { formatCount, formatDuration, formatNumber, sumBy } from "../format.js";
import * as ui from "../widgets.js";

const renderTile = (label, value, caption, page, fields) =>
  tags.a.card.tile(
    { href: ui.buildHref(page, fields) },
    tags.span(label),
    tags.strong(formatNumber(value)),
    tags.span.muted(caption),
  );

/** Drops the leading entries of `minutes` that have no attempts, but keeps at least 15. */
function trimIdleMinutes(minutes) {
  const firstActiveIndex = minutes.findIndex((minute) => minute.completed + minute.failed > 0);
  return minutes.slice(Math.max(0, Math.min(firstActiveIndex, minutes.length - 15)));
}

function renderAlerts(queues, instances, waitingRuns) {
  const unserved = queues.filter(
    (queue) => queue.pending > 0 && !queue.paused && queue.instances.length === 0,
  );
  const paused = queues.filter((queue) => queue.paused);
  const deadInstances = instances?.filter((instance) => !instance.alive) ?? [];
  const formatNames = (items) =>
    items
      .slice(0, 5)
      .map((queue) => queue.name)
      .join(", ") + (items.length > 5 ? " and more" : "");
  const runCount = waitingRuns?.items.length ?? 0;
  const alerts = [
    unserved.length > 0 &&
      ui.renderLink(`Pending jobs have no supervisor: ${formatNames(unserved)}`, "/queues"),
    deadInstances.length > 0 &&
      ui.renderLink(formatCount(deadInstances.length, "dead supervisor"), "/pools"),
    paused.length > 0 && ui.renderLink(`Paused: ${formatNames(paused)}`, "/queues"),
    runCount > 0 &&
      ui.renderLink(
        `${waitingRuns.cursor ? "Over " : ""}${formatCount(runCount, "workflow run")} waiting for a signal`,
        "/workflows",
        { status: "waiting_for_signal" },
      ),
  ].filter(Boolean);
  const items = alerts.map((alert) => tags.li(alert));
  return items.length > 0 && tags.ul.alerts(items);
}

function renderHandlerTable(metrics) {
  if (metrics.length === 0)
    return ui.renderSetupHint(
      "No job has run in the last hour",
      "Start workers with `shiftboss work`.",
    );
  const busiest = metrics
    .toSorted((a, b) => b.completed + b.failed - a.completed - a.failed)
    .slice(0, 25);
  const columns = {
    Handler: ({ handler }) => ui.renderLink(handler, "/jobs", { handler }),
    ">Completed": (row) => formatNumber(row.completed),
    ">Failed": (row) => formatNumber(row.failed),
    ">Errors": ({ error_rate }) =>
      createElement(
        error_rate >= 0.05 ? "b.high-error-rate" : "span",
        `${(error_rate * 100).toFixed(1)}%`,
      ),
    ">Mean": (row) => formatDuration(row.mean_seconds),
    ">p95": (row) => formatDuration(row.p95_seconds),
    ">Wait": (row) => formatDuration(row.mean_wait_seconds),
  };
  return ui.renderTable(busiest, columns, (row) => row.handler);
}

export async function renderOverview() {
  const [queues, instances, minutes, history, metrics, waitingRuns] = await Promise.all([
    getJson("/queues"),
    getClusterResource("/instances"),
    getClusterResource("/throughput"),
    getClusterResource("/history"),
    getClusterResource("/metrics"),
    getClusterResource("/workflows", { status: "waiting_for_signal" }),
  ]);
  if (queues.length === 0 && !waitingRuns?.items.length) {
    const hint = "Enqueue one with `shiftboss dispatch HANDLER`, and run it with `shiftboss work`.";
    const emptyState = ui.renderSetupHint("No jobs yet", hint);
    return [ui.renderHeading("Overview"), ui.renderCard(null, emptyState)];
  }
  const countJobs = (status) => sumBy(queues, (queue) => queue[status]);
  const oldestSeconds = Math.max(...queues.map((queue) => queue.oldest_pending_seconds ?? 0), 0);
  const pools = instances
    ?.filter((instance) => instance.alive)
    .flatMap((instance) => instance.pools);
  const charts = minutes && [
    ui.renderCard(
      "Attempts per minute",
      renderChart(
        trimIdleMinutes(minutes),
        { completed: "completed", failed: "failed" },
        { end: Date.parse(minutes.at(-1).at) + 60_000, bars: true },
      ),
    ),
    ui.renderCard(
      "Backlog",
      renderChart(history.backlog, { processing: "running", due: "due" }, { end: session.time }),
    ),
  ];
  const completedCount = minutes && sumBy(minutes, (minute) => minute.completed);
  const workerCount = pools && sumBy(pools, (pool) => pool.workers);
  const waitingCaption =
    oldestSeconds > 0
      ? `oldest: ${formatDuration(oldestSeconds)}`
      : `${formatNumber(countJobs("delayed"))} delayed`;
  const runningCaption = pools ? `on ${formatCount(workerCount, "worker")}` : "now";
  const buriedCount = countJobs("buried");
  const renderStatusTile = (label, status, caption, jobCount = countJobs(status)) =>
    renderTile(label, jobCount, caption, "/jobs", { status });
  return [
    ui.renderHeading("Overview"),
    renderAlerts(queues, instances, waitingRuns),
    tags.div.tiles(
      minutes && renderStatusTile("Completed", "completed", "in the last hour", completedCount),
      renderStatusTile("Waiting", "pending", waitingCaption),
      renderStatusTile("Running", "processing", runningCaption),
      renderStatusTile("Retrying", "failed", "after a failure"),
      renderTile("Dead letters", buriedCount, buriedCount > 0 ? "view errors" : "none", "/dead"),
    ),
    charts && tags.div.columns(charts),
    metrics && ui.renderCard("Top handlers in the last hour", renderHandlerTable(metrics)),
  ];
}
