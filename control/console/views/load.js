// The charts of a branch's endpoints.

import { address, setParams } from "../address.js";
import { path } from "../api.js";
import { lineChart } from "../chart.js";
import { h } from "../dom.js";
import { duration, number } from "../format.js";
import { watch } from "../live.js";
import { card, failure, select, switcher } from "../widgets.js";

const RANGE_MINUTES = new Map([
  ["5 min", 5],
  ["15 min", 15],
  ["1 hour", 60],
]);
/** The style sheet has this many colours, and each line costs a request. */
const LINES_MAX = 6;
const SAMPLE_SECONDS = 5;
const SPAN_MS_MIN = 30_000;

const CHARTS = [
  {
    title: "Transactions per second",
    key: "transactions_per_second",
    format: number,
    axis: { suggestedMax: 1 },
  },
  {
    title: "Connections",
    key: "connections",
    format: number,
    axis: { suggestedMax: 4, ticks: { precision: 0 } },
  },
  {
    title: "Replica lag",
    key: "lag_seconds",
    format: duration,
    axis: { suggestedMax: 0.01 },
    whenEmpty: "No replica has run in this time.",
  },
  {
    title: "Cache hits",
    key: "cache_hit_ratio",
    format: (ratio) => `${number(ratio * 100)}%`,
    axis: { max: 1 },
    whenEmpty: "No page was read in this time.",
  },
];

/**
 * @param {any[]} endpoints
 * @returns {import("../dom.js").Content}
 */
export function loadCard(endpoints) {
  if (endpoints.length === 0) return null;
  const { params } = address();
  const range = RANGE_MINUTES.has(params.range) ? params.range : "15 min";
  const chosen = endpoints.find((it) => it.name === params.chart);
  const shown = chosen ? [chosen] : endpoints.slice(0, LINES_MAX);
  const answers = shown.map(({ tenant, name }) =>
    watch(path`v1/tenants/${tenant}/endpoints/${name}/samples`, SAMPLE_SECONDS),
  );
  const samples = answers.map(({ data }) => data?.samples ?? []);

  // The charts end at the newest sample, because the browser's clock may differ from the hosts'.
  const times = samples.flat().map((it) => Date.parse(it.time));
  const to = Math.max(...times);
  const first = Math.min(...times, to - SPAN_MS_MIN);
  const from = Math.max(first, to - RANGE_MINUTES.get(range) * 60_000);
  const chart = ({ key, ...options }) => {
    const series = shown.map(({ name, state }, index) => {
      const points = samples[index].map((it) => ({ x: Date.parse(it.time), y: it[key] }));
      return { name, isLive: state === "running", points: points.filter(({ x }) => x >= from) };
    });
    return lineChart({ whenEmpty: "There are no samples yet.", ...options, series, from, to });
  };

  const all = endpoints.length > LINES_MAX ? `The first ${LINES_MAX} endpoints` : "All endpoints";
  const options = [["", all], ...endpoints.map(({ name }) => [name, name])];
  const onchange = ({ target }) => setParams({ chart: target.value });
  const actions = [
    endpoints.length > 1 &&
      select({ "aria-label": "Endpoints to chart", onchange }, options, chosen?.name ?? ""),
    switcher("Time range", "range", [...RANGE_MINUTES.keys()], range),
  ];
  // An outage has its banner, and an endpoint that was just deleted leaves with the next status.
  const error = answers.find(({ error }) => error && ![0, 404].includes(error.status))?.error;
  return card("Load", actions, error && failure(error.message), h("div.charts", CHARTS.map(chart)));
}
