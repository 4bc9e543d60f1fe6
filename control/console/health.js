// What counts as unhealthy.

import { branchLink, tenantLink } from "./address.js";
import { counted, duration } from "./format.js";

/**
 * A "bad" problem keeps something from serving, and a "warn" may come to that.
 * @typedef {object} Problem
 * @property {"bad" | "warn"} level
 * @property {string} subject
 * @property {string} text
 * @property {string} [link]
 * @property {string} [tenant]
 * @property {string} [branch]
 */

/** The routers pass over a replica that is further behind. */
const LAG_SECONDS_MAX = 10;
/** A hold on vacuum is normal while a query runs, and bloats tables once it is this old. */
const VACUUM_HOLD_TRANSACTIONS_MAX = 1_000_000;

/**
 * @param {any} endpoint
 * @returns {?["bad" | "warn", string]}
 */
export function endpointFault(endpoint) {
  const { state, error, lag, vacuum_held_by: hold } = endpoint;
  if (error) return [["running", "stopped"].includes(state) ? "warn" : "bad", error];
  if (endpoint.lag_is_stale) return ["warn", "it hears from no safekeeper, so its lag is unknown"];
  if (lag?.seconds > LAG_SECONDS_MAX && !endpoint.settings.recovery_min_apply_delay) {
    return ["warn", `it is ${duration(lag.seconds)} behind`];
  }
  if (hold?.transactions > VACUUM_HOLD_TRANSACTIONS_MAX) {
    const age = counted(hold.transactions, "transaction");
    return ["warn", `${hold.standby} holds back its vacuum by ${age}`];
  }
  if (endpoint.is_outdated) return ["warn", "it runs an older build, which flint upgrade mends"];
  return null;
}

/**
 * @param {any} node
 * @returns {boolean} A node that has been drained may be stopped
 */
export function isDown(node) {
  return !node.ready && node.drain !== "drained";
}

/**
 * @param {{services: any[], endpoints: any[], held_history: any[]}} status
 * @param {string[]} fullTenants Those that are at their storage limits
 * @returns {Problem[]} The worst first, and services before what depends on them
 */
export function problemsIn({ services, endpoints, held_history }, fullTenants) {
  const problems = services.filter(isDown).map(({ name, error }) => ({
    level: "bad",
    subject: name,
    text: error ?? "it does not answer",
  }));
  for (const tenant of fullTenants) {
    const text = "it is at its storage limit, so its writes are refused";
    problems.push({ level: "bad", subject: tenant, text, link: tenantLink(tenant), tenant });
  }
  const add = ({ tenant, branch }, name, [level, text]) => {
    const link = branchLink(tenant, branch);
    problems.push({ level, subject: `${tenant} / ${name}`, text, link, tenant, branch });
  };
  for (const endpoint of endpoints) {
    const fault = endpointFault(endpoint);
    if (fault) add(endpoint, endpoint.name, fault);
  }
  for (const held of held_history) {
    // Branches and readers keep one state each, as they were asked to. These keep ever more.
    const growing = held.held_by.filter(({ kind }) => kind === "slot" || kind === "replica");
    const names = growing.map(({ kind, name }) => `${kind} ${name}`).join(", ");
    if (names) add(held, held.branch, ["warn", `its history is held back by ${names}`]);
  }
  return problems.sort((a, b) => rank([a]) - rank([b]));
}

/**
 * @param {Problem[]} problems The worst first
 * @returns {number} A lower number sorts first
 */
export function rank(problems) {
  return { bad: 0, warn: 1 }[problems[0]?.level] ?? 2;
}
