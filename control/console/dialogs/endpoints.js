// Starting, stopping, promoting and deleting endpoints, and keeping a number of replicas.

import { call, list, path, refuseTakenName } from "../api.js";
import { checkbox, choice, confirmFirst, field, openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { counted } from "../format.js";

/** @typedef {{tenant: string, name: string}} Named */

const REPLICAS_MAX = 64;

/**
 * @param {Named} endpoint
 * @returns {string}
 */
function urlOf({ tenant, name }) {
  return path`v1/tenants/${tenant}/endpoints/${name}`;
}

/**
 * Names the primary as the controller does when a connection makes one.
 * @param {Named} branch
 * @returns {Promise<any>} The endpoint
 */
export async function startFirstPrimary({ tenant, name: branch }) {
  const endpoints = await list(path`v1/tenants/${tenant}/endpoints`);
  const stem = `${branch.replace(/[^\w-]/g, "-").slice(0, 48)}-primary`.replace(/^[-_]+/, "");
  const isTaken = (name) =>
    endpoints.some((it) => it.name === name && (it.branch !== branch || it.role !== "primary"));
  let name = stem;
  for (let number = 2; isTaken(name); number++) name = `${stem}-${number}`;
  return call("POST", `${urlOf({ tenant, name })}/start`, { branch, role: "primary" });
}

/** @param {Named} branch */
export function startPrimary(branch) {
  openDialog({
    title: `Start a primary on ${branch.name}`,
    body: () => h("p", "The branch then takes reads and writes."),
    submit: "Start",
    run: async () => `Endpoint ${(await startFirstPrimary(branch)).name} is running.`,
  });
}

/** @param {Named} branch */
export function newEndpoint({ tenant, name: branch }) {
  const roles = [
    ["replica", "A replica, which follows the branch"],
    ["reader", "A reader, which stays at one point"],
    ["primary", "The primary, which takes writes"],
  ];
  const hint = "Give an LSN, a time with its zone, or one like 10m ago.";
  const tried = new Set();
  openDialog({
    title: `New endpoint on ${branch}`,
    body: ({ role }) => [
      field("Name", "name", { required: true }),
      choice("Role", "role", roles),
      role === "reader" && field("Point", "at", { required: true, value: "now", hint }),
    ],
    submit: "Start",
    run: async ({ name, role, at }) => {
      if (!tried.has(name))
        await refuseTakenName(path`v1/tenants/${tenant}/endpoints`, "endpoint", name);
      tried.add(name);
      await call("POST", `${urlOf({ tenant, name })}/start`, { branch, role, at });
      return `Endpoint ${name} is running.`;
    },
  });
}

/** @param {any} branch */
export function keepReplicas({ tenant, name, replicas }) {
  const range = { type: "number", min: 0, max: REPLICAS_MAX, required: true };
  const hint = "Replicas that were started by name count too, but are never removed.";
  const loadHint =
    "This is the number of sessions at work on each replica, on average. The default is 2.";
  openDialog({
    title: `Replicas of ${name}`,
    body: (values) => {
      const follows = "count" in values ? values.follows : replicas.max;
      return [
        field(follows ? "At least" : "Replicas to keep", "count", {
          ...range,
          value: replicas.count,
          hint,
        }),
        checkbox("Add and remove replicas as the load changes", "follows", Boolean(replicas.max)),
        Boolean(follows) && [
          field("At most", "max", { ...range, value: replicas.max }),
          field("Target load", "load", {
            type: "number",
            min: 0.1,
            step: "any",
            value: replicas.target_load,
            hint: loadHint,
          }),
        ],
      ];
    },
    submit: "Apply",
    run: async (values) => {
      const [count, max, target_load] = [values.count, values.max, values.load].map((it) =>
        it ? Number(it) : undefined,
      );
      const wanted = { count, max, target_load, settings: replicas.settings };
      await call("PUT", path`v1/tenants/${tenant}/branches/${name}/replicas`, wanted);
      return `Branch ${name} keeps ${max ? "at least " : ""}${counted(count, "replica")}.`;
    },
  });
}

/**
 * @param {any} endpoint
 * @param {any[]} endpoints All of its branch
 */
export function startEndpoint(endpoint, endpoints) {
  const { name, role } = endpoint;
  const successor =
    role === "primary" && endpoints.find((it) => it.role === role && it.state !== "stopped");
  const text = successor
    ? `The primary is now ${successor.name}, so ${name} comes back as a replica.`
    : `It starts as a ${role}, with the settings that it had.`;
  openDialog({
    title: `Start ${name}`,
    body: () => h("p", text),
    submit: "Start",
    run: async () => {
      await call("POST", `${urlOf(endpoint)}/start`, successor ? { role: "replica" } : {});
      return `Endpoint ${name} is running.`;
    },
  });
}

/**
 * @param {any} endpoint
 * @returns {string} What else follows when it stops
 */
function aftermath({ role, state, managed }) {
  if (role === "primary" && state !== "stopped")
    return " The branch takes no writes until a primary is started.";
  return managed ? " Flint replaces it, unless you lower the number of replicas." : "";
}

/** @param {any} endpoint */
export function stopEndpoint(endpoint) {
  const text = `Its sessions end, and it keeps its URL and its settings.${aftermath(endpoint)}`;
  confirmFirst(`Stop ${endpoint.name}?`, text, "Stop", async () => {
    await call("POST", `${urlOf(endpoint)}/stop`);
    return `Endpoint ${endpoint.name} has stopped.`;
  });
}

/** @param {any} endpoint */
export function promote(endpoint) {
  const text =
    "The branch's primary stops, which ends its sessions, and this replica takes its place. " +
    "If the tenant follows a primary outside Flint, that one is closed for writes.";
  confirmFirst(`Promote ${endpoint.name}?`, text, "Promote", async () => {
    await call("POST", `${urlOf(endpoint)}/promote`);
    return `Endpoint ${endpoint.name} is the primary.`;
  });
}

/** @param {any} endpoint */
export function deleteEndpoint(endpoint) {
  const text = `It stops, and its log is removed. The branch keeps the data.${aftermath(endpoint)}`;
  confirmFirst(`Delete ${endpoint.name}?`, text, "Delete", async () => {
    await call("DELETE", urlOf(endpoint));
    return `Endpoint ${endpoint.name} is deleted.`;
  });
}
