// An admin's first screen: what is unhealthy, and then the tenants and the services.

import { tenantLink } from "../address.js";
import { call } from "../api.js";
import { newTenant } from "../dialogs/tenants.js";
import { h } from "../dom.js";
import { counted, duration, number } from "../format.js";
import { isDown, problemsIn, rank } from "../health.js";
import { outage, watch, watchList } from "../live.js";
import { may } from "../session.js";
import {
  badge,
  button,
  card,
  filterBox,
  filtered,
  heading,
  loaded,
  paged,
  table,
  tile,
} from "../widgets.js";
import { recentEvents } from "./events.js";
import { healthBadge, problemsCard, runningShare } from "./problems.js";

/** @typedef {import("../dom.js").Content} Content */

const AT_STORAGE_LIMIT = /^flint_tenant_at_storage_limit\{tenant="([^"]+)"\} 1$/gm;

/** @returns {Content} */
export function fleetView() {
  const [status, tenants] = [watch("v1/status"), watchList("v1/tenants", 15)];
  const actions = may().changeFleet && button("New tenant", newTenant, { class: "primary" });
  return [
    heading({ title: "Fleet", actions }),
    loaded(status, (data) => {
      const problems = problemsIn(data, tenantsAtStorageLimit(tenants.data));
      const isWell = problems.length === 0 && !status.error && !outage();
      return [
        isWell && h("p.notice.good", "Every service and endpoint is healthy."),
        problemsCard(problems),
        totals(data, tenants.data),
        h(
          "div.columns",
          h(
            "div.stack",
            card(
              "Tenants",
              filterBox("Filter tenants"),
              loaded(tenants, (all) => tenantTable(all, data.endpoints, problems)),
            ),
            card("Services", null, serviceTable(data.services)),
          ),
          recentEvents("v1/events", "#/events"),
        ),
      ];
    }),
  ];
}

/**
 * The status does not say whose writes are refused. The metrics do, without measuring anything.
 * @param {any[]} [tenants]
 * @returns {string[]}
 */
function tenantsAtStorageLimit(tenants) {
  if (!tenants?.some((it) => it.limits.storage_bytes)) return [];
  const load = async (url) => [...(await call("GET", url)).matchAll(AT_STORAGE_LIMIT)];
  return watch("metrics", 15, load).data?.map(([, tenant]) => tenant) ?? [];
}

/**
 * @param {{services: any[], endpoints: any[]}} status
 * @param {any[]} [tenants]
 * @returns {Content}
 */
function totals({ services, endpoints }, tenants) {
  const lags = endpoints.filter((it) => it.lag).map((it) => it.lag.seconds);
  const ready = services.filter((it) => it.ready).length;
  return h(
    "div.tiles",
    tile("Tenants", tenants ? number(tenants.length) : "…"),
    tile("Endpoints running", runningShare(endpoints)),
    tile("Services ready", `${ready} of ${services.length}`),
    tile(
      "Longest replica lag",
      lags.length > 0 ? duration(lags.reduce((a, b) => Math.max(a, b))) : "–",
    ),
  );
}

/**
 * @param {any[]} tenants
 * @param {any[]} endpoints
 * @param {import("../health.js").Problem[]} problems
 * @returns {Content}
 */
function tenantTable(tenants, endpoints, problems) {
  const [endpointsOf, problemsOf] = [endpoints, problems].map((all) => {
    const groups = Map.groupBy(all, (it) => it.tenant);
    return (tenant) => groups.get(tenant.name) ?? [];
  });
  const rows = filtered(tenants);
  rows.sort((a, b) => rank(problemsOf(a)) - rank(problemsOf(b)));
  const columns = [
    ["Tenant", (it) => h("a", { href: tenantLink(it.name) }, it.name)],
    ["Health", (it) => healthBadge(problemsOf(it), endpointsOf(it))],
    ["Endpoints running", (it) => runningShare(endpointsOf(it))],
    ["History", (it) => duration(it.history_seconds)],
    ["Page servers", (it) => it.pageservers.join(", "), "quiet"],
  ];
  const none = tenants.length > 0 ? "No tenant matches." : "There are no tenants yet.";
  return paged(rows, (page) => table(page, columns, none));
}

/**
 * @param {any[]} services
 * @returns {Content}
 */
function serviceTable(services) {
  const state = (it) => {
    if (isDown(it)) return badge("bad", it.error ? "not ready" : "down");
    return it.drain ? badge("idle", it.drain) : badge("good", "ready");
  };
  const notes = ({ leads, group, zone, tenants }) => [
    leads && "leads",
    group && `group ${group}`,
    zone && `zone ${zone}`,
    tenants !== null && counted(tenants, "tenant"),
  ];
  const columns = [
    ["Service", (it) => it.name],
    ["State", state],
    ["Address", (it) => h("code", it.address)],
    ["Details", (it) => notes(it).filter(Boolean).join(", "), "quiet"],
  ];
  const rows = services.toSorted((a, b) => isDown(b) - isDown(a));
  return paged(rows, (page) => table(page, columns, "There are no services."), {
    param: "services",
  });
}
