// The explain form and its result.

import { createBadge, createElement, createMuted, fetchJson, formatAge, formatCount, formatDuration, formatPercent, setAttributes } from "./dom.js";

const MAX_CANDIDATES = 8;
const STALE_AFTER_SECONDS = 15;
const JSON_REQUEST_PATTERN = /^\s*\{\s*"[^]*\b(model|messages|prompt|input)"\s*:/;

export function initExplainForm(form, resultElement, timestampElement) {
  const { model, prompt, body } = form.elements;
  let [receivedAt, isEdited, lastRequestId] = [null, false, 0];

  function drawTimestamp() {
    if (!receivedAt) return;
    const seconds = (Date.now() - receivedAt) / 1000;
    const isStale = isEdited || seconds > STALE_AFTER_SECONDS;
    const hint = isEdited ? " The form has changed since." : isStale ? " Press Explain to refresh." : "";
    timestampElement.textContent = `As of ${receivedAt.toLocaleTimeString()}, ${formatAge(seconds)}.${hint}`;
    resultElement.classList.toggle("stale-result", isStale);
  }
  setInterval(drawTimestamp, 1000);

  form.addEventListener("input", (event) => {
    // Move a JSON request that is pasted as the prompt to the body field.
    if (event.target === prompt && !event.inputType?.startsWith("delete") && JSON_REQUEST_PATTERN.test(prompt.value)) {
      [body.value, prompt.value] = [prompt.value, ""];
      body.focus();
    }
    model.disabled = prompt.disabled = Boolean(body.value.trim());
    isEdited = true;
    drawTimestamp();
  });

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const requestId = ++lastRequestId;
    const parts = await fetchExplanation(Object.fromEntries(new FormData(form))).then(renderExplanation, (error) => [
      createElement("p", "verdict bad", `Cannot explain: ${error.message}`),
    ]);
    if (requestId !== lastRequestId) return;
    resultElement.replaceChildren(...parts);
    [receivedAt, isEdited] = [new Date(), false];
    drawTimestamp();
  });
}

async function fetchExplanation(fields) {
  const body = fields.body.trim() ? fields.body : null;
  return fetchJson("debug/explain", { ...fields, body, port: +fields.port, headers: parseHeaders(fields.headers) });
}

function parseHeaders(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return lines.map((line) => {
    const match = line.match(/^\s*([^:\s]+)\s*:(.*)$/);
    if (!match) throw new Error(`"${line}" is not a header such as "X-Track: canary"`);
    return [match[1], match[2].trim()];
  });
}

const createTable = (headings, ...bodies) => createElement("table", "", createElement("thead", "", createElement("tr", "", ...headings)), ...bodies);

function renderExplanation(explanation) {
  const rules = explanation.rules.map((rule) =>
    createElement("tr", "", createElement("td", "rule", rule.rule, createElement("p", "muted detail", rule.route)), createElement("td", "text", rule.mismatch ? createMuted(rule.mismatch) : createBadge("good", "matches"))),
  );
  const headings = ["Rule", "Result"].map((label) => createElement("th", "", label));
  return [
    createElement("p", `verdict ${!explanation.served ? "bad" : explanation.warning ? "warn" : "good"}`, explanation.verdict),
    ...(rules.length ? [createTable(headings, createElement("tbody", "", ...rules))] : []),
    ...explanation.targets.map((target) => renderTarget(target, explanation.promptTokens)),
  ];
}

function renderCandidate(candidate, format, promptTokens) {
  const createWideRow = (style, ...children) => createElement("tr", style, setAttributes({ colspan: 3 }, createElement("td", "", ...children)));
  if (candidate.cost === null) return createElement("tbody", "", createWideRow("muted", candidate.pod, createElement("p", "detail", candidate.excluded)));
  const terms = Object.entries(candidate.terms).filter(([, value]) => Math.abs(value) >= 5e-5);
  const parts = terms.map(([name, value]) => `${name} ${format(value)}`.replaceAll(" ", "\u00a0"));
  return createElement(
    "tbody",
    candidate.trouble ? "is-warn" : "",
    createElement(
      "tr",
      "",
      createElement("td", "text", ...(candidate.chosen ? [createElement("b", "", candidate.pod), " ", createElement("span", "badge", "chosen")] : [candidate.pod]), createElement("p", "muted detail", parts.join(" + "))),
      createElement("td", "number", `${formatCount(candidate.cachedTokens)}/${formatCount(promptTokens)}`),
      createElement("td", "number", createElement("b", "", format(candidate.cost))),
    ),
    candidate.trouble ? createWideRow("cause", candidate.trouble) : null,
  );
}

function renderTarget(target, promptTokens) {
  const model = target.upstreamModel ? `, as ${target.upstreamModel}` : "";
  const format = target.costInSeconds ? formatDuration : (score) => score.toFixed(0);
  const bodies = target.candidates.slice(0, MAX_CANDIDATES).map((candidate) => renderCandidate(candidate, format, promptTokens));
  const headings = [createElement("th", "", "Pod"), createElement("th", "number", "Cached"), createElement("th", "number", "Cost")];
  const omittedCount = target.candidates.length - bodies.length;
  return createElement(
    "div",
    "target",
    createElement("h3", "", `${target.kind} ${target.name}${target.standby ? " (standby)" : ""} `, createMuted(`${formatPercent(target.share)} of requests${model}`)),
    target.note ? createElement("p", "muted", target.note) : null,
    target.session ? createElement("p", "muted", target.session) : null,
    bodies.length ? createTable(headings, ...bodies) : null,
    omittedCount ? createElement("p", "muted", `and ${formatCount(omittedCount)} more, which inferlane explain lists`) : null,
  );
}
