// Shared UI components.

/* global AbortController */

import { buildQuery, hasRole, postJson, session } from "./api.js";
import { createElement, tags } from "./dom.js";
import { formatDuration, formatLabel, formatNumber, truncateText } from "./format.js";

const MAX_DISPLAY_LENGTH = 100_000;
const VERBATIM_INPUT = { autocomplete: "off", autocapitalize: "off" };

export const buildHref = (page, fields) => `#${page}${buildQuery(fields)}`;
export const renderLink = (text, page, fields) => tags.a({ href: buildHref(page, fields) }, text);
export const renderBadge = (status) => createElement(`span.badge.${status}`, formatLabel(status));
export const renderCode = (text) => tags.code(text);
export const renderEmptyState = (title, ...hint) =>
  tags.div.empty(tags.strong(title), tags.p(...hint));

/** Renders an empty state in which the backtick-delimited parts of `hint` are code. */
export function renderSetupHint(title, hint) {
  const parts = hint.split("`").map((part, index) => (index % 2 ? renderCode(part) : part));
  return renderEmptyState(title, parts);
}

export const renderHeading = (title, ...actions) =>
  tags.header.heading(tags.h1({ tabindex: -1 }, title), tags.div.actions(actions));

export const renderCard = (title, ...content) =>
  tags.section.card(title && tags.h2(title), content);

/** Renders `value` as a link to `page` filtered by `fields`, or as plain text if it is 0. */
export const renderCountLink = (value, page, fields) =>
  value > 0 ? renderLink(formatNumber(value), page, fields) : tags.span.muted("0");

export function renderTime(time) {
  if (!time) return "";
  const seconds = (session.time - new Date(time)) / 1000;
  const duration = formatDuration(Math.round(Math.abs(seconds)));
  const text =
    Math.abs(seconds) < 2 ? "just now" : seconds > 0 ? `${duration} ago` : `in ${duration}`;
  return tags.time({ datetime: time, title: new Date(time).toLocaleString() }, text);
}

export function renderError(error, maxLength = 160) {
  if (!error) return null;
  const message = truncateText(error.message, maxLength);
  return createElement("span.error-message", tags.b(truncateText(error.type, 80)), " ", message);
}

/** `columns` maps each title to a cell renderer. A title prefixed with `>` is right-aligned. */
export function renderTable(items, columns, getKey = (item) => item.id) {
  const getCellTag = (tag, title) => `${tag}${title.startsWith(">") ? ".number" : ""}`;
  const getLabel = (title) => title.replace(/^>/, "");
  const entries = Object.entries(columns);
  const renderHeader = ([title]) =>
    createElement(getCellTag("th", title), { scope: "col" }, getLabel(title));
  const rows = items.map((item) => {
    const cells = entries.map(([title, renderCell]) =>
      createElement(getCellTag("td", title), { "data-label": getLabel(title) }, renderCell(item)),
    );
    return tags.tr({ "data-key": getKey(item) }, cells);
  });
  const header = tags.thead(tags.tr(entries.map(renderHeader)));
  return tags.div.scroll(tags.table(header, tags.tbody(rows)));
}

/** Renders a card with a table of `items`, or with `emptyState` if there are none. */
export const renderTableCard = (items, columns, emptyState, getKey) =>
  renderCard(null, items.length > 0 ? renderTable(items, columns, getKey) : emptyState);

/** Renders `properties` as a definition list, omitting falsy values. */
export function renderProperties(properties) {
  const entries = Object.entries(properties).filter(([, value]) => value);
  const rows = entries.map(([name, value]) => tags.div(tags.dt(name), tags.dd(value)));
  return tags.dl(rows);
}

export function renderTextBlock(text) {
  const truncationNotice =
    text.length > MAX_DISPLAY_LENGTH && tags.p.muted("Truncated. Use the CLI for the full text.");
  return [tags.pre({ tabindex: 0 }, truncateText(text, MAX_DISPLAY_LENGTH)), truncationNotice];
}

export const renderJson = (value) => renderTextBlock(JSON.stringify(value, null, 2));

/** Renders a form that stores `values` in the URL. Each field is `[label, choices, placeholder]`. */
export function renderFilters(page, values, fields) {
  const applyFilters = (event) => {
    event.preventDefault();
    // A blank input means no filter, unless the page already filters by the empty string.
    const entries = [...new FormData(event.currentTarget)];
    const activeFilters = entries.filter(([name, value]) => value !== "" || values[name] === "");
    location.hash = buildHref(page, Object.fromEntries(activeFilters));
  };
  const inputs = Object.entries(fields).map(([name, [label, choices, placeholder]]) => {
    const renderOption = (value) =>
      tags.option({ value, selected: value === (values[name] ?? "") }, formatLabel(value) || "any");
    const onchange = (event) => event.target.form.requestSubmit();
    const input = choices
      ? tags.select({ name, onchange }, ["", ...choices].map(renderOption))
      : tags.input({ name, value: values[name], placeholder, ...VERBATIM_INPUT });
    return tags.label(label, input);
  });
  const reset = Object.keys(values).length > 0 && renderLink("Reset", page);
  const attributes = { role: "search", onsubmit: applyFilters, "data-key": buildQuery(values) };
  return tags.form.filters(attributes, inputs, tags.button("Search"), reset);
}

export function renderPager(page, values, { cursor }, labels = ["← Newest", "Older →"]) {
  const [firstLabel, nextLabel] = labels;
  const links = [
    values.cursor && renderLink(firstLabel, page, { ...values, cursor: null }),
    cursor && renderLink(nextLabel, page, { ...values, cursor }),
  ];
  return links.some(Boolean) && tags.nav.pager({ "aria-label": "Pages" }, links.filter(Boolean));
}

function showToast(text, isError) {
  const message = createElement(isError ? "p.error" : "p", text);
  document.getElementById("toast").replaceChildren(message);
  setTimeout(() => message.remove(), isError ? 12_000 : 5000);
}

let dialogController = new AbortController();

/** Closes any open dialog, and prevents in-progress actions from opening one. */
export function abortDialogs() {
  dialogController.abort();
  dialogController = new AbortController();
}

/**
 * Renders a button if the role is at least operator. `performAction` receives a `confirm` function
 * bound to the current page, and resolves to a toast message, or to a falsy value if it was a no-op.
 */
export function renderAction(label, performAction, variant = "secondary") {
  const onclick = async ({ currentTarget: button }) => {
    if (button.isBusy) return;
    button.isBusy = true;
    try {
      const message = await performAction(showConfirmation.bind(null, dialogController.signal));
      if (message) showToast(message, false);
    } catch (error) {
      showToast(error.message, true);
    }
    button.isBusy = false;
    dispatchEvent(new Event("refresh"));
  };
  if (!hasRole("operator")) return null;
  return createElement(`button.${variant}`, { type: "button", onclick, "data-key": label }, label);
}

/** Renders a Pause or Resume button for a queue or schedule whose API path is `url`. */
export function renderPauseToggle(url, { name, paused }) {
  const [verb, pastTense] = paused ? ["Resume", "Resumed"] : ["Pause", "Paused"];
  const togglePause = () => postJson(`${url}/${verb.toLowerCase()}`);
  return renderAction(verb, () => togglePause().then(() => `${pastTense} ${name}`));
}

/** Resolves to true if the `verb` button is clicked, or to false on dismissal or if `signal` aborts. */
async function showConfirmation(signal, question, detail, verb, variant = "danger") {
  if (signal.aborted) return false;
  const backButton = tags.button({ autofocus: true }, "Back");
  const actions = tags.div.actions(
    backButton,
    createElement(`button.${variant}`, { value: "yes" }, verb),
  );
  const form = tags.form({ method: "dialog" }, tags.h2(question), detail, actions);
  const dialog = document.body.appendChild(tags.dialog({ "aria-label": question }, form));
  dialog.showModal();
  const closeDialog = () => dialog.close();
  signal.addEventListener("abort", closeDialog);
  await new Promise((resolve) => (dialog.onclose = resolve));
  signal.removeEventListener("abort", closeDialog);
  dialog.remove();
  return dialog.returnValue === "yes";
}
