// Markdown's blocks, as models write them. Any text is accepted, also one that is cut off in mid-answer.

import { codeBlock } from "./code.js";
import { h } from "./dom.js";
import { inline } from "./inline.js";

const DEEPEST = 12;
const MOST_COLUMNS = 64;
const FENCE = /^( *)(`{3,}(?!`)(?=[^`]*$)|~{3,}) *(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) {1,4}/;

const isBlank = (line) => !/\S/.test(line);
const indentOf = (line) => line.search(/[^ ]|$/);
const unindented = (line, most) => line.slice(Math.min(most, indentOf(line)));
const opensBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));

function endOf(lines, from, belongs) {
  let end = from;
  while (end < lines.length && belongs(lines[end], end)) end += 1;
  return end;
}

// Each reader returns an element and the index of the line after it, or nothing if the block is not of its kind.

function fenced(lines, at) {
  const [, indent, fence, language] = lines[at].match(FENCE) ?? [];
  if (!fence) return null;
  const closes = (line) =>
    line.trim().startsWith(fence) && !line.trim().replaceAll(fence[0], "") && indentOf(line) < indent.length + 4;
  const end = endOf(lines, at + 1, (line) => !closes(line));
  const code = lines.slice(at + 1, end).map((line) => unindented(line, indent.length));
  return [codeBlock(code.join("\n"), language), end + 1];
}

function heading(lines, at) {
  const [, level, text] = lines[at].match(HEADING) ?? [];
  return level && [h(`h${Math.min(6, level.length + 2)}`, inline(text)), at + 1]; // below the page's own headings
}

const rule = (lines, at) => RULE.test(lines[at]) && [h("hr"), at + 1];

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  return (
    end > at && [
      h(
        "blockquote",
        blocks(
          lines.slice(at, end).map((line) => line.replace(QUOTE, "")),
          depth + 1,
        ),
      ),
      end,
    ]
  );
}

function list(lines, at, depth) {
  const [, , firstMark] = lines[at].match(ITEM) ?? [];
  if (!firstMark) return null;
  const ordered = firstMark.length > 1;
  const items = [];
  for (let match; (match = lines[at]?.match(ITEM)) && match[2].length > 1 === ordered && !RULE.test(lines[at]);) {
    const [lead, indent] = match;
    const end = endOf(
      lines,
      at + 1,
      (line) => isBlank(line) || indentOf(line) >= indent.length + 2 || line[0] === "\t",
    );
    const rest = lines
      .slice(at + 1, end)
      .map((line) => (line[0] === "\t" ? line.slice(1) : unindented(line, lead.length)));
    const first = lines[at].slice(lead.length).replace(/^\[([ xX])\] /, (_, done) => (done === " " ? "☐ " : "☑ "));
    items.push(h("li", blocks([first, ...rest], depth + 1)));
    at = end;
  }
  return [ordered ? h("ol", { start: parseInt(firstMark) }, items) : h("ul", items), at];
}

const cellsOf = (line) =>
  line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/)
    .map((cell) => cell.trim());

function opensTable(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return false;
  const rules = cellsOf(lines[at + 1]);
  return rules.length <= MOST_COLUMNS && rules.every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, at) {
  if (!opensTable(lines, at)) return null;
  const sides = cellsOf(lines[at + 1]).map((cell) =>
    !cell.endsWith(":") ? null : cell.startsWith(":") ? "centred" : "right",
  );
  const cell = (tag, text, index) => h(tag, { class: sides[index] }, inline(text.replaceAll("\\|", "|")));
  const row = (tag, line) =>
    h(
      "tr",
      cellsOf(line).map((text, index) => cell(tag, text, index)),
    );
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row("td", line));
  return [h("div.table", { tabindex: 0 }, h("table", h("thead", row("th", lines[at])), h("tbody", body))), end];
}

function paragraph(lines, at) {
  const end = endOf(lines, at + 1, (line, index) => !isBlank(line) && !opensBlock(line) && !opensTable(lines, index));
  return [h("p", inline(lines.slice(at, end).join("\n"))), end];
}

function blocks(lines, depth) {
  const readers = depth < DEEPEST ? [fenced, heading, rule, quote, list, table, paragraph] : [paragraph];
  const found = [];
  for (let at = 0; (at = endOf(lines, at, isBlank)) < lines.length;) {
    const [element, end] = readers
      .values()
      .map((read) => read(lines, at, depth))
      .find(Boolean);
    found.push(element);
    at = end;
  }
  return found;
}

export const markdown = (text) => h("div.prose", { dir: "auto" }, blocks(text.split(/\r\n?|\n/), 0));
