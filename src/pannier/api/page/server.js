// What is known of the server, kept up to date by asking once a second.

import { request } from "./api.js";
import { redraw } from "./screen.js";
import { addSample } from "./throughput.js";

const INTERVAL_MS = 1000;
const PATIENCE_MS = 3000;
const MODELS_INTERVAL_MS = 5000;

export const server = {
  link: "connecting", // or "live", "silent", "locked", "refused"
  refusal: "",
  heardAt: null,
  state: null, // the latest /ui/state
  models: null, // the latest /ui/models
  modelsProblem: "",
};

let timer = null;
let latestPoll = null;
let modelsDue = 0;

/** Every runner of a stored model, with its node. Names that have the same weights share their runners. */
export function runnersOf(model) {
  const all = server.state.nodes.flatMap((node) => node.models.map((running) => ({ ...running, node })));
  return all.filter((running) => running.weights === model.weights);
}

export const canChat = (model) => model.capabilities.includes("completion");

/** Resolves once the server has answered, or has failed to. */
export async function poll() {
  clearTimeout(timer);
  const thisPoll = (latestPoll = Symbol());
  const outcome = await request("ui/state", { signal: AbortSignal.timeout(PATIENCE_MS) })
    .then((reply) => reply.json())
    .then((state) => ({ link: "live", state, heardAt: new Date() }), failure);
  if (thisPoll !== latestPoll) return;
  Object.assign(server, outcome);
  addSample(outcome.state);
  if (server.link === "live" && performance.now() >= modelsDue) refreshModels();
  if (server.link !== "locked" && !document.hidden) timer = setTimeout(poll, INTERVAL_MS);
  redraw();
}

function failure({ status, message }) {
  if (status === 401) return { link: "locked", state: null, models: null };
  return status >= 400 && status < 500 ? { link: "refused", refusal: message } : { link: "silent" };
}

export async function refreshModels() {
  modelsDue = Infinity;
  try {
    Object.assign(server, await (await request("ui/models")).json(), { modelsProblem: "" });
  } catch (error) {
    server.modelsProblem = error.status ? error.message : "";
  }
  modelsDue = performance.now() + MODELS_INTERVAL_MS;
  redraw();
}

export function watch() {
  document.addEventListener("visibilitychange", () => document.hidden || server.link === "locked" || poll());
  poll();
}
