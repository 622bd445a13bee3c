// Pools page: supervisors, their pool sizes and the reasons for scaling.

import { deleteResource, getJson, postJson, session } from "../api.js";
import { renderChart } from "../chart.js";
import { tags } from "../dom.js";
import { formatBytes, formatCount, formatNumber } from "../format.js";
import * as ui from "../widgets.js";

function renderPool(pool, history) {
  const sizes = history?.sizes ?? [{ at: session.time.toISOString(), workers: pool.workers }];
  const changes = sizes
    .filter((size) => size.reason)
    .slice(-3)
    .reverse();
  return tags.div.columns.pool(
    tags.div(
      tags.h3(`Pool ${pool.name}`),
      tags.p.reason(
        tags.b(`${pool.busy} of ${formatCount(pool.workers, "worker")} busy`),
        `: ${pool.reason}`,
      ),
      ui.renderProperties({
        Queues: pool.queues.join(", "),
        Target: formatNumber(pool.target),
        Generation: pool.generation,
        Draining: pool.draining,
        Restarts: pool.restarts,
      }),
      tags.ul.changes(
        changes.map((size) =>
          tags.li(ui.renderTime(size.at), ` to ${size.workers}: ${size.reason}`),
        ),
      ),
    ),
    renderChart(sizes, { workers: "workers" }, { end: session.time }),
  );
}

async function reloadInstance(id) {
  const [{ error }] = await postJson("/instances/reload", { id });
  if (error) throw new Error(`Reload failed; the old workers keep running: ${error}`);
  return "Reloaded";
}

async function removeInstance(confirm, { id, host }) {
  const detail = tags.p("Its claimed jobs are requeued.");
  if (!(await confirm(`Remove supervisor ${id} on ${host}?`, detail, "Remove"))) return;
  return `Requeued ${formatCount((await deleteResource(`/instances/${id}`)).requeued, "job")}`;
}

export async function renderPools() {
  const [instances, history] = await Promise.all([getJson("/instances"), getJson("/history")]);
  const renderInstance = (instance) =>
    tags.section.card(
      { "data-key": instance.id },
      tags.header.heading(
        tags.h2(
          `Supervisor ${instance.id} on ${instance.host} `,
          ui.renderBadge(instance.alive ? "alive" : "dead"),
        ),
        instance.alive
          ? ui.renderAction("Reload", () => reloadInstance(instance.id))
          : ui.renderAction("Remove", (confirm) => removeInstance(confirm, instance)),
      ),
      ui.renderProperties({
        Process: instance.pid,
        Started: ui.renderTime(instance.started_at),
        CPU: `${instance.cpu.toFixed(2)} cores`,
        Memory: formatBytes(instance.memory),
        Attempts: formatNumber(instance.jobs_done),
      }),
      instance.pools.map((pool) =>
        renderPool(
          pool,
          history.pools.find((entry) => entry.instance === instance.id && entry.name === pool.name),
        ),
      ),
    );
  const hint = "Start one with `shiftboss work`.";
  const emptyState = ui.renderSetupHint("No supervisor is running", hint);
  const cards =
    instances.length > 0 ? instances.map(renderInstance) : ui.renderCard(null, emptyState);
  return [ui.renderHeading("Pools"), cards];
}
