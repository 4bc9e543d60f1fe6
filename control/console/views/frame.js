// What surrounds every view: the navigation, the colour scheme, and the banner of an outage.

import { address } from "../address.js";
import { h } from "../dom.js";
import { TIME_ZONE } from "../format.js";
import { outage, render, switchSession } from "../live.js";
import { describeScope, session } from "../session.js";
import { button, select, time } from "../widgets.js";

const SCHEMES = [
  ["light dark", "System"],
  ["light", "Light"],
  ["dark", "Dark"],
];

// The charts take their colours when they are drawn.
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => render(true));

/**
 * @param {import("../dom.js").Content} main
 * @returns {import("../dom.js").Content}
 */
export function frame(main) {
  const { caller } = session;
  const signOut = () => {
    history.pushState(null, "", "#/");
    switchSession({});
  };
  const down = outage();
  return [
    button("Skip to the content", () => document.querySelector("h1").focus(), { class: "skip" }),
    h(
      "header.bar",
      h("a.brand", { href: "#/" }, h("img", { src: "console/icon.svg", alt: "" }), "Flint"),
      h("nav", { "aria-label": "Console" }, sections(caller)),
      h(
        "div.actions",
        caller && h("span.quiet", caller.name && `${caller.name}: `, describeScope(caller)),
        schemeChoice(),
        caller && button("Sign out", signOut),
      ),
    ),
    down &&
      h(
        "p.outage",
        { role: "alert" },
        h("strong", "The controller does not answer. "),
        down.lastAnswerAt && [
          "What you see is from ",
          time(down.lastAnswerAt.toISOString()),
          " or earlier. ",
        ],
        "The console keeps trying.",
      ),
    h("main", main),
    h(
      "footer.credits",
      `Times are in ${TIME_ZONE}. Charts are drawn by Chart.js, under `,
      h("a", { href: "console/libraries/chart.js.copyright" }, "its licence"),
      ".",
    ),
  ];
}

/**
 * @param {import("../session.js").Caller} [caller]
 * @returns {import("../dom.js").Content}
 */
function sections(caller) {
  const isAdmin = caller && !caller.tenant;
  const home = caller ? (isAdmin ? "Fleet" : "Tenant") : "Sign in";
  const others = [
    ...(isAdmin
      ? [
          ["Events", "/events"],
          ["Tokens", "/tokens"],
        ]
      : []),
    ["API", "/api"],
  ];
  const here = others.find(([, place]) => address().place.startsWith(place))?.[1] ?? "/";
  return [[home, "/"], ...others].map(([label, place]) =>
    h("a", { key: place, href: `#${place}`, "aria-current": place === here && "true" }, label),
  );
}

/** @returns {import("../dom.js").Content} */
function schemeChoice() {
  const scheme = localStorage.getItem("scheme") ?? SCHEMES[0][0];
  document.documentElement.style.colorScheme = scheme;
  const onchange = ({ target }) => {
    localStorage.setItem("scheme", target.value);
    render();
  };
  return select({ "aria-label": "Colour scheme", onchange }, SCHEMES, scheme);
}
