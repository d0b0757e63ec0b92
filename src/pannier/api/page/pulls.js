// Downloads, one at a time. The server stops one when its request closes, and a later try goes on from there.

import { queue, stream } from "./api.js";
import { h } from "./dom.js";
import { duration, size, sum } from "./format.js";
import { announce, redraw, redrawAndFocus } from "./screen.js";
import { refreshModels } from "./server.js";
import { alert, button } from "./widgets.js";

const inTurn = queue();
const pulls = new Map(); // by name: {controller, status, layers, ended, problem}

window.addEventListener("beforeunload", (event) => {
  if (pulls.values().some((each) => !each.ended)) event.preventDefault();
});

export function pull(name) {
  if (pulls.has(name) && !pulls.get(name).ended) return;
  const job = { controller: new AbortController(), status: "Waiting for its turn", layers: new Map() };
  pulls.set(name, job);
  redraw();
  inTurn(async () => {
    try {
      job.status = "Starting";
      for await (const step of stream("api/pull", { model: name }, job.controller.signal, isSuccess)) note(job, step);
      await refreshModels();
      job.ended = "Downloaded.";
      announce(`Downloaded ${name}.`);
    } catch (error) {
      if (!job.controller.signal.aborted) Object.assign(job, { ended: "Failed.", problem: error.message });
    }
    redraw();
  });
}

const isSuccess = (step) => step.status === "success";

function note(job, { status, digest, total, completed = 0 }) {
  job.status = status;
  job.layer = total ? digest || status : null;
  if (total) {
    const first = job.layers.get(job.layer)?.first ?? { completed, at: performance.now() };
    job.layers.set(job.layer, { total, completed, first, downloads: status.startsWith("pulling") });
  }
  redraw();
}

/** The files of a model count as one download. Other work, such as converting them, has a bar to itself. */
function progress(name, { layers, layer, status }) {
  const current = layers.get(layer);
  const bar = (attributes) =>
    h("progress", { key: Boolean(current), "aria-label": `Download of ${name}`, ...attributes });
  if (!current)
    return [
      bar(),
      h(
        "p.quiet",
        status.replace(/^./, (first) => first.toUpperCase()),
      ),
    ];
  const files = current.downloads ? [...layers.values()].filter((each) => each.downloads) : [current];
  const [completed, total] = [sum(files, (each) => each.completed), sum(files, (each) => each.total)];
  const seconds = (performance.now() - Math.min(...files.map((each) => each.first.at))) / 1000;
  const speed = (completed - sum(files, (each) => each.first.completed)) / seconds;
  const pace = seconds > 1 && speed > 0 ? ` · ${size(speed)}/s · ${duration((total - completed) / speed)} left` : "";
  return [
    bar({ max: total, value: completed }),
    h("p.quiet", current.downloads ? `${size(completed)} of ${size(total)}${pace}` : status),
  ];
}

function item([name, job]) {
  const cancel = () => {
    job.controller.abort();
    Object.assign(job, { ended: "Cancelled. Resuming keeps what has arrived.", cancelled: true });
    redraw();
  };
  const dismiss = () => {
    pulls.delete(name);
    redrawAndFocus("#wanted");
  };
  const action = (verb, handler) => button(verb, handler, { "aria-label": `${verb}: ${name}` });
  const again = (job.cancelled || job.problem) && action(job.cancelled ? "Resume" : "Try again", () => pull(name));
  return h(
    "li.card.pull",
    { key: name },
    h(
      "header",
      h("h3.name", name),
      h("div.actions", job.ended ? [again, action("Dismiss", dismiss)] : action("Cancel", cancel)),
    ),
    job.ended ? alert(job.problem) || h("p.quiet", job.ended) : progress(name, job),
  );
}

export const pullList = () =>
  pulls.size > 0 && h("ul.cards", { id: "pulls", "aria-label": "Downloads" }, [...pulls].map(item));
