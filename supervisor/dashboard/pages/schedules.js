// Schedules page: each schedule with its last and next run times.

import { deleteResource, encodePath, getJson } from "../api.js";
import { tags } from "../dom.js";
import { formatDuration } from "../format.js";
import * as ui from "../widgets.js";

async function removeSchedule(confirm, { name, declared }) {
  const detail = declared
    ? "It is recreated unless it is also deleted from its config file."
    : "Its jobs are kept.";
  if (!(await confirm(`Remove 1 schedule, ${name}?`, tags.p(detail), "Remove"))) return;
  await deleteResource(encodePath`/schedules/${name}`);
  return `Removed ${name}`;
}

const renderActions = (schedule) =>
  tags.div.actions(
    ui.renderPauseToggle(encodePath`/schedules/${schedule.name}`, schedule),
    ui.renderAction("Remove", (confirm) => removeSchedule(confirm, schedule)),
  );

export async function renderSchedules() {
  const schedules = await getJson("/schedules");
  const columns = {
    Schedule: ({ name, queue }) => ui.renderLink(name, "/jobs", { schedule: name, queue }),
    Handler: (schedule) => schedule.handler,
    Queue: (schedule) => schedule.queue,
    When: ({ error, cron, timezone, every }) =>
      error ??
      (cron ? [ui.renderCode(cron), ` ${timezone ?? "UTC"}`] : `every ${formatDuration(every)}`),
    Next: ({ next_run_at, paused }) =>
      next_run_at ? ui.renderTime(next_run_at) : ui.renderBadge(paused ? "paused" : "ended"),
    Last: ({ last_job, last_run_at }) =>
      last_job ? ui.renderLink(ui.renderTime(last_run_at), `/jobs/${last_job}`) : "never",
    ">": renderActions,
  };
  const emptyState = ui.renderSetupHint(
    "No schedules",
    "Add one with `shiftboss schedule add HANDLER --every 1h`.",
  );
  return [
    ui.renderHeading("Schedules"),
    ui.renderTableCard(schedules, columns, emptyState, (schedule) => schedule.name),
  ];
}
