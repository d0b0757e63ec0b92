// The frame around the views, and the choice among them by the address after `#`.

import { hasKey } from "./api.js";
import { chatView, visitChat } from "./chat.js";
import { h, render } from "./dom.js";
import { moment } from "./format.js";
import { modelsView } from "./models.js";
import { overview } from "./overview.js";
import { drawWith, redraw, redrawAndFocus } from "./screen.js";
import { server, watch } from "./server.js";
import { signInView, signOut } from "./sign-in.js";
import { button, icon, sentence } from "./widgets.js";

const VIEWS = new Map([
  ["overview", { title: "Overview", view: overview }],
  ["chat", { title: "Chat", view: chatView, visit: visitChat }],
  ["models", { title: "Models", view: modelsView }],
]);
const SIGN_IN = { name: "sign-in", title: "Sign in", view: signInView };
const LINKS = { connecting: "Connecting", live: "Live", silent: "No answer", refused: "Refused" };

function place() {
  const [name, detail] = location.hash.slice(1).split("?");
  if (server.link === "locked" || name === SIGN_IN.name) return SIGN_IN;
  const known = VIEWS.has(name) ? name : "overview";
  return { name: known, detail: new URLSearchParams(detail), ...VIEWS.get(known) };
}

function topBar(current) {
  const link = ([name, { title }]) =>
    h("a", { href: `#${name}`, "aria-current": name === current ? "page" : null }, title);
  const locked = server.link === "locked";
  return h(
    "header.top",
    h("span.brand", icon("basket"), "Pannier"),
    !locked && [
      h("nav", { "aria-label": "Views" }, [...VIEWS].map(link)),
      h("span", { id: "link", class: server.link }, LINKS[server.link]),
      hasKey() && button("Sign out", signOut, { class: "plain" }),
    ],
  );
}

function outage() {
  const since = server.state ? ` What you see is from ${moment(server.heardAt)}.` : "";
  const cause = { silent: "No answer from the server.", refused: server.refusal }[server.link];
  return cause && h("p.outage", { role: "alert" }, sentence(cause), since, " The page keeps trying.");
}

function draw() {
  const { name, title, view, visit, detail } = place();
  const ready = server.state || name === SIGN_IN.name;
  if (ready) visit?.(detail);
  document.title = `${title} · Pannier`;
  const main = h(
    "main",
    { key: name, class: `${name}-view`, tabindex: -1, "data-stale": Boolean(outage()) },
    ready && view(),
  );
  render(document.getElementById("app"), topBar(name), outage(), main);
}

window.addEventListener("hashchange", ({ oldURL, newURL }) => {
  const sameView = oldURL.split("?")[0] === newURL.split("?")[0];
  if (sameView) redraw();
  else redrawAndFocus(place().name === "chat" ? "#message" : "main");
});
drawWith(draw);
watch();
