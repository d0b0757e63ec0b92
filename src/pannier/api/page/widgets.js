// The small parts that every view uses.

import { h, render } from "./dom.js";
import { announce } from "./screen.js";

const ICONS = {
  basket: "M3 9h18l-2 12H5zM8 9V7a4 4 0 0 1 8 0v2M4 15h16",
  close: "M6 6l12 12M18 6 6 18",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  edit: "m4 20 1-5L16 4l4 4L9 19zM13 7l4 4",
  list: "M4 6h16M4 12h16M4 18h16",
  picture: "M3 5h18v14H3zm0 11 6-6 5 5 3-3 4 4M16 9h.01",
  plus: "M12 5v14M5 12h14",
  retry: "M19 14a7.3 7.3 0 1 1-1-6l2 2m0-5v5h-5",
  send: "M12 19V5m-6 6 6-6 6 6",
  settings: "M4 8h9m4 0h3M4 16h3m4 0h9M15 5v6M9 13v6",
  stop: "M7 7h10v10H7z",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": true }, h("path", { d: ICONS[name] }));

export function button(label, onclick, attributes = {}) {
  return h("button", { type: "button", onclick, ...attributes }, label);
}

export function iconButton(name, label, onclick, attributes = {}) {
  return button(icon(name), onclick, { class: "plain square", "aria-label": label, title: label, ...attributes });
}

export function copyButton(label, text) {
  return iconButton("copy", label, async ({ currentTarget: pressed }) => {
    if (navigator.clipboard) await navigator.clipboard.writeText(text);
    else copyByCommand(text);
    announce("Copied.");
    pressed.dataset.done = "Copied";
    setTimeout(() => delete pressed.dataset.done, 1200);
  });
}

/** A page that came over plain HTTP from another machine has no `navigator.clipboard`. */
function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

/** A message of the server's, in which backticks mark code. */
export function sentence(text) {
  const closed = /[.!?]$/.test(text) ? text : `${text}.`;
  const parts = closed.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()).split(/`([^`]+)`/);
  return parts.map((part, index) => (index % 2 ? h("code", part) : part));
}

export const alert = (text) => text && h("p.alert", { key: "alert", role: "alert" }, sentence(text));

export const percent = (part, whole) => `${Math.max(0, Math.min(100, (100 * part) / (whole || 1)))}%`;

/** Each row is `{key, cells}`. On a narrow screen a row becomes a block, and each figure gets its column's name. */
export function table(label, columns, rows, firstFigure = 1) {
  const kind = (index) => (index >= firstFigure ? "figure" : null);
  const heads = columns.map((column, index) =>
    h("th", { scope: "col", class: kind(index) }, column || h("span.unseen", "Action")),
  );
  const cell = (content, index) => h("td", { class: kind(index), "data-label": columns[index] }, content);
  const body = rows.map(({ key, cells }) => h("tr", { key }, cells.map(cell)));
  return h("table.facts", { "aria-label": label }, h("thead", h("tr", heads)), h("tbody", body));
}

/** Resolves to whether the user agreed. */
export function confirm(title, detail, verb) {
  const dialog = document.getElementById("question");
  const { promise, resolve } = Promise.withResolvers();
  const choices = [
    button("Cancel", () => resolve(false), { autofocus: true }),
    button(verb, () => resolve(true), { class: "danger" }),
  ];
  render(dialog, h("h2", { id: "question-title" }, title), h("p", detail), h("div.actions", choices));
  dialog.oncancel = () => resolve(false);
  dialog.showModal();
  return promise.finally(() => dialog.close());
}

export function submitted(action) {
  return (event) => {
    event.preventDefault();
    action(event.target.elements);
  };
}
