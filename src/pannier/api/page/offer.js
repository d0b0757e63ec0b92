// Looks a model up before it is downloaded: which of its quantisations fit here, and where they would run.

import { stream } from "./api.js";
import { h } from "./dom.js";
import { count, size } from "./format.js";
import { contextOf, planDrawing, runsOn } from "./plan.js";
import { pull } from "./pulls.js";
import { announce, redraw, redrawAndFocus } from "./screen.js";
import { alert, button, sentence, submitted, table } from "./widgets.js";

const EXAMPLES = ["qwen3:4b", "gemma3:4b", "hf.co/bartowski/Llama-3.2-1B-Instruct-GGUF"];

let offer = null; // {name, controller}, and the server's latest line: {planning}, {result, warnings} or {problem}

/** Takes a name, the address of a model's web page, or the command that such a page shows. */
function nameIn(text) {
  const name = text.trim().replace(/^(ollama|pannier)\s+(run|pull)\s+/i, "");
  const onHub = name.match(/^(?:https?:\/\/)?(?:www\.)?(?:huggingface|hf)\.co\/([^/]+\/[^/?#]+)/i);
  return onHub ? `hf.co/${onHub[1]}` : name.replace(/^(?:https?:\/\/)?(?:www\.)?ollama\.com\/(?:library\/)?/i, "");
}

async function lookUp(name) {
  offer?.controller.abort();
  const asked = (offer = { name, controller: new AbortController() });
  redraw();
  try {
    for await (const step of stream("ui/offer", { model: name }, asked.controller.signal, (step) => !step.planning)) {
      Object.assign(asked, step);
      redraw();
    }
    if (asked.result) announce(`Found ${name}.`);
  } catch (error) {
    asked.problem = error.message;
    redraw();
  }
}

function dismiss() {
  offer.controller.abort();
  offer = null;
  redrawAndFocus("#wanted");
}

function download(name, label, primary) {
  const start = () => {
    pull(name);
    dismiss();
  };
  return button(label, start, { class: primary ? "primary" : null, "aria-label": `${label}: ${name}` });
}

function quantisations({ quantizations, recommended }) {
  const rows = quantizations.map(({ tag, size: bytes, fits, devices, longest_context }) => ({
    key: tag,
    cells: [
      [h("b", tag), tag === recommended && [" ", h("span.tag.decode", "Recommended")]],
      fits ? runsOn(devices) : h("span.bad", "Does not fit"),
      size(bytes),
      longest_context ? count(longest_context) : "–",
      download(`${offer.name.split(":")[0]}:${tag}`, fits ? "Download" : "Download anyway", tag === recommended),
    ],
  }));
  return [
    h(
      "p.quiet",
      recommended ? "Smaller quantisations are faster. Larger ones answer better." : "None fits this server's memory.",
    ),
    table("Quantisations", ["Quantisation", "Runs on", "Size", "Longest context", ""], rows, 2),
  ];
}

function single({ fits, devices, context }) {
  const verdict = fits
    ? `Would run on ${runsOn(devices)} · ${contextOf(context)}`
    : h("span.bad", "It does not fit this server's memory.");
  return [
    h("p.verdict", verdict),
    planDrawing(devices),
    h("div.actions", download(offer.name, fits ? "Download" : "Download anyway", fits)),
  ];
}

function outcome({ name, planning, result, warnings, problem }) {
  if (problem) return [alert(problem), h("div.actions", download(name, "Try to download anyway"))];
  if (!result)
    return [
      h("p.quiet.working", planning ? `Checking ${planning}…` : "Looking it up…"),
      h("div.actions", download(name, "Download without checking")),
    ];
  return [
    result.quantizations ? quantisations(result) : single(result),
    warnings.map((warning) => h("p.quiet", sentence(warning))),
  ];
}

export function offerForm() {
  const field = { id: "wanted", required: true, autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  const example = (name) =>
    button(name, () => lookUp((document.getElementById("wanted").value = name)), { class: "small" });
  return h(
    "section.card",
    { id: "offer" },
    h("h2", "Get a model"),
    h(
      "form",
      { onsubmit: submitted(({ wanted }) => lookUp(nameIn(wanted.value))) },
      h("label.quiet", { for: "wanted" }, "A name from Ollama's library, or the address of a model on Hugging Face"),
      h("div.joined", h("input", field), h("button.primary", "Look up")),
    ),
    offer
      ? h(
          "div.found",
          h("header", h("h3.name", offer.name), button("Close", dismiss, { class: "plain" })),
          outcome(offer),
        )
      : h("p.examples.quiet", "For example", EXAMPLES.map(example)),
  );
}
