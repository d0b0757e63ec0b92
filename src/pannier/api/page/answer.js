// Has the model answer a conversation, into a new last turn. That turn's `ending` is "stop", "length" or "error" once
// the answer is over. One that has none was stopped, by the user or by a reload.

import { stream } from "./api.js";
import { answering, save } from "./conversations.js";
import { announce, redraw } from "./screen.js";
import { canChat, runnersOf, server } from "./server.js";

const SAVE_EVERY_MS = 1000;
const MOST_AT_ONCE = 2; // a browser opens only six connections to a server

document.addEventListener("visibilitychange", () => answering.keys().forEach((chat) => save(chat)));

/** The conversation's model. One that has not begun falls back on a model that is loaded, or else on any. */
export function modelOf(chat) {
  const able = (server.models ?? []).filter(canChat);
  const chosen = able.find((model) => model.name === chat.model);
  return chosen || chat.turns.length ? chosen : (able.find((model) => runnersOf(model).length) ?? able[0]);
}

export const mayAnswer = (chat) => Boolean(modelOf(chat)) && !answering.has(chat) && answering.size < MOST_AT_ONCE;

function body(chat) {
  const said = chat.turns.filter((turn) => turn.role === "user" || turn.content);
  const messages = said.map(({ role, content, thinking, pictures = [] }) => {
    return { role, content, thinking, images: pictures.map((picture) => picture.url.split(",")[1]) };
  });
  if (chat.system.trim()) messages.unshift({ role: "system", content: chat.system });
  return { model: chat.model, messages, think: chat.think ? undefined : false };
}

export async function answer(chat) {
  const asked = body(chat);
  const turn = { role: "assistant", model: chat.model, content: "", thinking: "" };
  const controller = new AbortController();
  chat.turns.push(turn);
  answering.set(chat, controller);
  redraw();
  save(chat);
  const saving = setInterval(() => save(chat), SAVE_EVERY_MS);
  try {
    for await (const { message, ...rest } of stream("api/chat", asked, controller.signal, (step) => step.done)) {
      turn.content += message.content;
      turn.thinking += message.thinking ?? "";
      if (rest.done) Object.assign(turn, { ending: rest.done_reason, usage: rest });
      redraw();
    }
    announce(`${turn.model} answered: ${turn.content}`);
  } catch (error) {
    if (controller.signal.aborted) announce("Stopped.");
    else Object.assign(turn, { ending: "error", problem: error.message });
  }
  clearInterval(saving);
  answering.delete(chat);
  redraw();
  await save(chat);
}
