// The view of a conversation, beside the list of the others.

import { modelOf } from "./answer.js";
import { composer, takingPictures } from "./composer.js";
import {
  answering,
  conversations,
  open,
  refreshTitles,
  remove,
  save,
  showInAddress,
  startNew,
} from "./conversations.js";
import { h } from "./dom.js";
import { redraw, redrawAndFocus } from "./screen.js";
import { canChat, server } from "./server.js";
import { turns } from "./turns.js";
import { alert, button, confirm, icon, iconButton } from "./widgets.js";

const NEAR_END_PX = 40;

const unfolded = { list: false, settings: false };
let owner = null;

window.addEventListener("focus", () => owner === null || refreshTitles()); // another tab may have added some

/** Brings the open conversation in line with the address: `#chat?id=…`, or `#chat?model=…` for a new one. */
export function visitChat(detail) {
  if (owner !== server.state.owner) {
    owner = server.state.owner;
    Object.assign(conversations, { open: null, titles: [] });
    refreshTitles();
  }
  if (detail.has("model")) startNew(detail.get("model"));
  else if (detail.has("id")) detail.get("id") === conversations.open?.id || open(detail.get("id"));
  else if (!conversations.open) startNew();
  else if (conversations.open.turns.length) showInAddress();
}

function toggle(part) {
  unfolded[part] = !unfolded[part];
  redraw();
}

function leaveList() {
  unfolded.list = false;
  redrawAndFocus("#message");
}

function sidebar(chat) {
  const forget = async ({ id, title }) => {
    if (await confirm("Delete this conversation?", `“${title}” will be removed from this browser.`, "Delete")) {
      await remove(id);
      redrawAndFocus("#new-chat");
    }
  };
  const item = (each) => {
    const link = {
      href: `#chat?id=${each.id}`,
      title: each.title,
      onclick: leaveList,
      "aria-current": each.id === chat.id || null,
    };
    return h(
      "li",
      { key: each.id },
      h("a", link, each.title),
      iconButton("trash", `Delete: ${each.title}`, () => forget(each)),
    );
  };
  const begin = () => {
    startNew();
    leaveList();
  };
  return h(
    "nav.conversations",
    { id: "conversations", "aria-label": "Conversations", class: unfolded.list && "unfolded" },
    button([icon("plus"), "New chat"], begin, { id: "new-chat" }),
    h("ul", conversations.titles.map(item)),
    h("p.quiet", "Kept in this browser only."),
  );
}

function change(chat, settings) {
  save(Object.assign(chat, settings));
  redraw();
}

function toolbar(chat) {
  const model = modelOf(chat);
  const option = ({ name }) => h("option", { key: name, selected: name === model?.name }, name);
  const missing = chat.turns.length ? `${chat.model} is not available` : "No model";
  const chooser = {
    id: "model",
    "aria-label": "Model",
    disabled: answering.has(chat),
    onchange: ({ target }) => change(chat, { model: target.value }),
  };
  const think = {
    type: "checkbox",
    checked: chat.think,
    onchange: ({ target }) => change(chat, { think: target.checked }),
  };
  return h(
    "div.toolbar",
    h(
      "select",
      chooser,
      !model && h("option", { disabled: true, selected: true }, missing),
      server.models.filter(canChat).map(option),
    ),
    iconButton("list", "Conversations", () => toggle("list"), { id: "show-list", "aria-expanded": unfolded.list }),
    model?.capabilities.includes("thinking") && h("label.choice", h("input", think), "Think first"),
    button([icon("settings"), "System prompt", chat.system.trim() && h("span.tag", "Set")], () => toggle("settings"), {
      id: "show-settings",
      class: "plain",
      "aria-expanded": unfolded.settings,
    }),
  );
}

function systemPrompt(chat) {
  const area = { id: "system", value: chat.system, oninput: ({ target }) => change(chat, { system: target.value }) };
  const label =
    "What the model should keep in mind in this conversation. If this is empty, the model's own prompt applies.";
  return h("div.system", { key: "system" }, h("label.quiet", { for: "system" }, label), h("textarea", area));
}

function welcome(chat) {
  const model = modelOf(chat);
  if (model)
    return h("div.welcome", icon("basket"), h("h2", "What would you like to ask?"), h("p.quiet.name", model.name));
  const remedy = server.state.may_manage
    ? h("a.button.primary", { href: "#models" }, "Get a model")
    : h("p.quiet", "Ask whoever runs this server to download one.");
  return h("div.welcome", icon("basket"), h("h2", "No model to chat with yet"), remedy);
}

/** Keeps the end in view as the answer grows, unless the user has scrolled up. */
function followEnd(scroller) {
  let [following, lastTop] = [true, 0];
  scroller.onscroll = () => {
    const nearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
    following = nearEnd || (following && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  };
  const sizes = new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight));
  for (const element of [scroller, scroller.firstChild]) sizes.observe(element); // a phone's keyboard shrinks the first
}

export function chatView() {
  const chat = conversations.open;
  if (!chat || !server.models) return alert(server.modelsProblem);
  const transcript = {
    key: chat.id,
    id: "transcript",
    tabindex: 0,
    role: "region",
    "aria-label": "Conversation",
    mounted: followEnd,
  };
  return [
    h("h1.unseen", "Chat"),
    toolbar(chat),
    sidebar(chat),
    h(
      "div.conversation",
      { key: "conversation", ...takingPictures(chat) },
      unfolded.settings && systemPrompt(chat),
      alert(conversations.problem),
      h("div", transcript, h("div.column", chat.turns.length ? turns(chat) : welcome(chat))),
      composer(chat),
    ),
  ];
}
