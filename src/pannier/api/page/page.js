// Draws /ui/state once a second. Text from the server only ever becomes text nodes.

const COLOURS = ["#2f7ed8", "#e0883a", "#8e62d9", "#2aa889", "#d4558a", "#a3a02c"];
const WINDOW_S = 60;

const colours = new Map();
let samples = []; // {clock, output, rate}, oldest first

const byId = (id) => document.getElementById(id);
const count = (value) => value.toLocaleString("en", { maximumFractionDigits: 0 });
const sum = (items, key) => items.reduce((total, item) => total + item[key], 0);
const size = (bytes) => (bytes < 2 ** 30 ? `${count(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
const duration = (seconds) => (seconds < 90 ? `${count(Math.max(seconds, 0))} s` : `${count(seconds / 60)} min`);

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function coloured(node, model) {
  if (!colours.has(model)) colours.set(model, COLOURS[colours.size % COLOURS.length]);
  node.style.setProperty("--colour", colours.get(model));
  return node;
}

function stretched(node, part, whole) {
  node.style.width = `${Math.min(100, (100 * part) / (whole || 1))}%`;
  return node;
}

function row(texts, numbers) {
  const cells = (values, className) => values.map((value) => element("td", className, value));
  return element("tr", "", ...cells(texts, ""), ...cells(numbers, "number"));
}

function device(shares) {
  const planned = sum(shares, "planned");
  const capacity = Math.max(planned, ...shares.map((share) => share.capacity));
  const segments = shares.map((share) => {
    const segment = element("div", "share", stretched(element("div", ""), share.used, share.planned));
    segment.title = `${share.model}: ${size(share.used)} allocated of ${size(share.planned)} planned`;
    return coloured(stretched(segment, share.planned, capacity), share.model);
  });
  const label = element("p", "", shares[0].name, element("span", "quiet", `${size(planned)} of ${size(capacity)}`));
  return element("div", "device", label, element("div", "bar", ...segments));
}

function modelRow(model) {
  const name = element("span", "", coloured(element("i", "swatch"), model.name), model.name);
  const unloads = model.expires_in === null ? "never" : model.requests ? "in use" : `in ${duration(model.expires_in)}`;
  const planned = size(sum(model.shares, "planned"));
  return row([name, model.about.join(" · ")], [planned, count(model.context), count(model.requests), unloads]);
}

function requestRow(request) {
  const state = request.prompt === null ? "waiting" : request.output ? "answering" : "reading";
  const prompt = request.prompt === null ? "" : count(request.prompt);
  return row([request.route, request.model, state], [prompt, count(request.output), duration(request.seconds)]);
}

function eventItem(event) {
  const time = element("time", "", new Date(event.time * 1000).toLocaleTimeString("en-GB"));
  return element("li", event.alarming ? "alarming" : "", time, element("span", "", event.text));
}

function drawThroughput({ clock, tokens: { output } }) {
  const last = samples.at(-1);
  const rate = last && Math.max(0, (output - last.output) / (clock - last.clock));
  samples = [...samples.filter((sample) => clock - sample.clock <= WINDOW_S), { clock, output, rate }];
  const known = samples.filter((sample) => sample.rate !== undefined);
  if (!known.length) return;
  const peak = Math.max(...known.map((sample) => sample.rate));
  const x = (sample) => 600 * (1 - (clock - sample.clock) / WINDOW_S);
  const points = known.map((sample) => `${x(sample)},${198 - (180 * sample.rate) / (peak || 1)}`).join(" ");
  byId("curve").setAttribute("points", points);
  byId("area").setAttribute("points", `${x(known[0])},200 ${points} 600,200`);
  byId("rate").textContent = count(rate);
  byId("peak").textContent = `last minute, peak ${count(peak)} tokens a second`;
}

function draw(state) {
  const shares = state.models.flatMap((model) => model.shares.map((share) => ({ ...share, model: model.name })));
  const { prompt, cached } = state.tokens;
  byId("version").textContent = state.version;
  byId("open").textContent = count(state.open);
  byId("cached").textContent = prompt ? `${count((100 * cached) / prompt)}%` : "–";
  byId("recoveries").textContent = count(state.recoveries);
  byId("devices").replaceChildren(...[...Map.groupBy(shares, (share) => share.id).values()].map(device));
  byId("models").replaceChildren(...state.models.map(modelRow));
  byId("requests").replaceChildren(...state.requests.map(requestRow));
  byId("events").replaceChildren(...state.events.map(eventItem));
  drawThroughput(state);
}

function showLink(text) {
  Object.assign(byId("link"), { textContent: text, className: text === "live" ? "live" : "" });
}

async function poll() {
  const key = sessionStorage.getItem("key");
  const reply = await fetch("ui/state", { headers: key ? { authorization: `Bearer ${key}` } : {} }).catch(() => null);
  byId("login").hidden = reply?.status !== 401;
  if (reply?.status === 401) return showLink(key ? "wrong key" : "locked"); // the form starts the polling again
  setTimeout(poll, 1000);
  showLink(reply?.ok ? "live" : "no answer");
  if (reply?.ok) draw(await reply.json());
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value);
  byId("login").hidden = true;
  poll();
});
poll();
