// Dead letters page: buried jobs, grouped by error type, handler and queue.

import { buildQuery, getJson, postJson, session } from "../api.js";
import { tags } from "../dom.js";
import { describeSkippedJobs, formatCount, formatNumber } from "../format.js";
import * as ui from "../widgets.js";
import { renderJobTable } from "./jobs.js";

const MAX_GROUPS = 100;
const NO_TYPE = "(no type)";
const BULK_ACTIONS = {
  Redrive: ["redrive", "They are requeued with their attempts reset.", "Redrove", "primary"],
  Delete: [
    "purge",
    "Their payloads and history are also deleted. This cannot be undone.",
    "Deleted",
    "danger",
  ],
};

const renderSelection = ({ queue, handler, error_type, from, to }) =>
  ui.renderProperties({
    "Error type": error_type === "" ? NO_TYPE : (error_type ?? "any"),
    Handler: handler ?? "any",
    Queue: queue ?? "any",
    "Buried from": from,
    "Buried before": to,
  });

async function runBulkAction(confirm, verb, selection) {
  const [route, detail, pastTense, variant] = BULK_ACTIONS[verb];
  const { handler, error_type, from, to } = selection;
  const selector = { ...selection, all: (handler ?? error_type ?? from ?? to) == null };
  const url = `/dlq/${route}`;
  const preview = await postJson(url, { ...selector, dry_run: true, with_snapshot: true });
  if (preview.count === 0) return "No dead letter matches any more";
  const question = `${verb} ${formatCount(preview.count, "job")}?`;
  const content = [renderSelection(selection), tags.p(detail)];
  if (!(await confirm(question, content, verb, variant))) return;
  const result = await postJson(url, { ...selector, snapshot: preview.snapshot });
  return `${pastTense} ${formatCount(result.count, "job")}${describeSkippedJobs(result.skipped)}`;
}

export async function renderDeadLetters(values) {
  const { queue, handler, error_type, from, to } = Object.fromEntries(
    new URLSearchParams(buildQuery(values)),
  );
  const selection = { queue, handler, error_type, from, to };
  const canList = queue || session.grant.queues.length === 0;
  const [summary, page] = await Promise.all([
    getJson("/dlq/summary", { queue }),
    canList && getJson("/dlq", values),
  ]);
  const groups = summary.filter((group) =>
    Object.entries({ queue, handler, error_type }).every(
      ([key, value]) => value == null || group[key] === value,
    ),
  );
  const getGroupKey = ({ queue, handler, error_type }) => ({ queue, handler, error_type });
  const renderGroupActions = (groupKey) =>
    Object.keys(BULK_ACTIONS).map((verb) =>
      ui.renderAction(verb, (confirm) => runBulkAction(confirm, verb, groupKey)),
    );
  const columns = {
    Error: (group) => ui.renderLink(group.error_type || NO_TYPE, "/dead", getGroupKey(group)),
    Handler: (group) => group.handler,
    Queue: (group) => group.queue,
    ">Jobs": (group) => formatNumber(group.jobs),
    ">": (group) => tags.div.actions(renderGroupActions(getGroupKey(group))),
  };
  const isFiltered = Object.values(selection).some((value) => value != null);
  const emptyState = isFiltered
    ? ui.renderEmptyState("No dead letter matches", ui.renderLink("Show all", "/dead"))
    : ui.renderEmptyState(
        "No dead letters",
        "Jobs that exhaust their attempts are listed here for inspection and redrive.",
      );
  const truncationNotice =
    groups.length > MAX_GROUPS &&
    tags.p.muted(`Showing the largest of ${formatCount(groups.length, "group")}.`);
  const redriveSelection = (confirm) => runBulkAction(confirm, "Redrive", selection);
  const redriveLabel = isFiltered ? "Redrive these" : "Redrive all";
  const redriveButton =
    groups.length > 0 && canList && ui.renderAction(redriveLabel, redriveSelection, "primary");
  return [
    ui.renderHeading("Dead letters", redriveButton),
    ui.renderFilters("/dead", values, {
      error_type: ["Error type", null, error_type === "" && NO_TYPE],
      handler: ["Handler"],
      queue: ["Queue"],
    }),
    groups.length > 0
      ? ui.renderCard(
          "By error",
          ui.renderTable(groups.slice(0, MAX_GROUPS), columns, (group) =>
            JSON.stringify(getGroupKey(group)),
          ),
          truncationNotice,
        )
      : ui.renderCard(null, emptyState),
    page &&
      page.items.length > 0 && [
        ui.renderCard("Newest", renderJobTable(page.items)),
        ui.renderPager("/dead", values, page),
      ],
  ];
}
