// Polls the router, and draws the attention list, the traffic charts and the tables.

import { drawChart } from "./chart.js";
import { createBadge, createButton, createElement, createMuted, fetchJson, formatAge, formatCount, formatDuration, getLevel, updateChildren } from "./dom.js";
import { initExplainForm } from "./explain.js";
import { buildFilterUrl, createNameLink, drawTables, tableActions, tableQueries } from "./tables.js";

const [COLLAPSED_PROBLEM_COUNT, COLLAPSED_CONCERN_COUNT] = [2, 4];
const SHOW_AGE_AFTER_SECONDS = 3;
const findElement = (selector) => document.querySelector(selector);
const [form, filter] = [findElement("form"), findElement("#filter")];
let [isExpanded, lastRequestId, lastDrawnId, lastResponseAt] = [false, 0, 0, null];

function drawState(level, text) {
  updateChildren(findElement("#state"), createBadge(level, text));
  document.title = level === "good" ? "inferlane" : `${text} · inferlane`;
  document.body.classList.toggle("stale", text === "unreachable");
}

function drawAttention({ problems, concerns, concernCount }) {
  const items = [
    ...problems.slice(0, isExpanded ? undefined : COLLAPSED_PROBLEM_COUNT).map((problem) => createElement("li", "", createBadge("bad", "Problem"), createElement("p", "", problem))),
    ...concerns
      .slice(0, isExpanded ? undefined : COLLAPSED_CONCERN_COUNT)
      .map(({ kind, subject }) =>
        createElement("li", "", createBadge(getLevel(subject), subject.reason), createElement("p", "", `${kind} `, createNameLink(subject), subject.message && `: ${subject.message}`)),
      ),
  ];
  const omittedCount = problems.length + concernCount - items.length;
  const toggle = isExpanded ? createButton("expand", "", "Show fewer") : omittedCount ? createButton("expand", "", `Show ${formatCount(omittedCount)} more`) : null;
  const omittedNote = isExpanded && omittedCount ? createMuted(`${formatCount(omittedCount)} more are first in their tables`) : null;
  findElement("#attention").hidden = !items.length;
  updateChildren(findElement("#attention .content"), createElement("ul", "", ...items), toggle && createElement("p", "footer", toggle, omittedNote));
}

function drawOverview(overview) {
  const { state, problems, concerns, tables, models } = overview;
  const hasErrors = problems.length || concerns.some(({ subject }) => !subject.ready && subject.message);
  if (state !== "ready") drawState("bad", state);
  else if (hasErrors || concerns.length) drawState(hasErrors ? "bad" : "warn", "needs attention");
  else drawState("good", "ready");
  const readyCounts = ["routes", "servers", "pods"].map((kind) => `${formatCount(tables[kind].ready)}/${formatCount(tables[kind].total)} ${kind}`);
  const age = overview.age > SHOW_AGE_AFTER_SECONDS ? ` (${formatAge(overview.age)})` : "";
  updateChildren(findElement("#summary"), new Text(`${readyCounts.join(" · ")} ready${age}`));
  drawAttention(overview);
  drawTables(tables, Boolean(filter.value.trim()));
  findElement("#port").hidden = !overview.hasGateways;
  updateChildren(findElement("#models"), ...models.map((model) => new Option(model)));
  form.elements.model.defaultValue ||= models[0] ?? "";
}

function drawTraffic(samples, inFlight) {
  const requests = [
    { label: "started", key: "requestsPerSecond", style: "first" },
    { label: "failed", key: "errorsPerSecond", style: "alarm", hidesZeros: true },
  ];
  const inFlightItem = createElement("span", "key", createElement("b", "", formatCount(inFlight)), createMuted("in flight"));
  drawChart(findElement("#traffic .chart"), samples, requests, (rate) => `${+rate.toFixed(1)}`, 1, inFlightItem);
  const latencies = [
    { label: "median", key: "firstTokenP50", style: "first" },
    { label: "p95", key: "firstTokenP95", style: "second" },
  ];
  drawChart(findElement("#latency .chart"), samples, latencies, formatDuration, 0.01);
}

// Discards responses that arrive out of order.
async function refreshPage() {
  const requestId = ++lastRequestId;
  const query = { filter: filter.value, tables: tableQueries };
  const responses = await Promise.all([fetchJson("debug/overview", query), fetchJson("debug/traffic")]).catch((error) => error);
  if (requestId < lastDrawnId) return;
  lastDrawnId = requestId;
  if (responses instanceof Error) {
    const since = lastResponseAt ? ` This is its state at ${lastResponseAt.toLocaleTimeString()}.` : "";
    drawState("bad", "unreachable");
    drawAttention({ problems: [`Cannot reach the router (${responses.message}).${since}`], concerns: [], concernCount: 0 });
    return;
  }
  lastResponseAt = new Date();
  drawOverview(responses[0]);
  drawTraffic(responses[1], responses[0].inFlight);
}

async function pollRouter() {
  const startedAt = performance.now();
  try {
    if (!document.hidden) await refreshPage();
  } finally {
    // Back off in proportion to the response time, to limit the load on the router.
    setTimeout(pollRouter, Math.min(Math.max(1000, 10 * (performance.now() - startedAt)), 5000));
  }
}

// Stores the filter in the URL, so that a view can be reloaded or shared.
function saveFilterInUrl() {
  history.replaceState(null, "", buildFilterUrl(filter.value));
}

const actions = {
  ...tableActions,
  expand: () => (isExpanded = !isExpanded),
  toggleFilter(title) {
    filter.value = filter.value === title ? "" : title;
    saveFilterInUrl();
  },
};

document.addEventListener("click", (event) => {
  const control = event.target.closest("[data-action]");
  if (!control || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const selection = getSelection();
  // Ignore the click that ends a text selection within the control.
  if (!selection.isCollapsed && control.contains(selection.anchorNode)) return;
  selection.removeAllRanges();
  actions[control.dataset.action](control.dataset.value);
  refreshPage();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, textarea")) return;
  event.preventDefault();
  filter.focus();
});

let debounceTimer;
filter.value = new URLSearchParams(location.search).get("filter") ?? "";
filter.addEventListener("input", () => {
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(() => (saveFilterInUrl(), refreshPage()), 120);
});
initExplainForm(form, findElement("#result"), findElement("#result-time"));
pollRouter();
