// The console's entry point: which view each address shows, and the keys that work everywhere.

import { address, tenantLink } from "./address.js";
import { closeDialog, dialogView } from "./dialog.js";
import { h } from "./dom.js";
import { render, start } from "./live.js";
import { session } from "./session.js";
import { toastsView } from "./toast.js";
import { branchView } from "./views/branch.js";
import { fleetEventsView } from "./views/events.js";
import { fleetView } from "./views/fleet.js";
import { frame } from "./views/frame.js";
import { referenceView } from "./views/reference.js";
import { signInView } from "./views/sign-in.js";
import { tenantView } from "./views/tenant.js";
import { tokensView } from "./views/tokens.js";
import { empty, failure, heading } from "./widgets.js";

/** A view gets the parts of the address that its pattern captures. */
const ROUTES = [
  [/^\/$/, fleetView],
  [/^\/events$/, fleetEventsView],
  [/^\/tokens$/, tokensView],
  [/^\/tenants\/([^/]+)(?:\/(events|settings))?$/, tenantView],
  [/^\/tenants\/([^/]+)\/branches\/([^/]+)(?:\/(logs|events|settings))?$/, branchView],
  [/^\/api(?:\/([^/]+))?(?:\/([^/]+))?$/, referenceView],
];

/** @returns {import("./dom.js").Content} */
function mainView() {
  if (address().place === "/" && session.caller?.tenant) {
    history.replaceState(null, "", tenantLink(session.caller.tenant));
  }
  const { place } = address();
  const [pattern, view] = ROUTES.find(([it]) => it.test(place)) ?? [];
  if (!view) {
    const home = h("a", { href: "#/" }, "Go to the first screen.");
    return [heading({ title: "Not found" }), empty("The console has no such view. ", home)];
  }
  if (!session.token && view !== referenceView) return signInView();
  try {
    const parts = place.match(pattern).slice(1);
    return h(
      "div.view",
      { key: view.name },
      view(...parts.map((it) => it && decodeURIComponent(it))),
    );
  } catch (error) {
    reportError(error);
    return [heading({ title: "This view cannot be shown" }), failure(error.message)];
  }
}

addEventListener("hashchange", () => {
  closeDialog();
  render();
  // A tab keeps the focus. Any other link is gone, so the new view's heading takes it.
  if (!document.activeElement.closest(".tabs")) document.querySelector("h1")?.focus();
});

addEventListener("keydown", (event) => {
  const filter = document.querySelector("main input[type=search]");
  if (event.key !== "/" || !filter || event.target.closest("input, select, dialog")) return;
  event.preventDefault();
  filter.focus();
});

start(document.getElementById("console"), () => {
  // The frame reports an outage of any answer that is watched, so it comes last.
  const [main, dialog] = [mainView(), session.token && dialogView()];
  return [frame(main), dialog, toastsView()];
});
