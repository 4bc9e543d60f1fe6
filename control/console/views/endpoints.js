// The table of a branch's endpoints, and the details of one.

import { path } from "../api.js";
import { openDialog } from "../dialog.js";
import {
  deleteEndpoint,
  keepReplicas,
  newEndpoint,
  promote,
  startEndpoint,
  stopEndpoint,
} from "../dialogs/endpoints.js";
import { h } from "../dom.js";
import { counted, duration, number, sentence, size } from "../format.js";
import { endpointFault } from "../health.js";
import { watch } from "../live.js";
import { secret } from "../secret.js";
import { may } from "../session.js";
import { badge, button, card, facts, loaded, paged, table, time } from "../widgets.js";

/** @typedef {import("../dom.js").Content} Content */

const LEVELS = {
  running: "good",
  starting: "info",
  draining: "info",
  unready: "bad",
  unknown: "bad",
};

/**
 * @param {any} branch
 * @param {any[]} endpoints
 * @returns {Content}
 */
export function endpointsCard(branch, endpoints) {
  const { count, max } = branch.replicas;
  const kept = max
    ? `Flint keeps ${count} to ${max} replicas, by load`
    : count > 0 && `Flint keeps ${counted(count, "replica")}`;
  const actions = [
    kept && h("span.quiet", kept),
    may().change && [
      button("Replicas", () => keepReplicas(branch)),
      button("New endpoint", () => newEndpoint(branch)),
    ],
  ];
  const columns = [
    [
      "Endpoint",
      (it) =>
        button(it.name, () => showDetails(it), {
          class: "link",
          title: "Show its URL and details",
        }),
    ],
    ["Role", roleOf],
    ["State", stateOf, "prose"],
    ["Lag", lagOf, "number"],
    ["Host", (it) => it.agent, "quiet"],
    ["Started", (it) => it.started_at && time(it.started_at), "quiet"],
    may().change && ["", (it) => h("div.actions", actionsOn(it, endpoints))],
  ];
  return card(
    "Endpoints",
    actions,
    paged(endpoints, (page) => table(page, columns, "This branch has no endpoints.")),
  );
}

/**
 * @param {any} endpoint
 * @returns {Content}
 */
function roleOf({ role, at, managed }) {
  return [role, at && [" at ", h("code", at)], managed && h("span.quiet", " (managed)")];
}

/**
 * @param {any} endpoint
 * @returns {Content}
 */
function stateOf(endpoint) {
  const [level, text] = endpointFault(endpoint) ?? [];
  return [
    badge(LEVELS[endpoint.state] ?? "idle", endpoint.state),
    endpoint.warming && h("span.quiet", " warming"),
    text && h("small.fault", { class: level }, sentence(text)),
  ];
}

/**
 * @param {any} endpoint
 * @returns {Content}
 */
function lagOf({ lag, lag_is_stale }) {
  if (!lag) return lag_is_stale ? "unknown" : "–";
  return lag.bytes === 0 ? "none" : `${duration(lag.seconds)}, ${size(lag.bytes)}`;
}

/**
 * @param {any} endpoint
 * @param {any[]} endpoints All of its branch
 * @returns {Content}
 */
function actionsOn(endpoint, endpoints) {
  const action = (label, open) =>
    button(label, () => open(endpoint, endpoints), { of: endpoint.name });
  const { role, state } = endpoint;
  return [
    role === "replica" && ["running", "unready"].includes(state) && action("Promote", promote),
    state === "stopped" ? action("Start", startEndpoint) : action("Stop", stopEndpoint),
    action("Delete", deleteEndpoint),
  ];
}

/** @param {{tenant: string, name: string}} endpoint */
function showDetails({ tenant, name }) {
  const settings = (it) =>
    Object.entries(it.settings)
      .map((pair) => pair.join(" = "))
      .join("\n");
  const counters = (it) => Object.entries(it.counters).map(([key, value]) => [key, number(value)]);
  const view = (it) => [
    secret("URL", it.url),
    h(
      "p.quiet",
      "This URL is of the one server. It passes no router, so it follows no promotion and wakes nothing.",
    ),
    facts([
      ["Role", roleOf(it)],
      ["State", stateOf(it)],
      ["Address", [h("code", it.address), ` on ${it.agent}`]],
      it.started_at && ["Started", [time(it.started_at), `, in ${duration(it.start_seconds)}`]],
      ["Readiness check", h("code", it.readiness_url)],
      settings(it) && ["Settings", h("code", settings(it))],
    ]),
    counters(it).length > 0 &&
      h("details", h("summary", "Counters since its start"), facts(counters(it))),
  ];
  const body = () => loaded(watch(path`v1/tenants/${tenant}/endpoints/${name}`), view);
  openDialog({ title: `Endpoint ${name}`, body, isWide: true });
}
