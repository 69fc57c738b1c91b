// The tables. The router filters, sorts and truncates them according to `tableQueries`.

import { createBadge, createButton, createElement, createMuted, formatCount, formatDuration, formatPercent, getLevel, setAttributes, updateChildren } from "./dom.js";

const [DEFAULT_ROW_COUNT, ROW_COUNT_STEP, MAX_ROW_COUNT] = [10, 100, 1000];

export const buildFilterUrl = (filter) => (filter ? `?${new URLSearchParams({ filter })}` : location.pathname);

export function createNameLink(item) {
  const link = createElement("a", "plain", createMuted(item.namespace && `${item.namespace}/`), item.name);
  const [value, title] = [link.textContent, "Show only this, and what is linked to it"];
  return setAttributes({ href: buildFilterUrl(value), title, draggable: false, "data-action": "toggleFilter", "data-value": value }, link);
}

const createMeter = (share) => createElement("span", "", formatPercent(share), setAttributes({ value: share, "aria-hidden": true }, createElement("progress")));

// `sort` is the field's name in the router.
function buildNumberColumn(label, key, format = formatCount, isHighlighted = () => false) {
  const cell = (item) => (item[key] === null ? null : createElement(isHighlighted(item) ? "strong" : "span", "", format(item[key])));
  return { label, cell, numeric: true, sort: key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`) };
}

const LOAD_COLUMNS = [
  buildNumberColumn("In flight", "inFlight"),
  buildNumberColumn("TTFT", "firstTokenSeconds", formatDuration, (item) => item.reason === "Slow"),
  buildNumberColumn("Errors", "errorRate", formatPercent, (item) => item.errorRate > 0),
];

const TABLES = {
  pods: {
    detail: (pod) => [pod.servers.join(", "), pod.role, pod.address],
    columns: [...LOAD_COLUMNS, buildNumberColumn("Waiting", "waiting"), buildNumberColumn("KV used", "kvUsage", createMeter), buildNumberColumn("Cache hits", "cacheHitRate", formatPercent)],
  },
  servers: {
    detail: (server) => [server.model && `model ${server.model}`],
    columns: [{ ...buildNumberColumn("Ready pods", "readyPods"), cell: (server) => `${formatCount(server.readyPods)}/${formatCount(server.matchedPods)}` }, ...LOAD_COLUMNS],
  },
  providers: { detail: (provider) => [provider.model && `model ${provider.model}`, provider.url], columns: LOAD_COLUMNS },
  routes: {
    columns: [
      { label: "Models", cell: (route) => route.models.join(", ") || null },
      { label: "Targets", cell: (route) => [...route.targets, ...route.standbys.map((name) => `${name} (standby)`)].join(", ") || null },
    ],
  },
  others: {
    detail: (item) => [item.kind],
    columns: [{ label: "Detail", cell: (item) => (getLevel(item) === "good" && item.message) || null }],
  },
};

export const tableQueries = Object.fromEntries(Object.keys(TABLES).map((kind) => [kind, { sort: "", descending: false, rows: DEFAULT_ROW_COUNT }]));

export const tableActions = {
  // Cycles a column through its default order, the reverse order and no order.
  sort(value) {
    const [kind, sort] = value.split(" ");
    const query = tableQueries[kind];
    const defaultDescending = !["name", "urgency"].includes(sort);
    if (query.sort !== sort) Object.assign(query, { sort, descending: defaultDescending });
    else if (query.descending === defaultDescending) query.descending = !defaultDescending;
    else query.sort = "";
  },
  more: (kind) => (tableQueries[kind].rows = Math.min(tableQueries[kind].rows + ROW_COUNT_STEP, MAX_ROW_COUNT)),
  fewer: (kind) => (tableQueries[kind].rows = DEFAULT_ROW_COUNT),
};

function renderHeading(kind, { label, sort, numeric, style }) {
  const node = createElement("th", style ?? (numeric ? "number" : "text"), sort ? createButton("sort", `${kind} ${sort}`, label) : label);
  const query = tableQueries[kind];
  return setAttributes(sort === query.sort ? { "aria-sort": query.descending ? "descending" : "ascending" } : {}, node);
}

// One tbody per item, with a second row for its problem's message.
function renderItem(item, { detail, columns }) {
  const level = getLevel(item);
  const details = detail?.(item).filter(Boolean).join(" · ");
  const cells = [
    createElement("td", "name", createNameLink(item), details ? createElement("p", "muted detail", details) : null),
    createElement("td", "status", createBadge(level, level === "good" ? "Ready" : item.reason)),
    ...columns.map(({ cell, numeric }) => createElement("td", numeric ? "number" : "text", cell(item) ?? createMuted("–"))),
  ];
  const cause = level !== "good" && item.message ? setAttributes({ colspan: cells.length }, createElement("td", "", item.message)) : null;
  return createElement("tbody", `is-${level}`, createElement("tr", "", ...cells), cause && createElement("tr", "cause", cause));
}

function renderFooter(kind, { rows, matching }) {
  if (matching <= DEFAULT_ROW_COUNT) return null;
  const isTruncated = rows.length < matching;
  const loadOrder = TABLES[kind].columns.includes(LOAD_COLUMNS[0]) ? ", then the busiest" : "";
  const order = isTruncated && !tableQueries[kind].sort ? `: unhealthy first${loadOrder}` : "";
  return createElement(
    "p",
    "footer",
    createMuted(`${formatCount(rows.length)} of ${formatCount(matching)}${order}`),
    isTruncated && rows.length < MAX_ROW_COUNT ? createButton("more", kind, "Show more") : null,
    rows.length > DEFAULT_ROW_COUNT ? createButton("fewer", kind, "Show fewer") : null,
  );
}

export function drawTables(tables, isFiltered) {
  for (const [kind, layout] of Object.entries(TABLES)) {
    const [view, section] = [tables[kind], document.getElementById(kind)];
    const columns = [{ label: "Name", sort: "name", style: "name" }, { label: "Status", sort: "urgency", style: "status" }, ...layout.columns];
    const head = createElement("thead", "", createElement("tr", "", ...columns.map((column) => renderHeading(kind, column))));
    const table = createElement("table", "listing", head, ...view.rows.map((item) => renderItem(item, layout)));
    section.hidden = "optional" in section.dataset && !view.total;
    const placeholder = createElement("p", "muted", isFiltered && view.total ? "None match." : "None yet.");
    updateChildren(section.querySelector(".content"), view.rows.length ? table : placeholder, renderFooter(kind, view));
  }
}
