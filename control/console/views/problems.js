// The list of what is unhealthy, which is on top of the fleet and of a tenant.

import { h } from "../dom.js";
import { number, sentence } from "../format.js";

import { badge, card, paged } from "../widgets.js";

/** @typedef {import("../health.js").Problem} Problem */

const LABELS = { bad: "failing", warn: "warning" };

/**
 * @param {Problem[]} problems
 * @returns {import("../dom.js").Content}
 */
export function problemsCard(problems) {
  if (problems.length === 0) return null;
  const item = ({ level, subject, text, link }) =>
    h(
      "li",
      badge(level, LABELS[level]),
      link ? h("a", { href: link }, subject) : h("strong", subject),
      h("span", sentence(text)),
    );
  const items = paged(problems, (page) => h("ul.problems", page.map(item)), {
    param: "problems",
    length: 8,
  });
  return h("div.attention", { class: problems[0].level }, card("Needs attention", null, items));
}

/**
 * The state of a tenant or a branch, in one word.
 * @param {Problem[]} problems
 * @param {any[]} endpoints
 * @returns {import("../dom.js").Content}
 */
export function healthBadge(problems, endpoints) {
  const has = (state) => endpoints.some((it) => it.state === state);
  if (problems.length > 0) return badge(problems[0].level, LABELS[problems[0].level]);
  if (has("running")) return badge("good", "healthy");
  if (has("starting")) return badge("info", "starting");
  return badge("idle", has("suspended") ? "suspended" : "not running");
}

/**
 * @param {any[]} endpoints
 * @returns {string} Such as "2 of 3"
 */
export function runningShare(endpoints) {
  if (endpoints.length === 0) return "–";
  const running = endpoints.filter((it) => it.state === "running").length;
  return `${number(running)} of ${number(endpoints.length)}`;
}
