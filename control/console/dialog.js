// The one open dialog. Every change is a form in it, which keeps what was typed if the change fails.

import { h } from "./dom.js";
import { refresh, render } from "./live.js";
import { toast } from "./toast.js";
import { button, failure, select } from "./widgets.js";

/** @typedef {import("./dom.js").Content} Content */
/** @typedef {Record<string, string>} Values The form's fields by name, without outer spaces */

/**
 * @typedef {object} Dialog
 * @property {string} title
 * @property {(values: Values) => Content} body It is rendered again at each change of a field
 * @property {string} [submit] The label of the button that calls `run`
 * @property {(values: Values) => Promise<string | Dialog>} [run] Gives a message, or the next dialog
 * @property {boolean} [isDestructive]
 * @property {boolean} [isWide]
 */

/** @type {?(Dialog & {key: number, values: Values, isBusy?: boolean, error?: string})} */
let current = null;
let nextKey = 0;

/** @param {Dialog} dialog */
export function openDialog(dialog) {
  closeDialog();
  current = { ...dialog, key: nextKey++, values: {} };
  render();
}

export function closeDialog() {
  current = null;
  // Closing it, unlike removing it, gives the focus back to the button that opened it.
  document.querySelector("dialog")?.close();
}

/**
 * Asks before an action that has no fields.
 * @param {string} title
 * @param {string} consequence
 * @param {string} submit
 * @param {() => Promise<string | Dialog>} run
 */
export function confirmFirst(title, consequence, submit, run) {
  openDialog({ title, body: () => h("p", consequence), submit, run, isDestructive: true });
}

/**
 * @param {HTMLFormElement} form
 * @returns {Values}
 */
function valuesOf(form) {
  return Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]));
}

/**
 * The dialog can be closed while its change runs, and the outcome must still be seen.
 * @param {NonNullable<typeof current>} dialog
 * @param {HTMLFormElement} form
 */
async function submit(dialog, form) {
  if (dialog.isBusy || !dialog.run) return;
  Object.assign(dialog, { isBusy: true, error: null });
  render();
  try {
    const outcome = await dialog.run(valuesOf(form));
    if (current === dialog) closeDialog();
    if (typeof outcome === "string") toast(outcome);
    else if (current) current.next = outcome;
    else openDialog(outcome);
  } catch (error) {
    if (current === dialog) dialog.error = error.message;
    else toast(`${dialog.title}: ${error.message}`, true);
  }
  dialog.isBusy = false;
  refresh();
}

/** @returns {Content} */
export function dialogView() {
  const dialog = current;
  if (!dialog) return null;
  const { key, title, isBusy, isDestructive, run } = dialog;
  const close = () => {
    if (current === dialog) closeDialog();
    if (dialog.next && !current) openDialog(dialog.next);
    render();
  };
  const patched = (element) => {
    if (!element.isShown) element.showModal();
    element.isShown = true;
  };
  const oninput = ({ currentTarget }) => {
    dialog.values = valuesOf(currentTarget);
    render();
  };
  const onsubmit = (event) => {
    event.preventDefault();
    submit(dialog, event.currentTarget);
  };
  const kind = isDestructive ? "danger" : "primary";
  return h(
    "dialog",
    {
      key,
      patched,
      onclose: close,
      class: dialog.isWide && "wide",
      "aria-labelledby": "dialog-title",
    },
    h(
      "form",
      { oninput, onsubmit, autocomplete: "off" },
      h("h2", { id: "dialog-title" }, title),
      dialog.body(dialog.values),
      dialog.error && failure(dialog.error),
      h(
        "footer",
        button(run && !isBusy ? "Cancel" : "Close", close),
        run &&
          h(
            "button",
            { class: kind, "aria-disabled": String(Boolean(isBusy)) },
            isBusy ? "Working…" : dialog.submit,
          ),
      ),
    ),
  );
}

/**
 * @param {string} label
 * @param {string} name
 * @param {Record<string, any>} [props] The input's, with a `hint` to show below it, and any
 *   `suggestions`
 * @returns {Content}
 */
export function field(label, name, { hint, suggestions, ...props } = {}) {
  const [id, list] = [`field-${name}`, suggestions && `suggestions-${name}`];
  const described = hint && `hint-${name}`;
  return h(
    "div.field",
    { key: name },
    h("label", { for: id }, label),
    h("input", { id, name, list, spellcheck: "false", "aria-describedby": described, ...props }),
    list &&
      h(
        "datalist",
        { id: list },
        suggestions.map((value) => h("option", { value })),
      ),
    hint && h("small", { id: described }, hint),
  );
}

/**
 * @param {string} label
 * @param {string} name
 * @param {[string, string][]} options The value and the label of each. The first is the default.
 * @returns {Content}
 */
export function choice(label, name, options) {
  const id = `field-${name}`;
  return h(
    "div.field",
    { key: name },
    h("label", { for: id }, label),
    select({ id, name }, options, options[0][0]),
  );
}

/**
 * @param {string} label
 * @param {string} name
 * @param {boolean} [checked]
 * @returns {Content}
 */
export function checkbox(label, name, checked = false) {
  return h("label.check", { key: name }, h("input", { type: "checkbox", name, checked }), label);
}
