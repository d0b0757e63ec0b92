// Which conversation is open, and which others there are.
// A conversation is {id, owner, title, model, system, think, turns}, and a turn {role, content, pictures, thinking}.

import { queue } from "./api.js";
import { deleteChat, listChats, loadChat, newId, saveChat } from "./history.js";
import { redraw } from "./screen.js";
import { server } from "./server.js";

export const conversations = { open: null, titles: [], problem: "" };

/** The conversations that are being answered, each with what stops it. */
export const answering = new Map();

const inTurn = queue();
const deleted = new WeakSet();
let wanted = null;

/** One that was held with no key belongs to whoever uses this browser. */
const isMine = ({ owner }) => !owner || owner === server.state?.owner;

function stored(action) {
  return inTurn(async () => {
    try {
      await action();
      conversations.titles = (await listChats()).filter(isMine);
    } catch (error) {
      const remedy =
        error?.name === "QuotaExceededError" ? "Delete some to make room" : "Allow this site to store data";
      conversations.problem = `This browser could not keep your conversations, so a reload may lose them. ${remedy}.`;
    }
    redraw();
  });
}

export const refreshTitles = () => stored(() => {});

/** Keeps the open conversation in the address, so that a reload comes back to it. */
export function showInAddress() {
  const { open } = conversations;
  const address = open.turns.length ? `#chat?id=${open.id}` : "#chat";
  if (location.hash.startsWith("#chat") && location.hash !== address) history.replaceState(null, "", address);
}

export function save(chat) {
  chat.title = chat.turns[0]?.content.trim().replace(/\s+/g, " ").slice(0, 100) || "A picture";
  return stored(async () => {
    if (chat.turns.length && !deleted.has(chat)) await saveChat(chat);
    conversations.problem = "";
    if (chat === conversations.open && !wanted) showInAddress();
  });
}

export function startNew(model = conversations.open?.model) {
  wanted = null;
  conversations.open = { id: newId(), owner: server.state.owner, model, system: "", think: true, turns: [] };
  showInAddress();
  redraw();
}

/** Goes on in a copy with these turns. The conversation as it was stays in the list. */
export function branch(turns) {
  conversations.open = { ...conversations.open, id: newId(), turns: structuredClone(turns) };
  showInAddress();
  return conversations.open;
}

export async function open(id) {
  if (id === wanted) return;
  wanted = id;
  let chat = answering.keys().find((each) => each.id === id);
  if (!chat) await stored(async () => (chat = await loadChat(id)));
  if (id !== wanted) return;
  wanted = null;
  if (chat && isMine(chat)) conversations.open = chat;
  else startNew();
  redraw();
}

export function remove(id) {
  for (const chat of [conversations.open, ...answering.keys()].filter((each) => each.id === id)) {
    deleted.add(chat);
    answering.get(chat)?.abort();
  }
  if (conversations.open.id === id) startNew();
  return stored(() => deleteChat(id));
}
