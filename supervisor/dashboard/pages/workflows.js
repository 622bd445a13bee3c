// Workflow run list page, and run detail page with steps and timeline.

import { encodePath, getJson, postJson } from "../api.js";
import { createElement, tags } from "../dom.js";
import { formatBytes, formatCount, formatDuration, formatLabel, formatNumber } from "../format.js";
import * as ui from "../widgets.js";

const OPEN_STATUSES = ["running", "paused", "waiting_for_signal", "waiting_for_workflows"];
const STATUSES = [...OPEN_STATUSES, "completed", "failed", "cancelled"];

function renderWait(wait) {
  if (!wait) return null;
  if (wait.type === "compensation") return `compensating with ${wait.handler}`;
  if (wait.type === "sleep") return ["resumes ", ui.renderTime(wait.until)];
  if (wait.type === "signals")
    return [
      `waits for ${wait.signals.join(", ")} (wait ${wait.id})`,
      wait.until && ["; times out ", ui.renderTime(wait.until)],
    ];
  return (
    wait.total > 1 &&
    `${formatNumber(wait.succeeded)} of ${formatNumber(wait.total)} done${wait.failed ? `, ${formatNumber(wait.failed)} failed` : ""}`
  );
}

export async function renderRuns(values) {
  const page = await getJson("/workflows", values);
  const columns = {
    Run: (run) => ui.renderLink(`#${run.id}`, `/workflows/${run.id}`),
    Workflow: (run) => run.workflow,
    Status: (run) => ui.renderBadge(run.status),
    Step: (run) => run.step_name,
    Started: (run) => ui.renderTime(run.created_at),
    Detail: (run) => ui.renderError(run.error) ?? renderWait(run.waiting_for),
  };
  const emptyState =
    Object.keys(values).length > 0
      ? ui.renderEmptyState("No run matches", ui.renderLink("Show all runs", "/workflows"))
      : ui.renderSetupHint(
          "No runs yet",
          "Put a definition in `workflows/`, and run `shiftboss workflow start NAME`.",
        );
  return [
    ui.renderHeading("Workflows"),
    ui.renderFilters("/workflows", values, { name: ["Workflow"], status: ["Status", STATUSES] }),
    ui.renderTableCard(page.items, columns, emptyState),
    ui.renderPager("/workflows", values, page),
  ];
}

const renderRunSummary = ({ workflow, status, step, step_name, waiting_for: wait }) =>
  ui.renderProperties({
    Workflow: workflow,
    Status: formatLabel(status),
    Step: step_name && `${step} (${step_name})`,
    Wait: wait?.id,
  });

/** The request includes the displayed `wait.id`, so the signal cannot satisfy a later wait. */
async function sendSignal(confirm, displayedRun, verb, signal, variant) {
  const { id, waiting_for: wait } = displayedRun;
  const dataInput = tags.textarea({ rows: 3, placeholder: "{}", spellcheck: "false" });
  const detail = [
    renderRunSummary(displayedRun),
    tags.label("Data to send with it, as JSON (optional)", dataInput),
  ];
  const question = verb === "Send" ? `Send ${signal} to run ${id}?` : `${verb} run ${id}?`;
  if (!(await confirm(question, detail, verb, variant))) return;
  const text = dataInput.value.trim() || "{}";
  JSON.parse(text);
  const url = encodePath`/workflows/${id}/signals/${signal}`;
  await postJson(url, `{"wait":${wait.id},"data":${text}}`);
  return `Sent ${signal}`;
}

function renderActions(displayedRun) {
  const { id, status, revision, compensated, waiting_for: wait, signals: buffered } = displayedRun;
  const bindCommand = (verb, message) => () =>
    postJson(`/workflows/${id}/${verb}`, { if_revision: revision }).then(() => message);
  const cancelRun = async (confirm) => {
    const warning = tags.p("Its jobs and children are stopped, and its steps are compensated.");
    const detail = [renderRunSummary(displayedRun), warning];
    if (!(await confirm(`Cancel 1 run, #${id}?`, detail, "Cancel the run"))) return;
    return bindCommand("cancel", "Cancelled")();
  };
  const [isOpen, canRetry] = [OPEN_STATUSES.includes(status), status === "failed" && !compensated];
  const isBuffered = (signal) =>
    buffered.includes(signal) || (signal === "approval" && buffered.includes("rejected"));
  const signals = isOpen ? (wait?.signals ?? []).filter((signal) => !isBuffered(signal)) : [];
  const bindSignal = (verb, signal, variant) => (confirm) =>
    sendSignal(confirm, displayedRun, verb, signal, variant);
  const renderSignalActions = (signal) =>
    signal === "approval"
      ? [
          ui.renderAction("Approve", bindSignal("Approve", signal, "primary"), "primary"),
          ui.renderAction("Reject", bindSignal("Reject", "rejected", "danger")),
        ]
      : ui.renderAction(`Send ${signal}`, bindSignal("Send", signal, "primary"));
  return [
    signals.map(renderSignalActions),
    canRetry && ui.renderAction("Retry", bindCommand("retry", "Retrying"), "primary"),
    isOpen &&
      (status === "paused"
        ? ui.renderAction("Resume", bindCommand("resume", "Resumed"))
        : ui.renderAction("Pause", bindCommand("pause", "Paused"))),
    (isOpen || canRetry) && ui.renderAction("Cancel", cancelRun),
  ];
}

function renderSteps(run) {
  const renderStep = ({ name, does: description, completed }, index) => {
    const isCurrent = index === run.step;
    const detail = isCurrent
      ? [ui.renderBadge(run.status), " ", renderWait(run.waiting_for)]
      : completed && "done";
    return createElement(
      `li.${isCurrent ? run.status : completed ? "completed" : "upcoming"}`,
      { "aria-current": isCurrent && "step" },
      tags.b(name),
      name !== description &&
        !(isCurrent && run.waiting_for?.signals) &&
        tags.span.muted(description),
      tags.span.muted(detail),
    );
  };
  return tags.ol.steps(run.steps.map(renderStep));
}

function renderChildLinks(entry) {
  const renderLinks = (noun, page, children = []) => [
    children
      .slice(0, 3)
      .map(([, id], index) => [index > 0 && ", ", ui.renderLink(`${noun} ${id}`, `${page}/${id}`)]),
    children.length > 3 && ` and ${formatCount(children.length - 3, `more ${noun}`)}`,
  ];
  return [renderLinks("job", "/jobs", entry.jobs), renderLinks("run", "/workflows", entry.runs)];
}

export async function renderRun(values, id) {
  const [run, timeline] = await Promise.all([
    getJson(`/workflows/${id}`),
    getJson(`/workflows/${id}/timeline`, { ...values, limit: 100 }),
  ]);
  const columns = {
    Event: (entry) => formatLabel(entry.event),
    Step: ({ step, index }) =>
      step != null && `${run.steps[step]?.name}${index == null ? "" : ` [${index}]`}`,
    ">Duration": (entry) => formatDuration(entry.seconds),
    When: (entry) => ui.renderTime(entry.at),
    Detail: (entry) => ui.renderError(entry.error) ?? entry.signal ?? renderChildLinks(entry),
  };
  const artifacts = run.artifacts.map(({ key, bytes }) => {
    const href = encodePath`v1/workflows/${run.id}/artifacts/${key}`;
    return tags.li(tags.a({ href }, key), tags.span.muted(` ${formatBytes(bytes)}`));
  });
  const title = [`Run ${run.id}: ${run.workflow} `, ui.renderBadge(run.status)];
  return [
    ui.renderHeading(title, renderActions(run)),
    ui.renderCard(
      null,
      ui.renderProperties({
        Version: [`${run.version} `, ui.renderCode(run.hash.slice(0, 12))],
        Parent: run.parent && ui.renderLink(`Run ${run.parent}`, `/workflows/${run.parent}`),
        Started: ui.renderTime(run.created_at),
        Deadline: !run.finished_at && ui.renderTime(run.deadline),
        Finished: ui.renderTime(run.finished_at),
        Compensated: run.compensated && "yes",
        "Buffered signals": run.signals.join(", "),
      }),
      run.error && tags.p(ui.renderError(run.error, 2000)),
    ),
    tags.div.columns(
      ui.renderCard("Steps", renderSteps(run)),
      ui.renderCard(
        "State",
        ui.renderJson(run.state),
        artifacts.length > 0 && [tags.h3("Artifacts"), tags.ul.changes(artifacts)],
      ),
    ),
    ui.renderCard("Timeline", ui.renderTable(timeline.items, columns)),
    ui.renderPager(`/workflows/${id}`, values, timeline, ["← First", "Later →"]),
  ];
}
