// Application shell: login, hash routing, layout and periodic refresh.

import { sendRequest, session } from "./api.js";
import { createElement, patchNode, tags } from "./dom.js";
import { renderDeadLetters } from "./pages/dead.js";
import { renderJob, renderJobs } from "./pages/jobs.js";
import { renderOverview } from "./pages/overview.js";
import { renderPools } from "./pages/pools.js";
import { renderQueues } from "./pages/queues.js";
import { renderSchedules } from "./pages/schedules.js";
import { renderRun, renderRuns } from "./pages/workflows.js";
import { abortDialogs, renderCode, renderEmptyState, renderHeading } from "./widgets.js";

const REFRESH_MS = 2000;
/** Maps the first path segment to `[title, renderList, renderItem]`. */
const SECTIONS = new Map([
  ["", ["Overview", renderOverview]],
  ["pools", ["Pools", renderPools]],
  ["queues", ["Queues", renderQueues]],
  ["jobs", ["Jobs", renderJobs, renderJob]],
  ["dead", ["Dead letters", renderDeadLetters]],
  ["schedules", ["Schedules", renderSchedules]],
  ["workflows", ["Workflows", renderRuns, renderRun]],
]);

/** `hash` is the displayed route. Only the refresh with the latest `refreshId` updates the DOM. */
const view = { hash: null, refreshId: 0, timer: null };
const app = document.getElementById("app");
const updateApp = (...content) => patchNode(app, tags.div({ id: "app" }, content));
const renderBrand = () => [
  tags.img({ src: "icon.svg", alt: "", width: 26, height: 26 }),
  "Shiftboss",
];

function showLoginForm(error) {
  const onsubmit = (event) => {
    event.preventDefault();
    const credentials = Object.fromEntries(new FormData(event.target));
    sendRequest("POST", "session", credentials).then(refreshPage, showLoginForm);
  };
  const userAttributes = { name: "user", autocomplete: "username", autocapitalize: "off" };
  const passwordAttributes = {
    name: "password",
    type: "password",
    autocomplete: "current-password",
  };
  const hint = ["With a token from ", renderCode("shiftboss token add"), ", leave the user empty."];
  updateApp(
    tags.form.card.login(
      { onsubmit },
      tags.h1.brand(renderBrand()),
      tags.label("User", tags.input({ ...userAttributes, autofocus: true })),
      tags.label("Password or token", tags.input({ ...passwordAttributes, required: true })),
      createElement("p.error-message", { role: "alert" }, error?.message),
      tags.button.primary("Sign in"),
      tags.p.muted(hint),
    ),
  );
}

function toggleTheme() {
  const isDark = getComputedStyle(document.documentElement).colorScheme === "dark";
  localStorage.theme = document.documentElement.dataset.theme = isDark ? "light" : "dark";
}

function renderLayout(section, content) {
  const links = [...SECTIONS].map(([name, [title]]) =>
    tags.a({ href: `#/${name}`, "aria-current": name === section && "page" }, title),
  );
  const signOut = () => sendRequest("DELETE", "session").then(refreshPage);
  return [
    tags.aside(
      tags.button.skip({ onclick: () => app.querySelector("h1").focus() }, "Skip to content"),
      tags.a.brand({ href: "#/" }, renderBrand()),
      tags.nav({ "aria-label": "Sections" }, links),
      tags.footer(
        tags.span.muted(`${session.grant.name}, ${session.grant.role}`),
        tags.button({ onclick: toggleTheme }, "Theme"),
        tags.button({ onclick: signOut }, "Sign out"),
      ),
    ),
    tags.main(tags.p.stale({ role: "alert" }), content),
  ];
}

async function refreshPage() {
  clearTimeout(view.timer);
  const [refreshId, hash] = [++view.refreshId, location.hash];
  const url = new URL(hash.replace(/^#\/*/, "/"), "http://page");
  const [, section, id] = url.pathname.split("/");
  const [title, renderList, renderItem] = SECTIONS.get(section) ?? ["Not found"];
  const renderPage =
    (id ? renderItem : renderList) ?? (() => Promise.reject(new Error("Page not found")));
  let content, loadError;
  try {
    session.grant ??= await sendRequest("GET", "session");
    content = await renderPage(Object.fromEntries(url.searchParams), id);
  } catch (error) {
    loadError = error;
    content = [renderHeading(title), renderEmptyState("Failed to load the page", error.message)];
  }
  if (refreshId !== view.refreshId) return;
  if (loadError?.status === 401 || !session.grant) {
    [session.grant, view.hash] = [null, null];
    abortDialogs();
    return showLoginForm(loadError.status !== 401 && loadError);
  }
  view.timer = setTimeout(() => document.hidden || refreshPage(), REFRESH_MS);
  if (loadError && hash === view.hash && !(loadError.status >= 400 && loadError.status < 500)) {
    app.querySelector(".stale").textContent =
      `${loadError.message}. This page is out of date; retrying.`;
    return;
  }
  const hasNavigated = view.hash !== null && hash !== view.hash;
  const focusedName = document.activeElement.name;
  document.title = `${title}${id ? ` ${id}` : ""} · Shiftboss`;
  // The previous page's buttons were still usable while this page loaded.
  if (hasNavigated || loadError) abortDialogs();
  updateApp(renderLayout(section, tags.div.page({ "data-key": url.pathname }, content)));
  view.hash = hash;
  if (hasNavigated) {
    const focusedInput = focusedName && document.getElementsByName(focusedName)[0];
    (focusedInput || app.querySelector("h1")).focus();
    scrollTo(0, 0);
  }
}

if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
for (const event of ["hashchange", "pagehide"]) addEventListener(event, abortDialogs);
for (const event of ["hashchange", "refresh", "visibilitychange"])
  addEventListener(event, refreshPage);
void refreshPage();
