// Draws the turns of a conversation, and lets the user edit one or ask for the last answer again.

import { answer, mayAnswer, modelOf } from "./answer.js";
import { answering, branch, save } from "./conversations.js";
import { h } from "./dom.js";
import { count, plural, rate } from "./format.js";
import { markdown } from "./markdown.js";
import { redrawAndFocus } from "./screen.js";
import { runnersOf } from "./server.js";
import { alert, button, copyButton, iconButton, submitted } from "./widgets.js";

const parsed = new WeakMap(); // by turn and field: the text, and its Markdown
let editing = null;

function prose(turn, field) {
  const known = parsed.get(turn) ?? {};
  if (known[field]?.text !== turn[field]) known[field] = { text: turn[field], shown: markdown(turn[field]) };
  parsed.set(turn, known);
  return known[field].shown;
}

function retry(chat) {
  chat.turns.pop();
  answer(chat);
  redrawAndFocus("#message");
}

function edit(turn) {
  editing = turn;
  redrawAndFocus(turn ? "#edited" : "#message");
}

const hasLaterQuestion = (chat, index) => chat.turns.length > index + 2;

function finishEdit(chat, index, content) {
  const turn = chat.turns[index];
  if (turn.role === "assistant") {
    Object.assign(turn, { content, ending: "edited", usage: null, problem: null });
    save(chat);
  } else {
    if (!mayAnswer(chat) || !(content.trim() || turn.pictures.length)) return;
    const turns = [...chat.turns.slice(0, index), { ...turn, content }];
    answer(hasLaterQuestion(chat, index) ? branch(turns) : Object.assign(chat, { turns }));
  }
  edit(null);
}

/** Enter sends, but not with Shift, not while an input method composes, and not on a touch screen's keyboard. */
export function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}

function editor(chat, turn, index) {
  const asks = turn.role === "user";
  const onkeydown = (event) => (event.key === "Escape" ? edit(null) : sendOnEnter(event));
  return h(
    "form.editor",
    { onsubmit: submitted(({ edited }) => finishEdit(chat, index, edited.value)) },
    h("textarea", {
      id: "edited",
      "aria-label": "Edit the message",
      onkeydown,
      mounted: (area) => (area.value = turn.content),
    }),
    asks &&
      hasLaterQuestion(chat, index) &&
      h("p.quiet", "This starts a new conversation from here, and keeps the old one."),
    h(
      "div.actions",
      button("Cancel", () => edit(null)),
      h("button.primary", { disabled: asks && !mayAnswer(chat) }, asks ? "Send" : "Save"),
    ),
  );
}

function figures({ eval_count, eval_duration, prompt_eval_count, prompt_cached_count }) {
  const speed = eval_count > 1 && eval_duration && `${rate((eval_count / eval_duration) * 1e9)} tokens a second`;
  const cached = `${count(prompt_cached_count)} of ${count(prompt_eval_count)} prompt tokens cached`;
  return [plural(eval_count, "token"), speed, cached].filter(Boolean).join(" · ");
}

function remarks({ ending, usage }) {
  return [
    !ending && "Stopped before the end.",
    ending === "edited" && "Edited by you.",
    ending === "length" && "The answer reached its limit of length, so it is cut off.",
    usage?.truncated_messages &&
      `The conversation is too long, so the model missed ${plural(usage.truncated_messages, "early message")}.`,
  ].map((remark) => remark && h("p.remark", remark));
}

function reply(chat, turn, open) {
  const model = modelOf(chat);
  const waiting = model && !runnersOf(model).length ? "Loading the model…" : "Waiting for the answer…";
  const summary = open && !turn.content ? h("summary.working", "Thinking…") : h("summary", "Thinking");
  return [
    turn.thinking && h("details.thinking", summary, prose(turn, "thinking")),
    turn.content && prose(turn, "content"),
    open ? !turn.content && !turn.thinking && h("p.quiet.working", waiting) : [alert(turn.problem), remarks(turn)],
  ];
}

function question({ content, pictures }) {
  const shown = pictures.map(({ url, name }) => h("img", { src: url, alt: name }));
  return [shown.length > 0 && h("div.pictures", shown), content && h("p.bubble", { dir: "auto" }, content)];
}

function article(chat, turn, index) {
  const [asks, last, busy] = [turn.role === "user", index === chat.turns.length - 1, answering.has(chat)];
  const footer = h(
    "footer",
    turn.content && copyButton("Copy", turn.content),
    !busy && iconButton("edit", "Edit", () => edit(turn), { key: "edit" }),
    !asks && last && iconButton("retry", "Retry", () => retry(chat), { key: "retry", disabled: !mayAnswer(chat) }),
    turn.usage && h("span.usage.quiet", figures(turn.usage)),
  );
  const content = [asks ? question(turn) : reply(chat, turn, last && busy), !(last && busy) && footer];
  return h(
    `article.${turn.role}`,
    { key: index },
    asks ? h("h2.unseen", "You") : h("h2.speaker.name", turn.model),
    turn === editing && !busy ? editor(chat, turn, index) : content,
  );
}

export const turns = (chat) => chat.turns.map((turn, index) => article(chat, turn, index));
