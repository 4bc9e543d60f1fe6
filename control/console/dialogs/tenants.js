// Making, changing and deleting tenants.

import { tenantLink } from "../address.js";
import { call, path, refuseTakenName } from "../api.js";
import { checkbox, field, openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { duration, parseDuration, parseNumber, parseSize, size } from "../format.js";
import { startFirstPrimary } from "./endpoints.js";

/**
 * @typedef {object} Figure
 * @property {string} label
 * @property {string} key Its name in the API
 * @property {(value: number) => string} format
 * @property {(text: string) => number} parse
 * @property {string} [unset] What null means. Without this, a value is required.
 * @property {string} [hint]
 */

const SIZE = { format: size, parse: parseSize };
const DURATION = { format: duration, parse: parseDuration };
const NUMBER = { format: String, parse: parseNumber };

/** @type {Figure[]} */
export const RETENTION = [
  {
    label: "History",
    key: "history_seconds",
    ...DURATION,
    hint: "A restore can go this far back. If you shorten it, older history is lost for good.",
  },
  {
    label: "Replica lease",
    key: "replica_lease_seconds",
    ...DURATION,
    hint: "This much more is kept for a replica that is behind.",
  },
];

/** @type {Figure[]} */
export const LIMITS = [
  { label: "Storage", key: "storage_bytes", ...SIZE, unset: "no limit" },
  { label: "Cores on each host", key: "cpu_cores", ...NUMBER, unset: "no limit" },
  { label: "Memory on each host", key: "memory_bytes", ...SIZE, unset: "no limit" },
  { label: "Disk on each host", key: "disk_bytes", ...SIZE, unset: "no limit" },
  { label: "Branches", key: "branches", ...NUMBER, unset: "1000 by default" },
  { label: "Endpoints", key: "endpoints", ...NUMBER, unset: "100 by default" },
  { label: "Shortest history", key: "history_min_seconds", ...DURATION, unset: "no limit" },
  { label: "Longest history", key: "history_max_seconds", ...DURATION, unset: "7d by default" },
  { label: "WAL that a slot holds", key: "slot_wal_bytes", ...SIZE, unset: "32 GB by default" },
  { label: "Copies on page servers", key: "copies", ...NUMBER, unset: "the controller's default" },
];

export function newTenant() {
  const tried = new Set();
  openDialog({
    title: "New tenant",
    body: () => [
      h("p", "A tenant is an empty Postgres cluster with the branch main."),
      field("Name", "name", { required: true }),
      checkbox("Start a primary", "starts", true),
    ],
    submit: "Create tenant",
    run: async ({ name, starts }) => {
      if (!tried.has(name)) await refuseTakenName("v1/tenants", "tenant", name);
      tried.add(name);
      await call("PUT", path`v1/tenants/${name}`);
      if (starts) await startFirstPrimary({ tenant: name, name: "main" });
      location.assign(tenantLink(name));
      return `Tenant ${name} is ready.`;
    },
  });
}

/** @param {any} tenant */
export function changeRetention(tenant) {
  changeFigures(`Retention of ${tenant.name}`, RETENTION, tenant, (changes) =>
    call("PATCH", path`v1/tenants/${tenant.name}`, changes),
  );
}

/** @param {any} tenant */
export function changeLimits(tenant) {
  changeFigures(`Limits of ${tenant.name}`, LIMITS, tenant.limits, (limits) =>
    call("PATCH", path`v1/tenants/${tenant.name}`, { limits }),
  );
}

/**
 * Only the fields that were edited are sent, because the others show rounded values.
 * @param {string} title
 * @param {Figure[]} figures
 * @param {Record<string, ?number>} old
 * @param {(changes: Record<string, ?number>) => Promise<any>} send
 */
function changeFigures(title, figures, old, send) {
  const shown = ({ key, format }) => (old[key] === null ? "" : format(old[key]));
  const input = (it) =>
    field(it.label, it.key, {
      value: shown(it),
      placeholder: it.unset,
      required: !it.unset,
      hint: it.hint,
    });
  openDialog({
    title,
    body: () => h("div.pairs", figures.map(input)),
    submit: "Apply",
    run: async (values) => {
      const edited = figures.filter((it) => values[it.key] !== shown(it));
      await send(
        Object.fromEntries(
          edited.map(({ key, parse }) => [key, values[key] ? parse(values[key]) : null]),
        ),
      );
      return "The change is applied.";
    },
  });
}

/** @param {string} name */
export function deleteTenant(name) {
  openDialog({
    title: `Delete tenant ${name}?`,
    body: () => [
      h("p", "Its endpoints stop, and its URLs and tokens stop working at once."),
      h(
        "p",
        "Its data is removed after a day, unless the controller is set to another time. Until then, ",
        h("code", `flint tenant undelete ${name}`),
        " brings it all back.",
      ),
      field(`Type ${name} to confirm`, "name", { required: true }),
    ],
    submit: "Delete tenant",
    isDestructive: true,
    run: async (values) => {
      if (values.name !== name) throw new Error("that is not the tenant's name");
      await call("DELETE", path`v1/tenants/${name}`);
      location.replace("#/");
      return `Tenant ${name} is deleted.`;
    },
  });
}
