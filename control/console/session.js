// The token that this tab has signed in with, and what it allows. The controller enforces the same
// rules. The console uses them only to leave out what would be refused.

/** @typedef {{name: ?string, tenant: ?string, branches: ?string, read_only: boolean}} Caller */

/** @type {{token?: string, caller?: Caller, endedBecause?: string}} */
export let session = JSON.parse(sessionStorage.getItem("session") ?? "{}");

/** @param {typeof session} next */
export function setSession(next) {
  session = next;
  sessionStorage.setItem("session", JSON.stringify(next));
}

/**
 * A token with a pattern sees only the branches that it may change, so `change` covers it too.
 * @returns {Record<"seeFleet" | "seeTenant" | "change" | "changeTenant" | "changeFleet", boolean>}
 */
export function may() {
  const { tenant, branches, read_only } = session.caller;
  const [seeFleet, seeTenant, change] = [!tenant, !branches, !read_only];
  return {
    seeFleet,
    seeTenant,
    change,
    changeTenant: change && seeTenant,
    changeFleet: change && seeFleet,
  };
}

/**
 * @param {{tenant?: ?string, branches?: ?string, read_only?: boolean}} token
 * @returns {string}
 */
export function describeScope({ tenant, branches, read_only }) {
  const parts = [tenant ? `tenant ${tenant}` : "admin", branches && `branches ${branches}`];
  return [...parts, read_only && "read-only"].filter(Boolean).join(", ");
}
