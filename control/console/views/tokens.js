// The API's tokens.

import { deleteToken, newToken, replaceSecret } from "../dialogs/tokens.js";
import { h } from "../dom.js";
import { watchList } from "../live.js";
import { describeScope, may } from "../session.js";
import { button, card, filterBox, filtered, heading, loaded, paged, table } from "../widgets.js";

/** @returns {import("../dom.js").Content} */
export function tokensView() {
  const { changeFleet } = may();
  const actions = (token) =>
    h(
      "div.actions",
      button("Replace secret", () => replaceSecret(token), { of: token.name }),
      button("Delete", () => deleteToken(token), { of: token.name }),
    );
  const columns = [
    ["Token", (it) => h("strong", it.name)],
    ["Scope", describeScope],
    changeFleet && ["", actions],
  ];
  const view = (tokens) => {
    const rows = filtered(tokens, (it) => `${it.name} ${describeScope(it)}`);
    const none = tokens.length > 0 ? "No token matches." : "There are no tokens yet.";
    return paged(rows, (page) => table(page, columns, none));
  };
  return [
    heading({
      title: "Tokens",
      note: "A token opens the API, the flint command and this console. The one in the controller's token file is not listed.",
      actions: changeFleet && button("New token", newToken, { class: "primary" }),
    }),
    card("Tokens", filterBox("Filter tokens"), loaded(watchList("v1/tokens", 15), view)),
  ];
}
