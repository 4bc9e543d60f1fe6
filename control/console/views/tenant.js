// A tenant: its usage, its branch tree and its events.

import { branchLink, tenantLink } from "../address.js";
import { path } from "../api.js";
import { newBranch } from "../dialogs/branches.js";
import { h } from "../dom.js";
import { size } from "../format.js";
import { problemsIn } from "../health.js";
import { watch, watchList } from "../live.js";
import { may } from "../session.js";
import {
  button,
  card,
  filterBox,
  filtered,
  heading,
  lifetime,
  loaded,
  paged,
  table,
  tabs,
  time,
} from "../widgets.js";
import { eventsCard, recentEvents } from "./events.js";
import { healthBadge, problemsCard, runningShare } from "./problems.js";
import { tenantSettings } from "./settings.js";
import { usageTiles } from "./usage.js";

/** @typedef {import("../dom.js").Content} Content */

/** Each request for usage makes the controller measure. */
const USAGE_SECONDS = 30;
const INDENTS_MAX = 8;

/**
 * @param {string} tenant
 * @param {string} [tab]
 * @returns {Content}
 */
export function tenantView(tenant, tab) {
  const [link, url] = [tenantLink(tenant), path`v1/tenants/${tenant}`];
  const views = {
    events: () => eventsCard(`${url}/events`),
    settings: () => tenantSettings(tenant),
  };
  return [
    heading({
      title: tenant,
      trail: may().seeFleet ? [["Fleet", "#/"]] : [],
      actions:
        may().change && button("New branch", () => newBranch(tenant, "main"), { class: "primary" }),
    }),
    tabs("Tenant", [
      ["Overview", link],
      ["Events", `${link}/events`],
      may().seeTenant && ["Settings", `${link}/settings`],
    ]),
    h("div.stack", { key: link + tab }, tab ? views[tab]() : overview(tenant, url)),
  ];
}

/**
 * @param {string} tenant
 * @param {string} url
 * @returns {Content}
 */
function overview(tenant, url) {
  const branches = watchList(`${url}/branches`, 5);
  const usage = may().seeTenant ? watch(`${url}/usage`, USAGE_SECONDS) : null;
  return loaded(watch(`${url}/status`), (status) => {
    const problems = problemsIn(status, usage?.data?.refusal ? [tenant] : []);
    const tree = (all) => branchTable(tenant, all, status.endpoints, problems, usage?.data);
    return [
      problemsCard(problems),
      usage &&
        loaded(usage, (data) =>
          usageTiles(data, branches.data?.length ?? 0, status.endpoints.length),
        ),
      h(
        "div.columns",
        card("Branches", filterBox("Filter branches"), loaded(branches, tree)),
        recentEvents(`${url}/events`, `${tenantLink(tenant)}/events`),
      ),
    ];
  });
}

/**
 * @param {any[]} branches
 * @returns {any[]} Each parent before its children, with the `guides` to draw before its name
 */
function inTreeOrder(branches) {
  // A token for some branches does not see their parents.
  const names = new Set(branches.map((it) => it.name));
  const children = Map.groupBy(branches, (it) => (names.has(it.parent) ? it.parent : null));
  const below = (parent, stems) =>
    (children.get(parent) ?? []).flatMap((branch, index, all) => {
      if (parent === null) return [{ ...branch, guides: [] }, ...below(branch.name, [])];
      const [twig, stem] = index === all.length - 1 ? ["last", "gap"] : ["twig", "stem"];
      const inner = [...stems, stem].slice(-INDENTS_MAX);
      return [{ ...branch, guides: [...stems, twig] }, ...below(branch.name, inner)];
    });
  return below(null, []);
}

/**
 * @param {string} tenant
 * @param {any[]} branches
 * @param {any[]} endpoints
 * @param {import("../health.js").Problem[]} problems
 * @param {any} [usage]
 * @returns {Content}
 */
function branchTable(tenant, branches, endpoints, problems, usage) {
  const on = (all, branch) => all.filter((it) => it.branch === branch.name);
  const sizeOf = (key) => (branch) => {
    const figures = usage.branches.find((it) => it.name === branch.name);
    return figures ? size(figures[key]) : "–";
  };
  const name = (it) => [
    it.guides.map((guide) => h("i", { class: guide })),
    h(
      "a",
      { href: branchLink(tenant, it.name), title: it.parent && `A branch of ${it.parent}` },
      it.name,
    ),
  ];
  const columns = [
    ["Branch", (it) => h("div", name(it)), "tree"],
    ["Health", (it) => healthBadge(on(problems, it), on(endpoints, it))],
    ["Running", (it) => runningShare(on(endpoints, it))],
    usage && ["Size", sizeOf("logical_bytes"), "number"],
    usage && ["Stored", sizeOf("stored_bytes"), "number"],
    ["Begins at", (it) => time(it.origin.time), "quiet"],
    branches.some(lifetime) && ["Lifetime", lifetime],
  ];
  const rows = inTreeOrder(filtered(branches));
  return paged(rows, (page) => table(page, columns, "No branch matches."));
}
