// DOM and formatting functions. Values from the router are inserted as text nodes, never as markup.

export function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child !== null && child !== undefined));
  return node;
}

export function setAttributes(attributes, node) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export const createMuted = (text) => createElement("span", "muted", text);
// `level` is good, warn or bad. The style sheet gives each an icon as well as a colour.
export const createBadge = (level, text) => createElement("span", `badge ${level}`, text);
export const getLevel = (item) => (!item.ready ? "bad" : item.warning ? "warn" : "good");

// Nodes are re-rendered, so one delegated listener dispatches on a control's `action` and `value`.
export const createButton = (action, value, ...children) =>
  setAttributes({ type: "button", "data-action": action, "data-value": value }, createElement("button", "plain", ...children));

// Updates only the nodes that differ, which preserves focus, hover state and a click in progress.
function patchChildren(parent, children) {
  const oldNodes = [...parent.childNodes];
  children.forEach((child, i) => {
    const node = oldNodes[i];
    if (!node) parent.append(child);
    else if (node.nodeName !== child.nodeName) node.replaceWith(child);
    else if (node.isEqualNode(child)) return;
    else if (node.nodeType === Node.TEXT_NODE) node.data = child.data;
    else {
      for (const name of node.getAttributeNames()) if (!child.hasAttribute(name)) node.removeAttribute(name);
      for (const { name, value } of child.attributes) node.setAttribute(name, value);
      patchChildren(node, [...child.childNodes]);
    }
  });
  for (const node of oldNodes.slice(children.length)) node.remove();
}

// While text in `parent` is selected, skips the update so that it can be copied, and shows a badge.
export function updateChildren(parent, ...children) {
  const selection = getSelection();
  const isPaused = !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(parent);
  const pausedBadge = parent.closest("section")?.querySelector(".paused");
  if (pausedBadge) pausedBadge.hidden = !isPaused;
  if (pausedBadge && isPaused) return;
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const { action, value } = focused?.dataset ?? {};
  patchChildren(parent, children.filter(Boolean));
  // Restore the focus if its row has moved.
  const isSameControl = (node) => node.dataset.action === action && node.dataset.value === value;
  if (action && !(focused.isConnected && isSameControl(focused))) {
    [...parent.querySelectorAll("[data-action]")].find(isSameControl)?.focus({ preventScroll: true });
  }
}

export function formatPercent(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(share * 100)}%`;
}

export function formatDuration(seconds) {
  if (Math.abs(seconds) >= 1) return `${+seconds.toPrecision(3)} s`;
  return `${+(seconds * 1000).toFixed(Math.abs(seconds) < 0.01 ? 1 : 0)} ms`;
}

export const formatCount = (number) => number.toLocaleString("en");

export function formatAge(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s ago`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min ago` : `${Math.round(seconds / 3600)} h ago`;
}

export async function fetchJson(path, requestBody) {
  const options = requestBody ? { method: "POST", body: JSON.stringify(requestBody) } : {};
  const response = await fetch(path, { signal: AbortSignal.timeout(15000), ...options });
  if (response.status === 400) {
    const body = await response.json();
    if (body.verdict) return body;
    throw new Error(body.error);
  }
  if (response.status === 413) throw new Error("the request is too large to explain");
  if (!response.ok) throw new Error(`the router returned HTTP ${response.status}`);
  return response.json();
}
