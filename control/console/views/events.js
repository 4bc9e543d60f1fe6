// Events such as failovers, wakes and moves: of the fleet, a tenant or a branch.

import { address, branchLink, tenantLink } from "../address.js";
import { query } from "../api.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { watch } from "../live.js";
import { badge, card, empty, heading, loaded, table, time } from "../widgets.js";

/** @typedef {import("../dom.js").Content} Content */

const LEVELS = { failover: "bad", crash: "bad", limit: "warn", node: "warn", suspension: "idle" };
const NONE = "Nothing has happened yet. Failovers, wakes, moves and the like appear here.";

/** @returns {Content} */
export function fleetEventsView() {
  return [
    heading({ title: "Events", note: "What has happened to the tenants and the nodes." }),
    eventsCard("v1/events"),
  ];
}

/**
 * @param {string} url
 * @param {string} [branch]
 * @returns {Content}
 */
export function eventsCard(url, branch) {
  const { place, params } = address();
  const columns = [
    ["Time", (it) => time(it.time), "quiet"],
    ["Kind", kindOf],
    ["Where", placeOf],
    ["What happened", (it) => sentence(it.message), "prose"],
  ];
  const view = ({ items, next }) => [
    table(items, columns, NONE, (it) => it.id),
    (next || params.after) &&
      h(
        "footer",
        params.after && h("a", { href: `#${place}` }, "Newest"),
        next && h("a", { href: `#${place}${query({ after: next })}` }, "Older"),
      ),
  ];
  return card(
    "Events",
    null,
    loaded(watch(url + query({ branch, after: params.after, limit: 50 }), 5), view),
  );
}

/**
 * @param {string} url
 * @param {string} link The view with all of them
 * @returns {Content}
 */
export function recentEvents(url, link) {
  const item = (it) =>
    h(
      "li",
      { key: it.id },
      h("div", kindOf(it), time(it.time)),
      h("p", sentence(it.message)),
      h("small", placeOf(it)),
    );
  const view = ({ items }) => (items.length > 0 ? h("ol.feed", items.map(item)) : empty(NONE));
  return card(
    "Recent events",
    h("a", { href: link }, "All events"),
    loaded(watch(`${url}?limit=6`, 5), view),
  );
}

/**
 * @param {{kind: string}} event
 * @returns {Content}
 */
function kindOf({ kind }) {
  return badge(LEVELS[kind] ?? "info", kind);
}

/**
 * @param {{tenant: ?string, branch: ?string, endpoint: ?string}} event
 * @returns {Content}
 */
function placeOf({ tenant, branch, endpoint }) {
  if (!tenant) return null;
  const href = branch ? branchLink(tenant, branch) : tenantLink(tenant);
  return h("a", { href }, [tenant, branch, endpoint].filter(Boolean).join(" / "));
}
