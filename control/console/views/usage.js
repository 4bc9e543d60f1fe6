// What a tenant uses, against its limits.

import { h } from "../dom.js";
import { counted, duration, number, size } from "../format.js";
import { tile } from "../widgets.js";

/** @typedef {import("../dom.js").Content} Content */

/** The limits that hold where an admin has set none. */
const BRANCHES_DEFAULT = 1000;
const ENDPOINTS_DEFAULT = 100;

/**
 * @param {any} usage
 * @param {number} branches
 * @param {number} endpoints
 * @returns {Content}
 */
export function usageTiles(usage, branches, endpoints) {
  const { limits } = usage;
  const cores = limits.cpu_cores ? `${counted(limits.cpu_cores, "core")} on each host` : "no limit";
  return h(
    "section.tiles",
    { "aria-label": "Usage" },
    gauge("Storage", usage.counted_bytes, limits.storage_bytes, size),
    gauge("Memory", usage.memory_bytes, limits.memory_bytes, size, " on each host"),
    gauge("Local disk", usage.disk_bytes, limits.disk_bytes, size, " on each host"),
    gauge("Branches", branches, limits.branches ?? BRANCHES_DEFAULT, number),
    gauge("Endpoints", endpoints, limits.endpoints ?? ENDPOINTS_DEFAULT, number),
    tile("CPU time", duration(usage.cpu_seconds), h("small", cores)),
  );
}

/**
 * @param {string} label
 * @param {number} value
 * @param {?number} max
 * @param {(value: number) => string} format
 * @param {string} [suffix]
 * @returns {Content}
 */
function gauge(label, value, max, format, suffix = "") {
  if (max === null) return tile(label, format(value), h("small", "no limit"));
  const share = max > 0 ? value / max : 1;
  const meter = h("meter", { "aria-label": label, low: 0.8, high: 0.95, optimum: 0, value: share });
  return tile(label, format(value), h("small", `of ${format(max)}${suffix}`), meter);
}
