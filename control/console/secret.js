// Text with a secret in it, which is masked on the screen and copied whole.

import { h } from "./dom.js";
import { render } from "./live.js";
import { toast } from "./toast.js";
import { button } from "./widgets.js";

const MASK = "••••••••";
const COPIED_MS = 2000;
/** A password in a URL's authority, in a JDBC URL's query, and in a line for a shell. */
const PASSWORDS =
  /(:\/\/[^:@/]*:)[^@/]*(?=@)|([?&]password=)[^&]*|^(PGPASSWORD=)(?:'[^']*'|\\'|\S)*/gm;

const revealed = new Set();
let copied = null;

addEventListener("hashchange", () => revealed.clear());

/**
 * @param {string} label
 * @param {string} text
 * @param {{isAllSecret?: boolean}} [options] Otherwise only a password in the text is masked
 * @returns {import("./dom.js").Content}
 */
export function secret(label, text, { isAllSecret = false } = {}) {
  const masked = isAllSecret ? MASK.repeat(4) : text.replace(PASSWORDS, `$1$2$3${MASK}`);
  const isShown = revealed.has(text);
  const reveal = () => {
    if (!revealed.delete(text)) revealed.add(text);
    render();
  };
  return h(
    "div.secret",
    { role: "group", "aria-label": label },
    h("span", label),
    h("code", isShown ? text : masked),
    h(
      "div.actions",
      masked !== text && button(isShown ? "Hide" : "Show", reveal, { of: label }),
      button(copied === text ? "Copied" : "Copy", () => copy(text), {
        of: label,
        "aria-live": "polite",
      }),
    ),
  );
}

/** @param {string} text */
async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Browsers have navigator.clipboard only on https and on localhost.
    if (!copyBySelecting(text)) {
      toast("the browser refused to copy; press Show, and copy the text by hand", true);
      return;
    }
  }
  copied = text;
  render();
  setTimeout(() => {
    if (copied === text) copied = null;
    render(true);
  }, COPIED_MS);
}

/**
 * @param {string} text
 * @returns {boolean} Whether it was copied
 */
function copyBySelecting(text) {
  const focused = document.activeElement;
  const area = Object.assign(document.createElement("textarea"), {
    value: text,
    className: "unseen",
  });
  // Nothing outside an open dialog can be selected.
  (document.querySelector("dialog[open]") ?? document.body).append(area);
  area.select();
  const isCopied = document.execCommand("copy");
  area.remove();
  focused.focus({ preventScroll: true });
  return isCopied;
}
