// The view of the stored models.

import { hasKey, request } from "./api.js";
import { h } from "./dom.js";
import { checkFit, checkFitOnSight, fitOf } from "./fits.js";
import { count, plural, size } from "./format.js";
import { stay } from "./memory.js";
import { offerForm } from "./offer.js";
import { contextOf, planDrawing, runsOn } from "./plan.js";
import { pullList } from "./pulls.js";
import { announce, redraw, redrawAndFocus } from "./screen.js";
import { canChat, poll, refreshModels, runnersOf, server } from "./server.js";
import { alert, button, confirm, sentence } from "./widgets.js";

const ABILITIES = {
  vision: "Pictures",
  audio: "Audio",
  thinking: "Thinking",
  tools: "Tools",
  embedding: "Embeddings",
  rerank: "Reranking",
};

const failures = new Map(); // of the latest action on each model, by its name
let notice = "";

export function chatLink(model, selector) {
  const href = `#chat?${new URLSearchParams({ model: model.name })}`;
  return canChat(model) && h(selector, { href, "aria-label": `Chat with ${model.name}` }, "Chat");
}

async function act(model, action) {
  failures.delete(model.name);
  try {
    notice = await action();
    announce(notice);
    await Promise.all([refreshModels(), poll()]);
    redraw(() => document.activeElement === document.body && redrawAndFocus("#stored-models")); // its button has gone
  } catch (error) {
    failures.set(model.name, error.message);
    redraw();
  }
}

const release = (model) => request("api/generate", { body: { model: model.name, keep_alive: 0 } });

function unload(model) {
  act(model, async () => {
    await release(model);
    await poll(); // what the page shows may be a second old
    const busy = runnersOf(model).some((running) => running.requests);
    return busy ? `${model.name} will unload once its requests have finished.` : `Unloaded ${model.name}.`;
  });
}

async function remove(model) {
  const detail = `This removes it from the server for everyone. Its files take ${size(model.size)}.`;
  if (!(await confirm(`Delete ${model.name}?`, detail, "Delete"))) return;
  act(model, async () => {
    const shared = server.models.some((other) => other.name !== model.name && other.weights === model.weights);
    if (runnersOf(model).length && !shared) await release(model); // it could not be named afterwards
    const reply = await request("api/delete", { method: "DELETE", body: { model: model.name } });
    const kept = (await reply.json().catch(() => null))?.status;
    return `Deleted ${model.name}${kept ? `, but ${kept}` : ""}.`;
  });
}

const onNode = (name) => (server.state.nodes.length > 1 ? ` of ${name}` : "");

function loaded(running) {
  const place = `${runsOn(running.plan.shares)}${onNode(running.node.name)}`;
  const words = `Runs on ${place} · ${contextOf(running.context_tokens)}`;
  return [
    h("p.verdict", h("span.tag.decode", "Loaded"), ` ${words} · ${stay(running).toLowerCase()}`),
    planDrawing(running.plan.shares),
  ];
}

function unloaded(model) {
  const { result, node, problem, deferred } = fitOf(model);
  const again = (label) => button(label, () => checkFit(model), { class: "small" });
  if (problem) return h("p.verdict", h("span.bad", sentence(problem)), " ", again("Check again"));
  if (deferred)
    return h(
      "p.verdict",
      `Before its first use, this model is copied into another layout. `,
      again("Copy it and check that it fits"),
    );
  if (!result)
    return h(
      "p.verdict.quiet",
      { key: "unknown", mounted: (element) => checkFitOnSight(element, model) },
      "Checking where it would run…",
    );
  const smaller = result.context ? ` It would with a context of ${count(result.context)} tokens.` : "";
  const verdict = result.fits
    ? [
        h("span.tag", "Not loaded"),
        ` Would run on ${runsOn(result.devices)}${onNode(node)} · ${contextOf(result.context)}`,
      ]
    : [
        h("span.tag.failed", "Does not fit"),
        ` Memory is short even with no other model loaded.${smaller} `,
        again("Check again"),
      ];
  return [h("p.verdict", verdict), planDrawing(result.devices)];
}

function card(model) {
  const runners = runnersOf(model);
  const abilities = model.capabilities.map((each) => ABILITIES[each]).filter(Boolean);
  const action = (verb, handler) =>
    button(verb, () => handler(model), { key: verb, "aria-label": `${verb} ${model.name}` });
  const managing = server.state.may_manage && [
    runners.length > 0 && action("Unload", unload),
    action("Delete", remove),
  ];
  return h(
    "li.card.model",
    { key: `${model.name} ${model.digest}` },
    h(
      "header",
      h("div", h("h3.name", model.name), h("p.quiet", [size(model.size), ...model.about, ...abilities].join(" · "))),
      h("div.actions", chatLink(model, "a.button"), managing),
    ),
    alert(failures.get(model.name)),
    model.problem
      ? h("p.verdict.bad", sentence(model.problem))
      : runners.length
        ? runners.map(loaded)
        : unloaded(model),
  );
}

function whoMayManage() {
  const signIn = h("a", { href: "#sign-in" }, hasKey() ? "Sign in with another key" : "Sign in");
  return h("p.quiet", { id: "restricted" }, "Downloading, unloading and deleting models need an admin key. ", signIn);
}

export function modelsView() {
  const { models, state } = server;
  return [
    h("h1", "Models"),
    state.may_manage ? [offerForm(), pullList()] : whoMayManage(),
    h(
      "h2",
      { id: "stored-models", tabindex: -1 },
      models?.length ? `${plural(models.length, "model")} on this server` : "On this server",
    ),
    notice && h("p.quiet", { id: "notice" }, sentence(notice)),
    alert(server.modelsProblem),
    models?.length ? h("ul.cards", models.map(card)) : models && h("p.quiet", "No model is stored yet."),
  ];
}
