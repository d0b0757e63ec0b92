// Each machine's devices, and the loaded models in their memory.

import { colour, colourOnly } from "./colours.js";
import { h } from "./dom.js";
import { count, duration, size, sum } from "./format.js";
import { planned } from "./plan.js";
import { percent, sentence, table } from "./widgets.js";

const KINDS = { host: "System memory", gpu: "GPU", worker: "Worker" };

function device(reading, models) {
  const held = models.flatMap((model) => {
    const share = model.plan.shares.find((each) => each.id === reading.id && planned(each));
    return share ? [{ model, share, allocated: model.allocated[share.id] ?? 0 }] : [];
  });
  const unasked = reading.kind === "worker" && held.length > 0; // it answers only the runner that it serves
  const problem = !unasked && reading.problem;
  const total = reading.total_bytes || (held[0]?.share.capacity ?? 0);
  const allocated = sum(held, (each) => each.allocated);
  const free = Math.max(0, Math.min(reading.free_bytes, total - allocated));
  const others = unasked ? 0 : total - allocated - free;
  const segments = held.map(({ model, share, allocated }) => {
    const title = `${model.name}: ${size(allocated)} allocated of ${size(planned(share))} planned`;
    const style = `width: ${percent(planned(share), total)}; --colour: ${colour(model.weights)}`;
    return h(
      "div.share",
      { key: model.weights, title, style },
      h("div", { style: `width: ${percent(allocated, planned(share))}` }),
    );
  });
  const figures = unasked
    ? `In use · ${size(allocated)} allocated of ${size(total)}`
    : `${size(free)} free of ${size(total)}`;
  return h(
    "div.device",
    { key: reading.id },
    h(
      "p",
      h("span", h("b", reading.name), " ", h("span.quiet", KINDS[reading.kind])),
      !problem && h("span.quiet", figures),
    ),
    problem
      ? h("p.bad", h("span", sentence(problem)))
      : h(
          "div.bar",
          segments,
          h("div.others", { title: `Other use: ${size(others)}`, style: `width: ${percent(others, total)}` }),
        ),
  );
}

export function stay(model) {
  if (model.requests) return "In use";
  return model.expires_in_s === null ? "Stays loaded" : `Unloads in ${duration(model.expires_in_s)}`;
}

function modelRow(model) {
  const swatch = h("i.swatch", { style: `--colour: ${colour(model.weights)}` });
  const name = h("span.name", swatch, model.name);
  const cells = [
    name,
    stay(model),
    size(sum(model.plan.shares, planned)),
    count(model.context_tokens),
    count(model.requests),
  ];
  return { key: model.weights, cells };
}

/** A worker that has served a runner since before it was first read has told of none but its first device. */
function withUnread({ devices, models }) {
  const shares = models.flatMap((model) => model.plan.shares).filter(planned);
  const unread = shares.filter((share) => !devices.some((each) => each.id === share.id));
  return devices.length
    ? [...devices, ...unread.map(({ id, name }) => ({ id, name, kind: "worker", free_bytes: 0 }))]
    : [];
}

function machine(node, named) {
  const columns = ["Loaded model", "State", "Planned", "Context", "Requests"];
  return h(
    "div.node",
    { key: node.name },
    named && h("h3", node.name),
    node.problem && h("p.bad", { key: "problem" }, sentence(node.problem)),
    withUnread(node).map((reading) => device(reading, node.models)),
    !node.devices.length && !node.problem && h("p.quiet", "Reading the devices…"),
    node.models.length > 0 && table(`Loaded on ${node.name}`, columns, node.models.map(modelRow), 2),
  );
}

export function memory(nodes) {
  colourOnly(nodes.flatMap((node) => node.models.map((model) => model.weights)));
  const legend = Object.entries({ allocated: "Allocated", promised: "Planned", others: "Other use" });
  return h(
    "section.card.wide",
    { id: "memory" },
    h(
      "header",
      h("h2", "Memory"),
      h(
        "span.legend.quiet",
        legend.map(([kind, label]) => h("span", h(`i.swatch.${kind}`), label)),
      ),
    ),
    nodes.map((node) => machine(node, nodes.length > 1 || node.problem)),
  );
}
