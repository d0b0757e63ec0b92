// Any module may change its state and call `redraw`. Calls are gathered, and a slow drawing is done less often.

const FRAME_MS = 30;

let draw = () => {};
let timer = null;
let rested = 0; // when the next drawing may start
const afterwards = [];

export function drawWith(drawing) {
  draw = drawing;
  redraw();
}

/** `then` runs once the document is up to date. */
export function redraw(then) {
  if (typeof then === "function") afterwards.push(then);
  timer ??= setTimeout(() => {
    const started = performance.now();
    timer = null;
    draw();
    for (const action of afterwards.splice(0)) action();
    rested = performance.now() + Math.max(FRAME_MS, 3 * (performance.now() - started));
  }, rested - performance.now());
}

export function redrawAndFocus(selector) {
  redraw(() => document.querySelector(selector)?.focus());
}

/** Says something to a screen reader. Nothing else on the page is read out unasked, but for alerts. */
export function announce(text) {
  document.getElementById("announcer").replaceChildren(text);
}
