// A short message that says how an action ended.

import { h } from "./dom.js";
import { sentence } from "./format.js";
import { render } from "./live.js";
import { button } from "./widgets.js";

const SHOWN_MS = 4000;

let toasts = [];
let nextKey = 0;

/**
 * @param {string} text
 * @param {boolean} [isFailure] A failure stays until it is dismissed
 */
export function toast(text, isFailure = false) {
  const key = nextKey++;
  toasts = [...toasts.filter((it) => it.isFailure), { key, text, isFailure }];
  if (!isFailure) setTimeout(() => dismiss(key), SHOWN_MS);
  render();
}

/** @param {number} key */
function dismiss(key) {
  toasts = toasts.filter((it) => it.key !== key);
  render(true);
}

/** @returns {import("./dom.js").Content} */
export function toastsView() {
  const view = ({ key, text, isFailure }) =>
    h(
      "div",
      { key, class: isFailure && "bad" },
      sentence(text),
      isFailure && button("Dismiss", () => dismiss(key)),
    );
  return h("div.toasts", { role: "status" }, toasts.map(view));
}
