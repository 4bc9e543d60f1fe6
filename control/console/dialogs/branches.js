// Making a branch, and restoring or resetting one.

import { branchLink } from "../address.js";
import { call, path, refuseTakenName } from "../api.js";
import { checkbox, choice, closeDialog, field, openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { localTime, TIME_ZONE } from "../format.js";
import { watchList } from "../live.js";
import { session } from "../session.js";
import { urlRow, watchUrls } from "../views/connect.js";
import { time } from "../widgets.js";
import { startFirstPrimary } from "./endpoints.js";

/** @typedef {import("../dom.js").Content} Content */

/**
 * @param {string} tenant
 * @param {string} parent
 */
export function newBranch(tenant, parent) {
  const make = branchMaker(tenant);
  const names = () => watchList(path`v1/tenants/${tenant}/branches`, 5).data?.map((it) => it.name);
  openDialog({
    title: "New branch",
    body: () => [
      h("p", "A branch begins with all that its parent has now, and copies nothing."),
      nameField("Name"),
      field("Parent", "from", { value: parent, required: true, suggestions: names() ?? [] }),
      checkbox("Start a primary on it", "starts", true),
    ],
    submit: "Create branch",
    run: ({ name, from, starts }) => make(name, { from }, Boolean(starts)),
  });
}

const IN_PLACE =
  "Its sessions end, and its URLs, settings and endpoints stay. Its present state is kept as a backup branch.";

/** @param {any} branch */
export function restore(branch) {
  const [make, now] = [branchMaker(branch.tenant), localTime(Date.now())];
  const suggested = `${branch.name.slice(0, 44)}-restored-${now.slice(11).replaceAll(":", "")}`;
  const inPlace = restorer(branch, "restore");
  openDialog({
    title: `Restore ${branch.name}`,
    body: (values) => [
      choice("Restore into", "into", [
        ["place", "This branch"],
        ["new", "A new branch"],
      ]),
      h(
        "p",
        values.into === "new"
          ? `This makes a new branch with the data as it was, and starts a primary on it. It does not change ${branch.name}.`
          : `This takes ${branch.name} back to the data as it was. ${IN_PLACE}`,
      ),
      pointFields(branch, values, now),
      values.into === "new" && nameField("Name of the new branch", suggested),
    ],
    submit: "Restore",
    run: (values) =>
      values.into === "new"
        ? make(values.name, { from: branch.name, at: pointOf(values) }, true)
        : inPlace({ at: pointOf(values) }),
  });
}

/** @param {any} branch */
export function reset(branch) {
  const inPlace = restorer(branch, "reset");
  openDialog({
    title: `Reset ${branch.name}?`,
    body: () => h("p", `It gets all that ${branch.parent} has now. ${IN_PLACE}`),
    submit: "Reset",
    isDestructive: true,
    run: () => inPlace({}),
  });
}

/** @param {any} backup */
export function undo({ tenant, name, parent }) {
  const inPlace = restorer({ tenant, name: parent }, "restore");
  openDialog({
    title: `Restore ${parent} from this backup?`,
    body: () => h("p", `${parent} gets all that ${name} has. ${IN_PLACE}`),
    submit: "Restore",
    isDestructive: true,
    run: () => inPlace({ from: name }),
  });
}

/**
 * If the answer is lost, submitting the same form again does not restore the branch twice.
 * @param {{tenant: string, name: string}} branch
 * @param {"restore" | "reset"} action
 * @returns {(request: object) => Promise<import("../dialog.js").Dialog>}
 */
function restorer({ tenant, name }, action) {
  const ids = new Map();
  return async (request) => {
    const key = JSON.stringify(request);
    if (!ids.has(key)) ids.set(key, crypto.getRandomValues(new Uint32Array(4)).join("-"));
    const url = path`v1/tenants/${tenant}/branches/${name}/${action}`;
    const answer = await call("POST", url, { ...request, request_id: ids.get(key) });
    const { origin, backup } = answer;
    const disabled = answer.disabled_subscriptions.join(", ");
    const link = backup && { href: branchLink(tenant, backup.name), onclick: closeDialog };
    return {
      title: `Branch ${name} is ${action === "reset" ? "reset" : "restored"}`,
      body: () => [
        h("p", "It has the data as of ", time(origin.time), ", at ", h("code", origin.lsn), "."),
        link &&
          h(
            "p",
            "Its earlier state is in ",
            h("a", link, backup.name),
            ", where you can undo this.",
          ),
        disabled && h("p.notice.warn", `These subscriptions are now disabled: ${disabled}.`),
      ],
    };
  };
}

/**
 * The fields that choose a point in a branch's history. `pointOf` reads them.
 * @param {any} branch
 * @param {import("../dialog.js").Values} values
 * @param {string} now
 * @returns {Content}
 */
function pointFields({ history_start: start, restored_at: restored }, values, now) {
  const hint = ["The history begins ", time(start.time), ", at ", h("code", start.lsn), "."];
  if (restored) hint.push(" A time before its last restore needs the backup that has it.");
  return [
    choice("Go back to", "by", [
      ["time", "A time"],
      ["lsn", "An LSN"],
    ]),
    values.by === "lsn"
      ? field("LSN", "lsn", { required: true, placeholder: start.lsn, hint })
      : field(`Time (${TIME_ZONE})`, "time", {
          type: "datetime-local",
          step: 1,
          required: true,
          value: now.replace(" ", "T"),
          hint,
        }),
  ];
}

/**
 * @param {import("../dialog.js").Values} values
 * @returns {string} The point as the API takes it
 */
function pointOf({ by, lsn, time }) {
  return by === "lsn" ? lsn : new Date(time).toISOString();
}

/**
 * @param {string} label
 * @param {string} [value]
 * @returns {Content}
 */
function nameField(label, value) {
  const pattern = session.caller.branches;
  return field(label, "name", {
    required: true,
    value,
    hint: pattern && `Your token is for names that match ${pattern}.`,
  });
}

/**
 * If the branch was made and its primary did not start, submitting the form again goes on from there.
 * @param {string} tenant
 * @returns {(name: string, request: object, starts: boolean) => Promise<import("../dialog.js").Dialog>}
 */
function branchMaker(tenant) {
  const tried = new Set();
  return async (name, request, starts) => {
    if (!tried.has(name))
      await refuseTakenName(path`v1/tenants/${tenant}/branches`, "branch", name);
    tried.add(name);
    const branch = {
      ...(await call("PUT", path`v1/tenants/${tenant}/branches/${name}`, request)),
      tenant,
    };
    const primary =
      starts &&
      (await startFirstPrimary(branch).catch((error) => {
        throw new Error(`the branch was made, but its primary did not start: ${error.message}`);
      }));
    const disabled = primary.disabled_subscriptions?.join(", ");
    return {
      title: `Branch ${name} is ready`,
      isWide: true,
      body: () => [
        h(
          "p",
          `It has the data of ${branch.parent} as of `,
          time(branch.origin.time),
          ", at ",
          h("code", branch.origin.lsn),
          ".",
        ),
        primary && urlRow("Writes", watchUrls(branch), "write"),
        disabled &&
          h("p.notice.warn", `These subscriptions of its parent are disabled on it: ${disabled}.`),
        h("p", h("a", { href: branchLink(tenant, name), onclick: closeDialog }, `Open ${name}`)),
      ],
    };
  };
}
