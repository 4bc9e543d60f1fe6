// The settings of a tenant, and those of a branch.

import { path } from "../api.js";
import {
  changeLifetime,
  changeSetting,
  changeSuspension,
  deleteBranch,
  resetSetting,
} from "../dialogs/branch-settings.js";
import {
  changeLimits,
  changeRetention,
  deleteTenant,
  LIMITS,
  RETENTION,
} from "../dialogs/tenants.js";
import { h } from "../dom.js";
import { duration } from "../format.js";
import { watch } from "../live.js";
import { may } from "../session.js";
import { button, card, facts, loaded, table, time } from "../widgets.js";

/** @typedef {import("../dom.js").Content} Content */

/**
 * @param {string} name
 * @returns {Content}
 */
export function tenantSettings(name) {
  const values = (fields, object) =>
    facts(
      fields.map(({ label, key, format, unset }) => [
        label,
        object[key] === null ? h("span.quiet", unset) : format(object[key]),
      ]),
    );
  const any = (key) => (rule) => rule[key] ?? h("span.quiet", "any");
  const ruleColumns = [
    ["Database", any("database")],
    ["Role", any("user")],
    ["Address", any("address")],
    ["TLS", (rule) => ({ true: "with", false: "without" })[rule.tls] ?? any("tls")(rule)],
    ["A login is", (rule) => (rule.reject ? "refused" : "asked for its password")],
  ];
  return loaded(watch(path`v1/tenants/${name}`, 10), (tenant) => [
    card(
      "Retention",
      may().changeTenant && button("Change", () => changeRetention(tenant), { of: "retention" }),
      values(RETENTION, tenant),
    ),
    card(
      "Limits",
      may().changeFleet && button("Change", () => changeLimits(tenant), { of: "limits" }),
      values(LIMITS, tenant.limits),
    ),
    card(
      "Host rules",
      null,
      table(
        tenant.host_rules,
        ruleColumns,
        "There are no rules, so every login is asked for its password.",
        (rule) => tenant.host_rules.indexOf(rule),
      ),
    ),
    may().changeFleet &&
      card(
        "Delete this tenant",
        button("Delete tenant", () => deleteTenant(name), { class: "danger" }),
        h("p.quiet", "This deletes its endpoints, its tokens and all its data."),
      ),
  ]);
}

/**
 * @param {any} branch
 * @returns {Content}
 */
export function branchSettings(branch) {
  const { change } = may();
  const rows = Object.entries(branch.settings).map(([name, value]) => ({ name, value }));
  const actions = ({ name }) =>
    h(
      "div.actions",
      button("Change", () => changeSetting(branch, name), { of: name }),
      button("Reset", () => resetSetting(branch, name), { of: name }),
    );
  const columns = [
    ["Setting", (it) => h("code", it.name)],
    ["Value", (it) => h("code", it.value), "prose"],
    change && ["", actions],
  ];
  const idle = branch.suspend_after_seconds;
  return [
    card(
      "Postgres settings",
      change && button("Add a setting", () => changeSetting(branch)),
      table(rows, columns, "Every setting has its default."),
    ),
    card(
      "Scale to zero",
      change && button("Change", () => changeSuspension(branch), { of: "scale to zero" }),
      h(
        "p",
        idle
          ? `The branch is suspended after ${duration(idle)} without a statement, and the next connection wakes it.`
          : "The branch is never suspended.",
      ),
    ),
    card(
      "Protection and expiry",
      change && button("Change", () => changeLifetime(branch), { of: "protection and expiry" }),
      h("p", `It is ${branch.protected ? "" : "not "}protected against deletion and reset.`),
      h(
        "p",
        branch.expires_at ? ["It expires ", time(branch.expires_at), "."] : "It does not expire.",
      ),
    ),
    change &&
      branch.parent &&
      !branch.protected &&
      card(
        "Delete this branch",
        button("Delete branch", () => deleteBranch(branch), { class: "danger" }),
        h("p.quiet", "This deletes its endpoints, and all that was written on it."),
      ),
  ];
}
