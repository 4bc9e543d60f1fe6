// The parts that views are made of.

import { address, setParams } from "./address.js";
import { h } from "./dom.js";
import { localTime, number, sentence } from "./format.js";

/** @typedef {import("./dom.js").Content} Content */

const PAGE_ROWS = 25;

/**
 * @param {object} parts
 * @param {string} parts.title
 * @param {[string, string][]} [parts.trail] The label and the link of each view above this one
 * @param {Content} [parts.note]
 * @param {Content} [parts.actions]
 * @returns {Content}
 */
export function heading({ title, trail = [], note, actions }) {
  const patched = () => {
    document.title = [title, ...trail.map(([label]) => label).reverse(), "Flint"].join(" · ");
  };
  const steps = trail.map(([label, href]) => h("a", { href }, label));
  return h(
    "header.heading",
    h(
      "div",
      h(
        "div.title",
        steps.length > 0 && h("nav", { "aria-label": "Breadcrumbs" }, steps),
        h("h1", { tabindex: -1, patched }, title),
      ),
      note && h("p.quiet", note),
    ),
    h("div.actions", actions),
  );
}

/**
 * @param {string} label
 * @param {([string, string] | false)[]} links The label and the link of each
 * @returns {Content}
 */
export function tabs(label, links) {
  const here = `#${address().place}`;
  const tab = ([text, href]) => h("a", { href, "aria-current": href === here && "page" }, text);
  return h("nav.tabs", { "aria-label": label }, links.filter(Boolean).map(tab));
}

/**
 * @param {string} title
 * @param {Content} actions
 * @param {...Content} content
 * @returns {Content}
 */
export function card(title, actions, ...content) {
  const header = h("header", h("h2", title), h("div.actions", actions));
  return h("section.card", { key: title, "aria-label": title }, header, content);
}

/**
 * Shows an answer once it has come, below the error of the last attempt. An outage has a banner of
 * its own.
 * @param {import("./live.js").Watched} watched
 * @param {(data: any) => Content} view
 * @returns {Content}
 */
export function loaded({ data, error }, view) {
  const isRefused = Boolean(error) && error.status !== 0;
  return [
    isRefused && failure(error.message),
    data === undefined && !isRefused && empty(error ? "Waiting for the controller…" : "Loading…"),
    [data !== undefined && view(data)],
  ];
}

/**
 * @param {string} message
 * @returns {Content}
 */
export function failure(message) {
  return h("p.notice.bad", { role: "alert" }, sentence(message));
}

/**
 * @param {...Content} content
 * @returns {Content}
 */
export function empty(...content) {
  return h("p.empty", content);
}

/**
 * @param {string} label
 * @param {(event: Event) => void} onclick
 * @param {{class?: string, of?: string}} [options] `of` names the row that the button acts on
 * @returns {Content}
 */
export function button(label, onclick, { of, ...props } = {}) {
  const name = of && `${label} ${of}`;
  return h("button", { type: "button", onclick, "aria-label": name, ...props }, label);
}

/**
 * @param {string} level "good", "warn", "bad", "info" or "idle"
 * @param {string} text
 * @returns {Content}
 */
export function badge(level, text) {
  return h("span.badge", { class: level }, text);
}

/**
 * @param {string} moment
 * @returns {Content}
 */
export function time(moment) {
  return h("time", { datetime: moment, title: moment }, localTime(moment));
}

/**
 * @param {([string, Content] | false)[]} pairs
 * @returns {Content}
 */
export function facts(pairs) {
  const fact = ([name, value]) => h("div", { key: name }, h("dt", name), h("dd", value));
  return h("dl.facts", pairs.filter(Boolean).map(fact));
}

/**
 * @param {string} label
 * @param {Content} value
 * @param {...Content} details
 * @returns {Content}
 */
export function tile(label, value, ...details) {
  return h(
    "div.tile",
    { role: "group", "aria-label": label },
    h("span", label),
    h("strong", value),
    details,
  );
}

/**
 * @template Row
 * @param {Row[]} rows
 * @param {([string, (row: Row) => Content, string?] | false)[]} columns Heading, cell and class
 * @param {string} whenEmpty
 * @param {(row: Row) => string} [keyOf]
 * @returns {Content}
 */
export function table(rows, columns, whenEmpty, keyOf = (row) => row.name) {
  if (rows.length === 0) return empty(whenEmpty);
  const shown = columns.filter(Boolean);
  const head = ([name, , kind]) =>
    h("th", { scope: "col", class: kind }, name || h("span.unseen", "Actions"));
  const cells = (row) => shown.map(([, cell, kind]) => h("td", { class: kind }, cell(row)));
  const body = rows.map((row) => h("tr", { key: keyOf(row) }, cells(row)));
  return h("div.scrolls", h("table", h("thead", h("tr", shown.map(head))), h("tbody", body)));
}

/**
 * The view's filter, which the key "/" goes to.
 * @param {string} label
 * @returns {Content}
 */
export function filterBox(label) {
  return h("input", {
    type: "search",
    "aria-label": label,
    placeholder: label,
    value: address().params.filter,
    oninput: ({ target }) => setParams({ filter: target.value, page: null }),
  });
}

/**
 * @template Row
 * @param {Row[]} rows
 * @param {(row: Row) => string} [textOf]
 * @returns {Row[]} Those with the filter's text in them
 */
export function filtered(rows, textOf = (row) => row.name) {
  const filter = address().params.filter?.trim().toLowerCase();
  return rows.filter((row) => !filter || textOf(row).toLowerCase().includes(filter));
}

/**
 * @template Row
 * @param {Row[]} rows
 * @param {(rows: Row[]) => Content} view Shows one page of them
 * @param {{param?: string, length?: number}} [options] `param` keeps the page's number in the address
 * @returns {Content}
 */
export function paged(rows, view, { param = "page", length = PAGE_ROWS } = {}) {
  const last = Math.max(Math.ceil(rows.length / length) - 1, 0);
  const within = (page) => Math.min(Math.max(page, 0), last);
  const page = within(Number.parseInt(address().params[param], 10) || 0);
  const [from, to] = [page * length, Math.min((page + 1) * length, rows.length)];
  // A button that is really disabled would lose the focus.
  const turn = (label, next) =>
    button(label, () => setParams({ [param]: next }), { "aria-disabled": String(next === page) });
  return [
    view(rows.slice(from, to)),
    last > 0 &&
      h(
        "footer",
        h("span.quiet", `${number(from + 1)} to ${number(to)} of ${number(rows.length)}`),
        turn("Previous", within(page - 1)),
        turn("Next", within(page + 1)),
      ),
  ];
}

/**
 * A row of choices, of which the address keeps one.
 * @param {string} label
 * @param {string} param
 * @param {string[]} choices
 * @param {string} chosen
 * @returns {Content}
 */
export function switcher(label, param, choices, chosen) {
  const choice = (value) => {
    const onchange = () => setParams({ [param]: value });
    const input = h("input.unseen", {
      type: "radio",
      name: param,
      checked: value === chosen,
      onchange,
    });
    return h("label", input, value);
  };
  return h("div.switcher", { role: "radiogroup", "aria-label": label }, choices.map(choice));
}

/**
 * A checkbox whose state the address keeps.
 * @param {string} label
 * @param {string} param
 * @returns {Content}
 */
export function toggle(label, param) {
  const onchange = ({ target }) => setParams({ [param]: target.checked });
  const checked = Boolean(address().params[param]);
  return h("label.check", h("input", { type: "checkbox", checked, onchange }), label);
}

/**
 * @param {Record<string, any>} props
 * @param {[string, string][]} options The value and the label of each
 * @param {string} chosen
 * @returns {Content}
 */
export function select(props, options, chosen) {
  const option = ([value, label]) =>
    h("option", { key: value, value, selected: value === chosen }, label);
  return h("select", props, options.map(option));
}

/**
 * @param {{protected: boolean, expires_at: string | null}} branch
 * @returns {Content} Whether the branch is protected, or else when it expires
 */
export function lifetime(branch) {
  if (branch.protected) return badge("good", "protected");
  return branch.expires_at && badge("idle", `expires ${localTime(branch.expires_at).slice(0, 16)}`);
}
