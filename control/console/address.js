// The address of each view. It is in the location's hash, with the view's filters in a query.

import { path, query } from "./api.js";
import { render } from "./live.js";

/** @returns {{place: string, params: Record<string, string>}} */
export function address() {
  const [, place, search] = location.hash.match(/^#?([^?]*)(.*)$/);
  return { place: place || "/", params: Object.fromEntries(new URLSearchParams(search)) };
}

/**
 * Changes the view's query without adding a step to the browser's history.
 * @param {Record<string, any>} changes An empty value removes its name
 */
export function setParams(changes) {
  const { place, params } = address();
  history.replaceState(null, "", `#${place}${query({ ...params, ...changes })}`);
  render();
}

/**
 * @param {string} tenant
 * @returns {string}
 */
export function tenantLink(tenant) {
  return path`#/tenants/${tenant}`;
}

/**
 * @param {string} tenant
 * @param {string} branch
 * @returns {string}
 */
export function branchLink(tenant, branch) {
  return path`#/tenants/${tenant}/branches/${branch}`;
}
