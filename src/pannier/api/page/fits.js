// Asks where each stored model would run, once it has been scrolled into view. A plan needs a dry run, so it is kept.

import { queue, stream } from "./api.js";
import { redraw } from "./screen.js";

const inTurn = queue();
const fits = new Map(); // by name and digest: {} while it is asked for, then {result}, {problem} or {deferred}
const watched = new WeakMap();
const keyOf = (model) => `${model.name} ${model.digest}`;

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting || !target.isConnected) observer.unobserve(target);
    if (isIntersecting && !fits.has(keyOf(watched.get(target)))) checkFit(watched.get(target), false);
  }
});

export const fitOf = (model) => fits.get(keyOf(model)) ?? {};

export function checkFitOnSight(element, model) {
  watched.set(element, model);
  observer.observe(element);
}

export function checkFit(model, prepare = true) {
  fits.set(keyOf(model), {});
  redraw();
  inTurn(async () => {
    if (!document.getElementById("stored-models")) return fits.delete(keyOf(model)); // the user has gone elsewhere
    try {
      const steps = await Array.fromAsync(stream("ui/plan", { model: model.name, prepare }, null, () => true));
      fits.set(keyOf(model), steps.at(-1));
    } catch (error) {
      fits.set(keyOf(model), { problem: error.message });
    }
    redraw();
  });
}
