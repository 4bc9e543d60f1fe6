// A line chart over time, drawn by Chart.js.

import { h } from "./dom.js";
import { localTime } from "./format.js";

/** @typedef {{name: string, isLive: boolean, points: {x: number, y: ?number}[]}} Series */

/** Samples come about five seconds apart, so a longer gap means that the endpoint did not run. */
const GAP_MS_MAX = 20_000;
const TICK_STEPS_MS = [10, 30, 60, 120, 300, 900].map((seconds) => seconds * 1000);
const TICKS_MAX = 4;

/** @type {Map<HTMLCanvasElement, {chart: any, drawn: string}>} */
const charts = new Map();

/**
 * The legend is text with each line's latest value, so the figures can be read without the picture.
 * @param {object} options
 * @param {string} options.title
 * @param {Series[]} options.series A line's colour goes by its place here
 * @param {(value: number) => string} options.format
 * @param {number} options.from In milliseconds, as is `to`
 * @param {number} options.to
 * @param {object} [options.axis] Chart.js's options for the axis of the values
 * @param {string} options.whenEmpty
 * @returns {import("./dom.js").Content}
 */
export function lineChart(options) {
  const { title, series, format, to, whenEmpty } = options;
  const lines = series
    .map((it, index) => ({ ...it, index, last: it.points.findLast(({ y }) => y !== null) }))
    .filter((it) => it.last);
  const entry = ({ name, index, last, isLive }) =>
    h(
      "li",
      { key: name, class: `series-${index}` },
      name,
      " ",
      h("b", isLive && to - last.x <= GAP_MS_MAX ? format(last.y) : "–"),
    );
  const patched = (canvas) => draw(canvas, lines, options);
  return h(
    "figure",
    { "aria-label": title },
    h("figcaption", title),
    lines.length === 0 && h("p.plot.empty", whenEmpty),
    lines.length > 0 &&
      h("div.plot", h("canvas", { role: "img", "aria-label": `${title} over time`, patched })),
    h("ul.legend", lines.map(entry)),
  );
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {(Series & {index: number})[]} lines
 * @param {Parameters<typeof lineChart>[0]} options
 */
function draw(canvas, lines, { format, from, to, axis }) {
  for (const [other, { chart }] of charts) {
    if (other.isConnected) continue;
    chart.destroy();
    charts.delete(other);
  }
  // The style sheet gives the canvas the colours of the present scheme.
  const style = getComputedStyle(canvas);
  const [color, gridColor, font] = [
    style.color,
    style.outlineColor,
    { family: style.fontFamily, size: 11 },
  ];
  const drawn = JSON.stringify([
    color,
    from,
    to,
    lines.map((it) => [it.name, it.index, it.points.length]),
  ]);
  if (charts.get(canvas)?.drawn === drawn) return;

  const datasets = lines.map(({ name, points, index }) => {
    const hex = style.getPropertyValue(`--series-${index}`).trim();
    const look = {
      borderColor: hex,
      backgroundColor: `${hex}18`,
      borderWidth: 1.75,
      fill: lines.length === 1,
    };
    return { label: name, data: points, pointRadius: points.length === 1 ? 2 : 0, ...look };
  });
  const step = TICK_STEPS_MS.find((it) => (to - from) / it <= TICKS_MAX) ?? TICK_STEPS_MS.at(-1);
  const x = {
    type: "linear",
    min: from,
    max: to,
    grid: { display: false, borderColor: gridColor },
    afterBuildTicks: (scale) => {
      scale.ticks = [];
      for (let value = Math.ceil(from / step) * step; value <= to; value += step)
        scale.ticks.push({ value });
    },
    ticks: {
      color,
      font,
      maxRotation: 0,
      callback: (value) => localTime(value).slice(11, step < 60_000 ? 19 : 16),
    },
  };
  const y = {
    beginAtZero: true,
    ...axis,
    grid: { color: gridColor, drawBorder: false, drawTicks: false },
    ticks: {
      color,
      font,
      padding: 6,
      maxTicksLimit: 5,
      callback: (value) => format(value),
      ...axis?.ticks,
    },
  };
  const callbacks = {
    title: ([item]) => localTime(item.parsed.x),
    label: (item) => `${item.dataset.label}: ${format(item.parsed.y)}`,
  };
  const options = {
    animation: false,
    maintainAspectRatio: false,
    spanGaps: GAP_MS_MAX,
    interaction: { mode: "nearest", intersect: false },
    plugins: { legend: { display: false }, tooltip: { callbacks, displayColors: false } },
    scales: { x, y },
  };
  const chart =
    charts.get(canvas)?.chart ?? new globalThis.Chart(canvas, { type: "line", options });
  Object.assign(chart, { data: { datasets }, options }).update();
  charts.set(canvas, { chart, drawn });
}
