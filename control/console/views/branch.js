// A branch: how to connect, its load, its endpoints, and who holds back vacuum and history.

import { branchLink, tenantLink } from "../address.js";
import { path } from "../api.js";
import { newBranch, reset, restore, undo } from "../dialogs/branches.js";
import { h } from "../dom.js";
import { counted } from "../format.js";
import { watch } from "../live.js";
import { may } from "../session.js";
import { button, card, facts, heading, lifetime, loaded, table, tabs, time } from "../widgets.js";
import { connectCard } from "./connect.js";
import { endpointsCard } from "./endpoints.js";
import { eventsCard } from "./events.js";
import { loadCard } from "./load.js";
import { logsCard } from "./logs.js";
import { branchSettings } from "./settings.js";

/** @typedef {import("../dom.js").Content} Content */

const ROLES = ["primary", "replica", "reader"];
const KEPT_BY = {
  branch: "The state at which it begins",
  reader: "The state that it reads",
  replica: "All that it has yet to replay",
  slot: "All that its consumer has yet to confirm",
  pageserver: "The WAL since its last upload",
  request: "All history, until the export or the start ends",
};

/**
 * @param {string} tenant
 * @param {string} name
 * @param {string} [tab]
 * @returns {Content}
 */
export function branchView(tenant, name, tab = "overview") {
  const link = branchLink(tenant, name);
  const answer = watch(path`v1/tenants/${tenant}/branches/${name}`, 5);
  const status = watch(path`v1/tenants/${tenant}/status`);
  const branch = answer.data && { ...answer.data, tenant };
  const content = (data) => {
    const endpoints = data.endpoints.filter((it) => it.branch === name);
    endpoints.sort((a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role));
    return { overview, events, logs: logsCard, settings: branchSettings }[tab](branch, endpoints);
  };
  return [
    heading({
      title: name,
      trail: [...(may().seeFleet ? [["Fleet", "#/"]] : []), [tenant, tenantLink(tenant)]],
      note: branch && [origin(branch), " ", lifetime(branch)],
      actions: branch &&
        may().change && [
          branch.is_backup && button("Undo the restore", () => undo(branch)),
          branch.parent &&
            !branch.is_backup &&
            !branch.protected &&
            button("Reset to parent", () => reset(branch)),
          button("Restore", () => restore(branch)),
          button("New branch", () => newBranch(tenant, name), { class: "primary" }),
        ],
    }),
    tabs("Branch", [
      ["Overview", link],
      may().change && ["Logs", `${link}/logs`],
      ["Events", `${link}/events`],
      ["Settings", `${link}/settings`],
    ]),
    h(
      "div.stack",
      { key: link + tab },
      loaded(answer, () => loaded(status, content)),
    ),
  ];
}

/**
 * @param {any} branch
 * @returns {Content}
 */
function origin({ tenant, parent, origin, restored_at: restored, is_backup: isBackup }) {
  const at = [time(origin.time), ", at ", h("code", origin.lsn)];
  if (!parent) return ["The tenant's first branch, ", restored ? "restored to " : "begun ", at];
  const from = may().seeTenant ? h("a", { href: branchLink(tenant, parent) }, parent) : parent;
  if (isBackup) return ["The state of ", from, " before a restore or a reset"];
  return ["A branch of ", from, restored ? ", restored to " : " as of ", at];
}

/**
 * @param {any} branch
 * @param {any[]} endpoints
 * @returns {Content}
 */
function overview(branch, endpoints) {
  return [
    connectCard(branch, endpoints),
    loadCard(endpoints),
    endpointsCard(branch, endpoints),
    holdsCard(branch, endpoints),
  ];
}

/**
 * @param {any} branch
 * @returns {Content}
 */
function events({ tenant, name }) {
  return eventsCard(path`v1/tenants/${tenant}/events`, name);
}

/**
 * @param {any} branch
 * @param {any[]} endpoints
 * @returns {Content}
 */
function holdsCard({ history_start: start, held_by: holds }, endpoints) {
  const hold = endpoints.find((it) => it.vacuum_held_by?.transactions > 0)?.vacuum_held_by;
  const vacuum = hold
    ? [
        "Held back by ",
        h("strong", hold.standby),
        `, whose oldest snapshot is ${counted(hold.transactions, "transaction")} old.`,
      ]
    : "No replica or standby holds it back.";
  const columns = [
    ["History is held back by", (it) => [it.kind, " ", h("strong", it.name)]],
    ["At", (it) => h("code", it.lsn)],
    ["It keeps", (it) => KEPT_BY[it.kind], "prose"],
  ];
  const history = ["It begins ", time(start.time), ", at ", h("code", start.lsn), ". "];
  return card(
    "Vacuum and history",
    null,
    facts([
      ["Vacuum", vacuum],
      ["History", [history, holds.length === 0 && "Nothing keeps more than the tenant's window."]],
    ]),
    holds.length > 0 && table(holds, columns, "", (it) => `${it.kind} ${it.name}`),
  );
}
