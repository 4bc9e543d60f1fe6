// A branch's URLs, in the form that each driver takes.

import { address, setParams } from "../address.js";
import { path, query } from "../api.js";
import { startPrimary } from "../dialogs/endpoints.js";
import { h } from "../dom.js";
import { watch } from "../live.js";
import { secret } from "../secret.js";
import { may } from "../session.js";
import { button, card, empty, loaded, switcher, toggle } from "../widgets.js";

/** @typedef {import("../dom.js").Content} Content */

/** Each driver's format in the API, and what goes around it. A URL has its quotes escaped. */
const DRIVERS = new Map([
  ["URL", ["uri", (url) => url]],
  ["psql", ["uri", (url) => `psql '${url}'`]],
  ["psycopg", ["uri", (url) => `psycopg.connect("${url}")`]],
  ["asyncpg", ["uri", (url) => `await asyncpg.connect("${url}")`]],
  ["SQLAlchemy", ["uri", (url) => `create_engine("${url}")`]],
  ["node-postgres", ["uri", (url) => `new Client({ connectionString: "${url}" })`]],
  ["JDBC", ["jdbc", (url) => url]],
  ["Environment", ["env", (lines) => lines]],
]);

/**
 * @param {any} branch
 * @param {any[]} endpoints
 * @returns {Content}
 */
export function connectCard(branch, endpoints) {
  // Asking for the URLs of a dormant branch would give it WAL on the safekeepers.
  if (endpoints.every((it) => it.role === "reader") && !branch.suspend_after_seconds) {
    const start =
      may().change && button("Start a primary", () => startPrimary(branch), { class: "primary" });
    return card(
      "Connect",
      start,
      empty("This branch has no primary or replica to connect to yet."),
    );
  }
  const { params } = address();
  const driver = DRIVERS.has(params.driver) ? params.driver : "URL";
  const [format, wrap] = DRIVERS.get(driver);
  const { role, database, sslrootcert } = params;
  const options = { format, role, database, sslrootcert, pooled: Boolean(params.pooled) };
  const write = watchUrls(branch, options);
  const read = watchUrls(branch, { ...options, fresh: Boolean(params.fresh) });
  const isVerified = sslrootcert || /sslmode=verify/i.test(write.data?.write);
  return card(
    "Connect",
    switcher("Driver", "driver", [...DRIVERS.keys()], driver),
    h(
      "div.toolbar",
      textOption("Role", "role", "postgres"),
      textOption("Database", "database", "postgres"),
      isVerified && textOption("Authority's file", "sslrootcert", "ca.crt"),
      toggle("Pooled", "pooled"),
      toggle("Fresh reads", "fresh"),
    ),
    urlRow("Writes", write, "write", wrap),
    read.data?.read !== null && !(read.error && write.error) && urlRow("Reads", read, "read", wrap),
  );
}

/**
 * @param {{tenant: string, name: string}} branch
 * @param {Record<string, any>} [options]
 * @returns {import("../live.js").Watched}
 */
export function watchUrls({ tenant, name }, options = {}) {
  return watch(path`v1/tenants/${tenant}/branches/${name}/urls` + query(options), 30);
}

/**
 * @param {string} label
 * @param {import("../live.js").Watched} urls
 * @param {"write" | "read"} kind
 * @param {(url: string) => string} [wrap]
 * @returns {Content}
 */
export function urlRow(label, urls, kind, wrap = (url) => url) {
  const none =
    "The controller has no --router-address, so branches have no URL. Each endpoint's own is in its details.";
  return loaded(urls, (data) => (data[kind] ? secret(label, wrap(data[kind])) : empty(none)));
}

/**
 * @param {string} label
 * @param {string} param
 * @param {string} placeholder
 * @returns {Content}
 */
function textOption(label, param, placeholder) {
  const onchange = ({ target }) => setParams({ [param]: target.value });
  return h(
    "label",
    label,
    h("input", { value: address().params[param], placeholder, onchange, size: 12 }),
  );
}
