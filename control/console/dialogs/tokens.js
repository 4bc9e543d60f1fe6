// Making and deleting tokens.

import { call, path, refuseTakenName } from "../api.js";
import { checkbox, choice, confirmFirst, field, openDialog } from "../dialog.js";
import { h } from "../dom.js";
import { switchSession, watchList } from "../live.js";
import { secret } from "../secret.js";
import { describeScope, session } from "../session.js";

/** @typedef {{name: string, tenant?: ?string, branches?: string, read_only?: boolean}} Token */

export function newToken() {
  const tenants = () => watchList("v1/tenants", 15).data?.map((it) => it.name) ?? [];
  const hint =
    "A pattern such as ci-* narrows the token to those branches. It can still branch from any other, and so read it.";
  openDialog({
    title: "New token",
    body: ({ scope }) => [
      field("Name", "name", { required: true }),
      choice("Scope", "scope", [
        ["tenant", "One tenant"],
        ["admin", "Admin of the whole fleet"],
      ]),
      scope !== "admin" && [
        field("Tenant", "tenant", { required: true, pattern: ".*\\S.*", suggestions: tenants() }),
        field("Branches", "branches", { placeholder: "all", hint }),
      ],
      checkbox("Read-only, without passwords or logs", "read_only"),
    ],
    submit: "Create token",
    run: async ({ name, tenant, branches, read_only }) => {
      await refuseTakenName("v1/tokens", "token", name);
      return issue({
        name,
        tenant,
        branches: branches || undefined,
        read_only: Boolean(read_only),
      });
    },
  });
}

/** @param {Token} token */
export function replaceSecret(token) {
  const text = "The old secret stops working at once.";
  confirmFirst(`Replace the secret of ${token.name}?`, text, "Replace secret", () => issue(token));
}

/** @param {Token} token */
export function deleteToken({ name }) {
  const text = "It stops working at once. The passwords that it has shown stay valid.";
  confirmFirst(`Delete token ${name}?`, text, "Delete", async () => {
    await call("DELETE", path`v1/tokens/${name}`);
    return `Token ${name} is deleted.`;
  });
}

/**
 * @param {Token} token
 * @returns {Promise<import("../dialog.js").Dialog>}
 */
async function issue({ name, ...scope }) {
  const token = await call("PUT", path`v1/tokens/${name}`, scope);
  // With its old secret this tab would be signed out, before the new one could be copied.
  if (name === session.caller.name) switchSession({ ...session, token: token.secret });
  return {
    title: `Token ${name} is ready`,
    isWide: true,
    body: () => [
      h(
        "p",
        `Its scope is ${describeScope(token)}. Copy the secret now, because it cannot be shown again.`,
      ),
      secret("Secret", token.secret, { isAllSecret: true }),
    ],
  };
}
