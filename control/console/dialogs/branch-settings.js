// Changing a branch's settings, and deleting the branch.

import { tenantLink } from "../address.js";
import { call, list, path } from "../api.js";
import { checkbox, confirmFirst, field, openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { duration, parseDuration } from "../format.js";

const RESTARTS =
  "If Postgres cannot change it while it runs, the branch's endpoints restart, which ends their sessions.";

/**
 * @param {{tenant: string, name: string}} branch
 * @param {object} changes
 * @returns {Promise<any>}
 */
function change({ tenant, name }, changes) {
  return call("PATCH", path`v1/tenants/${tenant}/branches/${name}`, changes);
}

/**
 * @param {any} branch
 * @param {string} [setting] Without one, the form asks for it
 */
export function changeSetting(branch, setting) {
  openDialog({
    title: setting ? `Change ${setting}` : "Add a setting",
    body: () => [
      !setting && field("Setting", "name", { required: true, placeholder: "work_mem" }),
      field("Value", "value", { value: setting && branch.settings[setting], hint: RESTARTS }),
    ],
    submit: "Apply",
    run: async ({ name = setting, value }) => {
      await change(branch, { settings: { [name]: value } });
      return `The setting ${name} is applied.`;
    },
  });
}

/**
 * @param {any} branch
 * @param {string} setting
 */
export function resetSetting(branch, setting) {
  confirmFirst(
    `Reset ${setting}?`,
    `It goes back to its default. ${RESTARTS}`,
    "Reset",
    async () => {
      await change(branch, { settings: { [setting]: null } });
      return `The setting ${setting} has its default.`;
    },
  );
}

/** @param {any} branch */
export function changeSuspension(branch) {
  const seconds = branch.suspend_after_seconds;
  const hint = "Give a duration such as 5m or 1h, or leave this empty for never.";
  openDialog({
    title: "Scale to zero",
    body: () =>
      field("Suspend after being idle for", "idle", { value: seconds && duration(seconds), hint }),
    submit: "Apply",
    run: async ({ idle }) => {
      await change(branch, { suspend_after_seconds: idle ? parseDuration(idle) : null });
      return "The change is applied.";
    },
  });
}

/** @param {any} branch */
export function changeLifetime(branch) {
  const hint = "Give a duration such as 7d or a time with its zone, or leave this empty for never.";
  const before = branch.expires_at ?? "";
  openDialog({
    title: "Protection and expiry",
    body: () => [
      checkbox("Protect it against deletion and reset", "protects", branch.protected),
      branch.parent &&
        field("Delete it with its endpoints after", "expires", { value: before, hint }),
    ],
    submit: "Apply",
    run: async ({ protects, expires = before }) => {
      const expiry = expires === before ? {} : { expires: expires || null };
      await change(branch, { protected: Boolean(protects), ...expiry });
      return "The change is applied.";
    },
  });
}

/** @param {any} branch */
export function deleteBranch({ tenant, name, replicas }) {
  const url = path`v1/tenants/${tenant}`;
  openDialog({
    title: `Delete branch ${name}?`,
    body: () => [
      h(
        "p",
        "Its endpoints are stopped and deleted, and all that was written on it is lost for good.",
      ),
      field(`Type ${name} to confirm`, "name", { required: true }),
    ],
    submit: "Delete branch",
    isDestructive: true,
    run: async (values) => {
      if (values.name !== name) throw new Error("that is not the branch's name");
      // The controller would refuse the branch for this, but only after its endpoints were gone.
      const all = await list(`${url}/branches`);
      if (all.some((it) => it.name === name && it.protected))
        throw new Error(`branch "${name}" is protected`);
      const child = all.find((it) => it.parent === name && !it.is_backup);
      if (child)
        throw new Error(
          `branch "${name}" has branches, such as "${child.name}"; delete them first`,
        );
      if (replicas.count || replicas.max)
        await call("PUT", url + path`/branches/${name}/replicas`, { count: 0 });
      for (const endpoint of await list(`${url}/endpoints`)) {
        if (endpoint.branch === name) await call("DELETE", url + path`/endpoints/${endpoint.name}`);
      }
      await call("DELETE", url + path`/branches/${name}`);
      location.replace(tenantLink(tenant));
      return `Branch ${name} is deleted.`;
    },
  });
}
