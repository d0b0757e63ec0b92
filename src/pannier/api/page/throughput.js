// The graph of the last minute. Where the server was not heard, it has a gap.

import { h } from "./dom.js";
import { rate } from "./format.js";

const WINDOW_S = 60;
const LONGEST_STEP_S = 4.5;
const [WIDTH, HEIGHT] = [600, 160];

let points = []; // {from, to, value}: by the browser's clock, which runs on when the server does not
let previous = null;

/** Takes nothing for a poll that was not answered. */
export function addSample(state) {
  const sample = state && { at: performance.now() / 1000, clock: state.clock, output: state.tokens.output };
  const seconds = sample && previous ? sample.clock - previous.clock : 0;
  if (seconds > 0 && seconds < LONGEST_STEP_S) {
    points.push({ from: previous.at, to: sample.at, value: Math.max(0, sample.output - previous.output) / seconds });
    points = points.filter((point) => sample.at - point.to < WINDOW_S);
  }
  previous = sample;
}

export const latestRate = () => points.at(-1)?.value;

export function throughput() {
  const now = previous?.at ?? performance.now() / 1000;
  const peak = Math.max(0, ...points.map((point) => point.value));
  const x = (at) => (WIDTH * (1 - (now - at) / WINDOW_S)).toFixed(1);
  const y = (value) => (HEIGHT - 2 - ((HEIGHT - 12) * value) / (peak || 1)).toFixed(1);
  const runs = [];
  for (const point of points) {
    if (runs.at(-1)?.at(-1).to === point.from) runs.at(-1).push(point);
    else runs.push([{ ...point, to: point.from }, point]);
  }
  const shapes = runs.map((run) => {
    const line = run.map((point) => `${x(point.to)},${y(point.value)}`).join(" ");
    const area = `${x(run[0].to)},${HEIGHT} ${line} ${x(run.at(-1).to)},${HEIGHT}`;
    return [h("polygon", { points: area }), h("polyline", { points: line })];
  });
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true };
  return h(
    "section.card",
    { id: "throughput" },
    h("header", h("h2", "Throughput"), h("span.quiet", `Peak ${rate(peak)} tokens a second`)),
    h("svg.graph", frame, h("path", { d: [10, 84, 158].map((level) => `M0 ${level}H${WIDTH}`).join("") }), shapes),
    h("p.axis.quiet", h("span", "A minute ago"), h("span", "Now")),
  );
}
