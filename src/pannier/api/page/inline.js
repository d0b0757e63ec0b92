// Markdown within a paragraph. HTML stays text, and an image becomes a link, so nothing is fetched.

import { h } from "./dom.js";

const DEEPEST = 16;
const TOKEN = [
  /\\(?<escaped>[\\`*_~|#<>$.!+-])/, // not brackets: models write formulas between \( and \)
  /(?<ticks>`+)/,
  /(?<run>\*+|_+|~+)/,
  /(?<image>!?)\[(?<label>[^[\]\n]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,100}\)){1,2000})(?: "[^"\n]{0,300}")?\)/,
  /<(?<enclosed>https?:\/\/[^\s<>]{1,2000})>/,
  /(?<bare>https?:\/\/(?:[^\s<>()`*]|\([^\s()]{0,100}\)){1,2000}(?<![.,;:!?'"_~\]]))/,
  /(?<newline>\n|<br ?\/?>)/,
]
  .map((pattern) => pattern.source)
  .join("|");

function link(target, content) {
  const url = URL.parse(target);
  if (!["http:", "https:", "mailto:"].includes(url?.protocol)) return null;
  return h("a", { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" }, content);
}

/** Finds the next run of exactly as many backticks. A length that was not found is not looked for again. */
function codeEnd(text, ticks, from, unclosed) {
  if (unclosed.has(ticks)) return -1;
  const closer = new RegExp(`(?<!\`)\`{${ticks.length}}(?!\`)`, "g");
  closer.lastIndex = from;
  const end = closer.exec(text)?.index ?? -1;
  if (end < 0) unclosed.add(ticks);
  return end;
}

/** Closes the emphasis that a run of `*`, `_` or `~` can close, and opens one with what is left of it. */
function emphasise(run, before, after, parts, openers) {
  const mark = run[0];
  const isWord = (character) => /[\p{L}\p{N}]/u.test(character);
  if (run.length > 3 || (mark === "~" && run.length !== 2)) return parts.push(run);
  const insideWord = isWord(before) && isWord(after);
  if (insideWord && run !== "**") return parts.push(run); // snake_case, and 2*3*4
  let left = run.length;
  while (left && /\S/.test(before) && !(mark === "_" && isWord(after))) {
    const index = openers.findLastIndex((opener) => parts[opener][0] === mark);
    if (index < 0) break;
    const at = openers[index];
    const used = Math.min(2, left, parts[at].length);
    const element = h(mark === "~" ? "del" : used === 2 ? "strong" : "em", parts.splice(at + 1));
    parts[at] = parts[at].slice(used);
    parts.push(element);
    openers.length = parts[at] ? index + 1 : index;
    left -= used;
  }
  if (left && /\S/.test(after) && !(mark === "_" && isWord(before)) && openers.length < DEEPEST)
    openers.push(parts.length);
  parts.push(mark.repeat(left));
}

export function inline(text, inLink = false) {
  const [parts, openers, unclosed] = [[], [], new Set()];
  const tokens = new RegExp(TOKEN, "g");
  let done = 0;
  for (let match; (match = tokens.exec(text)); done = tokens.lastIndex) {
    const { escaped, ticks, run, image, label, target, enclosed, bare, newline } = match.groups;
    const end = ticks ? codeEnd(text, ticks, tokens.lastIndex, unclosed) : -1;
    parts.push(text.slice(done, match.index));
    if (escaped) parts.push(escaped);
    else if (newline) parts.push(h("br"));
    else if (run) emphasise(run, text[match.index - 1] ?? " ", text[tokens.lastIndex] ?? " ", parts, openers);
    else if (end >= 0) {
      parts.push(h("code", text.slice(tokens.lastIndex, end).replace(/^ (.+) $/s, "$1")));
      tokens.lastIndex = end + ticks.length;
    } else if (ticks || inLink) parts.push(match[0]);
    else if (target) parts.push(link(target, [image && "Image: ", inline(label || target, true)]) ?? match[0]);
    else parts.push(link(enclosed ?? bare, enclosed ?? bare) ?? match[0]);
  }
  return [...parts, text.slice(done)];
}
