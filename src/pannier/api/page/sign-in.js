// Asks for an API key.

import { hasKey, useKey } from "./api.js";
import { h } from "./dom.js";
import { redrawAndFocus } from "./screen.js";
import { poll, server } from "./server.js";
import { alert, submitted } from "./widgets.js";

const UNKNOWN = "The server does not accept this key. Check it, or ask for a new one.";
const UNSENDABLE = "A key has only plain letters, digits and punctuation. Copy it again.";

let problem = null;

/** Returns what is wrong with the key. A server that anyone may use answers to an unknown key too, as to nobody. */
async function tried(key, remember) {
  if (!/^[ -~]+$/.test(key)) return UNSENDABLE;
  useKey(key, remember);
  await poll();
  if (server.link === "locked" || (server.link === "live" && !server.state.owner)) {
    useKey("");
    return UNKNOWN;
  }
  return null;
}

async function signIn({ key, remember }) {
  problem = await tried(key.value.trim().replace(/^Bearer\s+/i, ""), remember.checked);
  if (!problem && location.hash === "#sign-in") location.hash = "#models";
  redrawAndFocus(problem ? "#key" : "main");
}

export function signOut() {
  useKey("");
  location.reload(); // so that nothing of this user stays in the page
}

export function signInView() {
  const shown = problem ?? (hasKey() && server.link === "locked" && UNKNOWN); // a key may be revoked while in use
  const field = { id: "key", type: "password", autocomplete: "current-password", required: true };
  return h(
    "form.card.sign-in",
    { id: "sign-in", onsubmit: submitted(signIn) },
    h("h1", "Sign in"),
    h("p.quiet", "Paste the API key that you got from whoever runs this server."),
    h("label", { for: "key" }, "API key"),
    h("input", { ...field, "aria-invalid": Boolean(shown), mounted: (input) => input.focus() }),
    alert(shown),
    h(
      "label.choice",
      { key: "remember" },
      h("input", { type: "checkbox", name: "remember" }),
      "Remember on this device",
    ),
    h("button.primary", "Sign in"),
  );
}
