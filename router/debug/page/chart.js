// A small line chart of the last three minutes.

import { createElement, createMuted, setAttributes } from "./dom.js";

const WINDOW_SECONDS = 180;
const LEGEND_WINDOW_SECONDS = 10;
const HEIGHT = 96;
const [LEFT, TOP, BOTTOM] = [48, 8, 76];

function createSvg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  node.append(...children);
  return setAttributes(attributes, node);
}

function roundUpAxisMax(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 10].find((step) => step * unit >= value) * unit;
}

// Each series has a `label`, a `key` into the samples and a `style`. Later series are drawn on top
// and dashed, so that equal values stay visible. With `hidesZeros`, runs of zeros are not drawn.
export function drawChart(parent, samples, series, format, minYMax, ...extraLegendItems) {
  const width = parent.clientWidth;
  const yMax = roundUpAxisMax(Math.max(minYMax, ...series.flatMap(({ key }) => samples.map((s) => s[key]))));
  const scaleX = (age) => (LEFT + (width - LEFT - 3) * (1 - age / WINDOW_SECONDS)).toFixed(1);
  const scaleY = (value) => (BOTTOM - ((BOTTOM - TOP) * value) / yMax).toFixed(1);

  const grid = [0, yMax / 2, yMax].flatMap((value) => [
    createSvg("line", { class: "grid", x1: LEFT, x2: width, y1: scaleY(value), y2: scaleY(value) }),
    createSvg("text", { x: LEFT - 6, y: +scaleY(value) + 4, "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
  const timeLabels = [
    createSvg("text", { x: LEFT, y: HEIGHT - 4 }, "3 min ago"),
    createSvg("text", { x: width, y: HEIGHT - 4, "text-anchor": "end" }, "now"),
  ];
  const lines = series.map(({ key, style, hidesZeros }) => {
    const isVisible = (i) => i >= 0 && (hidesZeros ? samples.slice(Math.max(i - 1, 0), i + 2).some((s) => s[key]) : samples[i][key] !== null);
    // A null sample interrupts the line; "h0" draws an isolated sample as a dot.
    const pathCommands = samples.map((sample, i) => {
      if (!isVisible(i)) return "";
      const point = `${scaleX(sample.age)},${scaleY(sample[key])}`;
      return isVisible(i - 1) ? `L${point}` : `M${point}h0`;
    });
    return createSvg("path", { class: `line ${style}`, d: pathCommands.join("") });
  });
  const legend = series.map(({ label, key, style }) => {
    const recentSamples = samples.filter((s) => s.age < LEGEND_WINDOW_SECONDS && s[key] !== null);
    const mean = recentSamples.reduce((sum, s) => sum + s[key], 0) / recentSamples.length;
    const swatch = createSvg("svg", { width: 14, height: 8 }, createSvg("path", { class: `line ${style}`, d: "M1,4H13" }));
    return createElement("span", "key", createElement("b", mean ? style : "muted", recentSamples.length ? format(mean) : "–"), swatch, createMuted(label));
  });
  const description = legend.map((key) => key.textContent).join(", ");
  parent.replaceChildren(
    createElement("p", "legend", ...legend, ...extraLegendItems),
    createSvg("svg", { width, height: HEIGHT, role: "img", "aria-label": description }, ...grid, ...timeLabels, ...lines),
  );
}
