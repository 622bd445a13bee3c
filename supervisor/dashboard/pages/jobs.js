// Job search page and job detail page.

import { encodePath, getJson, postJson, session } from "../api.js";
import { tags } from "../dom.js";
import { formatDuration } from "../format.js";
import * as ui from "../widgets.js";

const STATUSES = ["pending", "processing", "failed", "completed", "buried", "cancelled"];

export const renderJobTable = (items) =>
  ui.renderTable(items, {
    Job: (job) => ui.renderLink(`#${job.id}`, `/jobs/${job.id}`),
    Handler: (job) => job.handler,
    Queue: (job) => job.queue,
    Status: (job) => ui.renderBadge(job.status),
    ">Attempts": (job) => job.attempt_count,
    Created: (job) => ui.renderTime(job.created_at),
    Error: (job) => ui.renderError(job.error),
  });

export async function renderJobs(values) {
  const { id, ...filters } = values;
  if (id) location.replace(ui.buildHref(encodePath`/jobs/${id.replace("#", "").trim()}`));
  const requiresQueue = session.grant.queues.length > 0 && !filters.queue;
  const page = requiresQueue ? { items: [] } : await getJson("/jobs", filters);
  const fields = {
    id: ["Id"],
    handler: ["Handler"],
    queue: ["Queue"],
    status: ["Status", STATUSES],
  };
  let emptyState = ui.renderSetupHint(
    "No jobs yet",
    "Enqueue one with `shiftboss dispatch HANDLER`.",
  );
  if (requiresQueue)
    emptyState = ui.renderEmptyState(
      "Specify a queue",
      `This token is scoped to ${session.grant.queues.join(", ")}.`,
    );
  else if (Object.keys(filters).length > 0)
    emptyState = ui.renderEmptyState(
      "No job matches",
      "Names must match exactly. ",
      ui.renderLink("Show all jobs", "/jobs"),
    );
  return [
    ui.renderHeading("Jobs"),
    ui.renderFilters("/jobs", values, fields),
    ui.renderCard(null, page.items.length > 0 ? renderJobTable(page.items) : emptyState),
    ui.renderPager("/jobs", values, page),
  ];
}

/** The server rejects the request unless the job still has the displayed `status` and `redrives`. */
async function mutateJob(confirm, verb, job, message, warning) {
  const { id, handler, queue, status, redrives } = job;
  const properties = ui.renderProperties({ Handler: handler, Queue: queue, Status: status });
  const detail = [properties, tags.p(warning)];
  const jobPageHash = location.hash;
  if (warning && !(await confirm(`${verb} 1 job, #${id}?`, detail, `${verb} the job`))) return;
  const request = { ids: [id], if_status: status, if_redrives: redrives };
  const [{ error }] = await postJson(`/jobs/${verb.toLowerCase()}`, request);
  if (error) throw new Error(`Job ${id} was not changed: ${error}`);
  if (verb === "Delete" && location.hash === jobPageHash) location.replace(ui.buildHref("/jobs"));
  return message;
}

function renderActions(displayedJob) {
  const { status } = displayedJob;
  const rerunWarning = status === "completed" && "The job has completed and will run again.";
  const bindMutation = (verb, message, warning) => (confirm) =>
    mutateJob(confirm, verb, displayedJob, message, warning);
  const retryJob = bindMutation("Retry", "Requeued", rerunWarning);
  const cancelJob = bindMutation("Cancel", "Cancelled", "If it is running, it is stopped.");
  const deleteWarning = "Its history is also deleted. This cannot be undone.";
  const deleteJob = bindMutation("Delete", "Deleted", deleteWarning);
  const retryLabel = status === "pending" ? "Run now" : "Retry";
  const retryVariant = status === "buried" ? "primary" : "secondary";
  return [
    status !== "processing" && ui.renderAction(retryLabel, retryJob, retryVariant),
    ["pending", "processing", "failed"].includes(status) && ui.renderAction("Cancel", cancelJob),
    status !== "processing" && ui.renderAction("Delete", deleteJob),
  ];
}

function renderAttempt(attempt, index) {
  const { number, outcome, started_at, finished_at, instance, error, output } = attempt;
  const duration = formatDuration((Date.parse(finished_at) - Date.parse(started_at)) / 1000);
  const timing = [` ${duration}, `, ui.renderTime(started_at), `, on supervisor ${instance}`];
  return tags.details(
    { open: index === 0, "data-key": number },
    tags.summary(tags.b(`Attempt ${number} `), ui.renderBadge(outcome), tags.span.muted(timing)),
    error && tags.p(ui.renderError(error, 5000)),
    error?.trace && [tags.h3("Trace"), ui.renderTextBlock(error.trace)],
    output ? [tags.h3("Output"), ui.renderTextBlock(output)] : tags.p.muted("No output."),
  );
}

export async function renderJob(values, id) {
  const job = await getJson(`/jobs/${id}`);
  const data = {
    Payload: job.payload,
    Result: job.result,
    Progress: job.progress,
    Settings: job.settings,
  };
  const dataCards = Object.entries(data)
    .filter(([name, value]) => value != null || name === "Payload")
    .map(([name, value]) => ui.renderCard(name, ui.renderJson(value)));
  return [
    ui.renderHeading([`Job ${job.id} `, ui.renderBadge(job.status)], renderActions(job)),
    ui.renderCard(
      null,
      ui.renderProperties({
        Handler: ui.renderLink(job.handler, "/jobs", { handler: job.handler }),
        Queue: ui.renderLink(job.queue, "/jobs", { queue: job.queue }),
        Workflow:
          job.workflow && ui.renderLink(`Run ${job.workflow}`, `/workflows/${job.workflow}`),
        Schedule: job.schedule,
        Priority: job.priority,
        Created: ui.renderTime(job.created_at),
        Due: ui.renderTime(job.due_at),
        Expires: ui.renderTime(job.expires_at),
        Finished: ui.renderTime(job.finished_at),
        Redrives: job.redrives,
      }),
      job.error && tags.p(ui.renderError(job.error, 2000)),
    ),
    tags.div.columns(dataCards),
    ui.renderCard(
      "Attempts",
      job.attempts.length > 0
        ? job.attempts.toReversed().slice(0, 100).map(renderAttempt)
        : tags.p.muted("No finished attempts."),
    ),
  ];
}
