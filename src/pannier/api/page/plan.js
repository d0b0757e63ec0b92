// Draws a plan as `pannier plan` does: a bar for each device, and the sizes of its parts.

import { h } from "./dom.js";
import { count, plural, size, sum } from "./format.js";
import { percent } from "./widgets.js";

const PARTS = Object.entries({
  weights: "Weights",
  cache: "KV cache",
  compute: "Compute",
  projector: "Projector",
  draft: "Draft model",
  reserve: "Reserve",
});

export const planned = (share) => sum(PARTS, ([part]) => share[part] ?? 0);

export function runsOn(shares) {
  const used = shares.filter((share) => share.layers);
  return used
    .map((share) => (used.length > 1 ? `${share.name} (${plural(share.layers, "layer")})` : share.name))
    .join(" + ");
}

export const contextOf = (tokens) => `context up to ${count(tokens)} tokens`;

function device(share) {
  const total = planned(share);
  const parts = PARTS.filter(([part]) => share[part]);
  const segment = ([part]) =>
    h(`div.part.${part}`, { style: `width: ${percent(share[part], Math.max(total, share.capacity))}` });
  const usage = h(
    "span",
    { class: total > share.capacity ? "bad" : "quiet" },
    `${size(total)} of ${size(share.capacity)}`,
  );
  return h(
    "div.device",
    h("p", h("span", h("b", share.name), " ", h("span.quiet", plural(share.layers, "layer"))), usage),
    h("div.bar", parts.map(segment)),
    h(
      "div.legend.quiet",
      parts.map(([part, label]) => h("span", h(`i.swatch.${part}`), `${label} ${size(share[part])} `)),
    ),
  );
}

export const planDrawing = (shares) => h("div.plan", shares.filter(planned).map(device));
