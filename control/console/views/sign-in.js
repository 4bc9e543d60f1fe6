// The form that takes a token.

import { call } from "../api.js";
import { closeDialog, field } from "../dialog.js";
import { h } from "../dom.js";
import { render, switchSession } from "../live.js";
import { session } from "../session.js";
import { failure, heading } from "../widgets.js";

let refusal = null;

/** @param {SubmitEvent} event */
async function signIn(event) {
  event.preventDefault();
  const token = event.currentTarget.elements.token.value.trim();
  try {
    // A browser refuses to put other characters in a header, which would look like an outage.
    if (!/^[ -~]+$/.test(token)) throw new Error("that is not a token");
    const caller = await call("GET", "v1/caller", undefined, token);
    refusal = null;
    // A dialog that was open when the last token ended may show what this one must not see.
    closeDialog();
    switchSession({ token, caller });
    document.querySelector("h1").focus();
  } catch (error) {
    refusal = error.message;
    render();
  }
}

/** @returns {import("../dom.js").Content} */
export function signInView() {
  const ended = session.endedBecause && `you were signed out: ${session.endedBecause}`;
  const hint = [
    "The first admin token is in the file ",
    h("code", "api-token"),
    " in Flint's folder. This tab keeps the token until you close it.",
  ];
  return h(
    "form.card.sign-in",
    { onsubmit: signIn },
    heading({ title: "Sign in" }),
    field("Token", "token", {
      type: "password",
      required: true,
      autofocus: true,
      autocomplete: "off",
      hint,
    }),
    (refusal ?? ended) && failure(refusal ?? ended),
    h("button.primary", "Sign in"),
  );
}
