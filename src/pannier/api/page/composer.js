// Where the next message is written, with its pictures.

import { answer, mayAnswer, modelOf } from "./answer.js";
import { answering, showInAddress } from "./conversations.js";
import { h } from "./dom.js";
import { size } from "./format.js";
import { redraw, redrawAndFocus } from "./screen.js";
import { sendOnEnter } from "./turns.js";
import { alert, iconButton, submitted } from "./widgets.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const LARGEST_BYTES = 20 * 2 ** 20; // every picture is sent again with each turn

const draft = { text: "", pictures: [], problem: "" };

const sees = (chat) => modelOf(chat)?.capabilities.includes("vision");
const BLIND = "This model cannot see pictures. Choose one that can.";

async function picture(file) {
  if (!TYPES.includes(file.type)) throw new Error(`“${file.name}” is not a PNG, JPEG, WebP or GIF picture.`);
  if (file.size > LARGEST_BYTES)
    throw new Error(`“${file.name}” is over ${size(LARGEST_BYTES)}. Attach a smaller copy.`);
  const damaged = new Error(`“${file.name}” cannot be read as a picture. Save it again, or attach another.`);
  (await createImageBitmap(file).catch(() => Promise.reject(damaged))).close();
  return new Promise((resolve, reject) => {
    const onload = ({ target }) => resolve({ name: file.name, url: target.result });
    Object.assign(new FileReader(), { onload, onerror: () => reject(damaged) }).readAsDataURL(file);
  });
}

async function attach(chat, files) {
  const read = sees(chat) ? await Promise.allSettled(files.map(picture)) : [{ reason: new Error(BLIND) }];
  draft.pictures.push(...read.flatMap(({ value }) => value ?? []));
  draft.problem = read.flatMap(({ reason }) => reason?.message ?? []).join(" ");
  redrawAndFocus("#message");
}

/** Handlers for the element on which pictures may be dropped or pasted. */
export function takingPictures(chat) {
  const take = (event, { files }) => {
    if (!files.length) return;
    event.preventDefault();
    attach(chat, [...files]);
  };
  return {
    ondragover: (event) => void (event.dataTransfer.types.includes("Files") && event.preventDefault()),
    ondrop: (event) => take(event, event.dataTransfer),
    // Text from a word processor comes with a picture of itself.
    onpaste: (event) => void (event.clipboardData.types.includes("text/plain") || take(event, event.clipboardData)),
  };
}

function send(chat) {
  if (answering.has(chat) || !modelOf(chat) || !(draft.text.trim() || draft.pictures.length)) return;
  if (!mayAnswer(chat)) draft.problem = "Two other conversations are being answered. Wait for one, or stop it.";
  else if (draft.pictures.length && !sees(chat)) draft.problem = BLIND;
  else {
    chat.model = modelOf(chat).name;
    chat.turns.push({ role: "user", content: draft.text, pictures: draft.pictures });
    Object.assign(draft, { text: "", pictures: [], problem: "" });
    document.getElementById("message").value = ""; // at once, before the next key is pressed
    showInAddress();
    answer(chat);
  }
  redraw(() => document.querySelector("#transcript article:last-child")?.scrollIntoView(false));
}

function attached(each) {
  const remove = () => {
    Object.assign(draft, { pictures: draft.pictures.filter((other) => other !== each), problem: "" });
    redrawAndFocus("#message");
  };
  return h(
    "div",
    h("img", { src: each.url, alt: each.name }),
    iconButton("close", `Remove ${each.name}`, remove, { class: "square" }),
  );
}

export function composer(chat) {
  const chosen = ({ target }) => {
    attach(chat, [...target.files]);
    target.value = ""; // so that the same file can be chosen again
  };
  const choose = () => (sees(chat) ? document.getElementById("files").click() : attach(chat, []));
  const area = { id: "message", "aria-label": "Message", placeholder: "Write a message", rows: 1, dir: "auto" };
  const [stopper, round] = [answering.get(chat), { class: "primary square", id: "send" }];
  return h(
    "form.composer",
    { onsubmit: submitted(() => send(chat)) },
    alert(draft.problem),
    draft.pictures.length > 0 && h("div.attached", { key: "attached" }, draft.pictures.map(attached)),
    h(
      "div.box",
      h("input", { id: "files", type: "file", accept: TYPES.join(), multiple: true, hidden: true, onchange: chosen }),
      iconButton("picture", "Attach a picture", choose),
      h("textarea", {
        ...area,
        value: draft.text,
        oninput: ({ target }) => (draft.text = target.value),
        onkeydown: sendOnEnter,
      }),
      stopper
        ? iconButton("stop", "Stop", () => stopper.abort(), round)
        : iconButton("send", "Send", () => send(chat), { ...round, disabled: !modelOf(chat) }),
    ),
  );
}
