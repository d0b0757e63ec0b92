// The view of how the server is.

import { h } from "./dom.js";
import { count, duration, moment, plural, rate, size } from "./format.js";
import { memory } from "./memory.js";
import { chatLink } from "./models.js";
import { canChat, runnersOf, server } from "./server.js";
import { latestRate, throughput } from "./throughput.js";
import { alert, sentence, table } from "./widgets.js";

const MOST_MODELS = 6;
const STAGES = {
  waiting: "Waiting for memory",
  loading: "Loading the model",
  recovering: "Waiting for a new runner",
  preparing: "Preparing",
  queued: "Queued",
  prefill: "Reading the prompt",
  decode: "Answering",
  embedding: "Embedding",
};

function figures({ tokens, open, interrupted: { resumed = 0, failed = 0 } }) {
  const figure = (id, label, value) => h("div.card", h("dt", label), h("dd", { id }, value));
  const outcomes = [
    h("span", count(resumed), h("small", " went on ")),
    h("span", { class: failed ? "bad" : null }, count(failed), h("small", " failed")),
  ];
  return h(
    "dl.figures.wide",
    figure("rate", "Tokens a second", latestRate() === undefined ? "–" : rate(latestRate())),
    figure("open", "Open requests", count(open)),
    figure(
      "cached",
      "Prompt tokens from cache",
      tokens.prompt ? `${count((100 * tokens.cached) / tokens.prompt)}%` : "–",
    ),
    figure("interrupted", "Answers hit by a crash", outcomes),
  );
}

/** What to do on a server that has no model, or has loaded none. */
function nextStep({ nodes, may_manage, open }, models) {
  if (!models || open || nodes.some((node) => node.models.length)) return null;
  const step = (title, text, link) =>
    h("section.card.wide.next", { id: "next" }, h("div", h("h2", title), h("p", text)), link);
  const link = (href, label) => h("a.button.primary", { href }, label);
  if (models.some(canChat))
    return step("Ready", "A model loads when it is first asked something.", link("#chat", "Start a chat"));
  const title = models.length ? "No model to chat with yet" : "No models yet";
  if (may_manage) return step(title, "Download one, and then chat with it here.", link("#models", "Get a model"));
  return step(title, "Ask whoever runs this server to download one.");
}

function requests({ requests, open }) {
  const rows = requests.map(({ id, model, route, stage, prompt, output, seconds }) => ({
    key: id,
    cells: [
      [h("span.name", model), h("small.quiet.route", route)],
      h("span.tag", { class: stage }, STAGES[stage] ?? stage),
      prompt === null ? "–" : count(prompt),
      count(output),
      duration(seconds),
    ],
  }));
  const list = table("Open requests", ["Model", "State", "Prompt", "Output", "Age"], rows, 2);
  const more =
    open > rows.length && h("span.quiet", `The oldest ${rows.length}, and ${count(open - rows.length)} more`);
  return h(
    "section.card",
    { id: "requests" },
    h("header", h("h2", "Requests"), more),
    open ? scrolling("Open requests", list) : h("p.quiet", "None at the moment."),
  );
}

function stored(models) {
  const item = (model) => {
    const state = model.problem
      ? h("span.tag.failed", "Cannot run")
      : runnersOf(model).length > 0 && h("span.tag.decode", "Loaded");
    return h(
      "li",
      { key: model.name },
      h("span.name", model.name),
      state,
      h("span.quiet", size(model.size)),
      chatLink(model, "a"),
    );
  };
  return h(
    "section.card",
    { id: "stored" },
    h(
      "header",
      h("h2", "Stored models"),
      models?.length > 0 && h("a", { href: "#models" }, `See ${plural(models.length, "model")}`),
    ),
    alert(server.modelsProblem),
    models?.length ? h("ul.rows", models.slice(0, MOST_MODELS).map(item)) : models && h("p.quiet", "None yet."),
  );
}

function events(notices) {
  const item = ({ id, time, text, alarming, times }) =>
    h(
      "li",
      { key: id },
      h("time.quiet", { datetime: new Date(time * 1000).toISOString() }, moment(time * 1000)),
      h(
        "p",
        { class: alarming ? "bad" : null },
        alarming && h("span.unseen", "Warning: "),
        h("span", sentence(text)),
        times > 1 && [" ", h("span.tag", `${count(times)} times`)],
      ),
    );
  return h(
    "section.card",
    { id: "events" },
    h("header", h("h2", "Events")),
    notices.length
      ? scrolling("Events", h("ol", notices.map(item)))
      : h("p.quiet", "Loads, crashes and failed requests will show here."),
  );
}

const scrolling = (label, content) => h("div.scrolling", { tabindex: 0, role: "group", "aria-label": label }, content);

export function overview() {
  const { state, models } = server;
  return [
    h("h1.unseen", "Overview"),
    nextStep(state, models),
    figures(state),
    memory(state.nodes),
    throughput(),
    requests(state),
    stored(models),
    events(state.events),
    h("p.quiet.wide.version", `Pannier ${state.version}`),
  ];
}
