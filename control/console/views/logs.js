// The Postgres log of one of a branch's endpoints.

import { address, setParams } from "../address.js";
import { path } from "../api.js";
import { h } from "../dom.js";
import { counted, number } from "../format.js";
import { refresh, watch } from "../live.js";
import { button, card, empty, filterBox, filtered, loaded, select, toggle } from "../widgets.js";

/** @typedef {import("../dom.js").Content} Content */

const LINES_MAX = 1000;
/** An answer has up to 4 MB, so the log is read again only on request, or while it is followed. */
const FOLLOW_SECONDS = 3;
const SEVERITY = /\b(?:(ERROR|FATAL|PANIC)|WARNING): {2}/;

/**
 * @param {{tenant: string}} branch
 * @param {any[]} endpoints
 * @returns {Content}
 */
export function logsCard({ tenant }, endpoints) {
  if (endpoints.length === 0)
    return card("Log", null, empty("This branch has no endpoints, and so no logs."));
  const { params } = address();
  const { name } = endpoints.find((it) => it.name === params.endpoint) ?? endpoints[0];
  const log = watch(
    path`v1/tenants/${tenant}/endpoints/${name}/log`,
    params.follow ? FOLLOW_SECONDS : Infinity,
  );
  const onchange = ({ target }) => setParams({ endpoint: target.value });
  const actions = [
    select(
      { "aria-label": "Endpoint", onchange },
      endpoints.map((it) => [it.name, it.name]),
      name,
    ),
    filterBox("Filter lines"),
    toggle("Follow", "follow"),
    button("Refresh", refresh),
  ];
  return card(
    "Log",
    actions,
    loaded(log, (text) => linesOf(name, text)),
  );
}

/**
 * @param {string} name
 * @param {string} log
 * @returns {Content}
 */
function linesOf(name, log) {
  const all = log
    .trimEnd()
    .split("\n")
    .map((text, key) => ({ text, key }));
  const lines = filtered(all, (it) => it.text);
  const line = ({ text, key }) => {
    const [severity, error] = text.match(SEVERITY) ?? [];
    return h("div", { key, class: severity && (error ? "bad" : "warn") }, text);
  };
  // The end stays in view, unless the user has scrolled away from it.
  const onscroll = ({ target }) => {
    target.isAway = target.scrollHeight - target.scrollTop - target.clientHeight > 8;
  };
  const patched = (element) => {
    if (!element.isAway) element.scrollTop = element.scrollHeight;
  };
  const cut = lines.length > LINES_MAX ? `The last ${number(LINES_MAX)} of ` : "";
  const props = {
    key: name,
    tabindex: 0,
    role: "region",
    "aria-label": `The log of ${name}`,
    onscroll,
    patched,
  };
  return [
    h("pre.log", props, lines.slice(-LINES_MAX).map(line)),
    h("footer", h("span.quiet", cut + counted(lines.length, "line"))),
  ];
}
