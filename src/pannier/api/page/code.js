// A block of code, with the comments, strings, numbers and keywords that most languages have in common picked out.

import { h } from "./dom.js";
import { copyButton } from "./widgets.js";

const LONGEST_COLOURED = 20_000;
const KEYWORDS = `as async await break case catch class const continue def defer do done elif else enum except export
  extends false False fi finally fn for from func function if impl import in interface lambda let match mut new nil None
  null package private pub public raise return static struct switch then throw true True try type use var void while
  with yield SELECT FROM WHERE JOIN GROUP ORDER BY INSERT UPDATE DELETE CREATE`.split(/\s+/);
const COMMENTS = [
  [/^(py|python|sh|bash|zsh|shell|ruby|rb|r|perl|ya?ml|toml|dockerfile|powershell)$/, /(?<!\S)#.*/],
  [
    /^([jt]sx?|javascript|typescript|json|c|cpp|c\+\+|cs|csharp|java|kotlin|swift|go|rust|rs|php|css)$/,
    /\/\/.*|\/\*[^]*?(?:\*\/|$)/,
  ],
  [/^(sql|lua|haskell)$/, /--.*/],
];
const STRING = /"""[^]*?(?:"""|$)|"(?:[^"\\\n]|\\.)*"?|(?<![&<])'(?:[^'\\\n]|\\.){0,200}'/;
const KINDS = ["comment", "string", "number", "keyword"];

function coloured(code, language) {
  const [, comment] = COMMENTS.find(([languages]) => languages.test(language.toLowerCase())) ?? [];
  if (!comment || code.length > LONGEST_COLOURED) return code;
  const patterns = [comment.source, STRING.source, /\b\d[\w.]*/.source, `\\b(?:${KEYWORDS.join("|")})\\b`];
  // `split` gives the plain text, and then one entry for each kind, of which one is set.
  return code.split(new RegExp(`(${patterns.join(")|(")})`)).map((text, index) => {
    const kind = KINDS[(index % (KINDS.length + 1)) - 1];
    return text && kind ? h(`span.${kind}`, text) : text;
  });
}

export function codeBlock(code, language) {
  const header = h("header", h("span", language), copyButton("Copy the code", code));
  return h("div.code", header, h("pre", { tabindex: 0, dir: "ltr" }, h("code", coloured(code, language))));
}
