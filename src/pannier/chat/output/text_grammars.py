"""Rewrites a custom tool's Lark, so that it holds the text as that stands in a call: raw, or in a JSON string.

llguidance's lexer is greedy and does not back up. A terminal such as `/.*/` would take the start of the marker that
ends the text, or the backslash of the `\\n` that follows it. So a grammar becomes one terminal wherever it can.
"""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial

from pannier.chat.output.schemas import compile_error

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_TOKEN = re.compile(
    rf"(?P<comment>(?://|#).*)|(?P<range>{_STRING}\s*\.\.\s*{_STRING})|(?P<string>{_STRING}i?)"
    r"|(?P<regex>/(?:\\.|[^/\\])++/[a-z]*)|%import\s+common\.(?P<imported>\w+)(?:\s*->\s*(?P<alias>\w+))?"
    r"|%import\s+common\s*\((?P<several>[\w\s,]*)\)|(?P<dropped>->\s*\w+)|(?P<directive>%\w+)"
    r"|(?:^[ \t]*[?!])?(?P<name>[A-Za-z_][\w-]*)(?:\.-?\d+)?|(?P<other><|~\s*+(?!\d))",
    re.MULTILINE,
)
# A regular expression's operators, and else whatever stands for one character.
_PIECE = re.compile(
    r"\(\?P?<\w+>|\(\?[a-zA-Z-]*[:)]|\{\d*,?\d*\}|\\[AzbB]|[()|*+?^$]"
    r"|(?P<atom>\\[pPxuU]\{[^}]*\}|\\[pP]\w|\\x\w\w|\\u\w{4}|\\.|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]|.)",
    re.DOTALL,
)
_ESCAPED = '"\\' + "".join(map(chr, range(32)))
_UNESCAPED = r'[^"\\\x00-\x1f]'
# Those of Lark's common terminals that can match a character which JSON escapes, or that begins a marker.
_COMMON = {
    "WS": r"/[ \t\f\r\n]+/",
    "WS_INLINE": r"/[ \t]+/",
    "CR": r"/\r/",
    "LF": r"/\n/",
    "NEWLINE": r"/(\r?\n)+/",
    "ESCAPED_STRING": r'/"([^"\\]|\\.)*"/',
    "SH_COMMENT": r"/#[^\n]*/",
    "CPP_COMMENT": r"/\/\/[^\n]*/",
    "SQL_COMMENT": r"/--[^\n]*/",
    "C_COMMENT": r"/\/\*[^*]*\*+([^\/*][^*]*\*+)*\//",
}


def embedded(lark: str, text: str, closing: str, *, in_json: bool) -> str | None:
    """The expression for a text of the grammar and the literal `closing`, or None if there is no safe one.

    `text` is a terminal for all that the call's format can hold. Blocks while the result is compiled.
    """
    with suppress(ValueError, SyntaxError, re.PatternError):
        for candidate in _candidates(lark, text, closing, in_json):
            if not compile_error(f"start: {candidate}"):
                return candidate
    return None


def _candidates(lark: str, text: str, closing: str, in_json: bool) -> Iterator[str]:
    lark = _TOKEN.sub(_spelled_out, lark)
    tokens = list(_TOKEN.finditer(lark))
    if any(token["other"] or token["directive"] not in (None, "%ignore") for token in tokens):
        return
    quoted = _TOKEN.sub(lambda token: _in_json(token[0]), lark) if in_json else lark
    if not any(token["directive"] for token in tokens):
        terminals = _TOKEN.sub(_as_terminal, quoted)  # does not compile if a rule is recursive
        yield f"%lark {{\nstart: WHOLE\nWHOLE: ({_terminal('start')} & {text}) {json.dumps(closing)}\n{terminals}\n}}"
    patterns = {token[0] for token in tokens if token["regex"] or token["range"] or token["string"]}
    if in_json:
        safe = sum(_in_json(pattern) != pattern for pattern in patterns) <= 1
    else:
        safe = not any(_takes(pattern, closing.lstrip()[0]) for pattern in patterns if pattern.startswith("/"))
    if safe:  # a terminal for spaces may have taken the padding
        yield f"%lark {{\n{quoted}\n}} ({json.dumps(closing)} | {json.dumps(closing.lstrip())})"


def _spelled_out(token: re.Match[str]) -> str:
    """Without comments and the marks for Lark's trees, and with each import in one form."""
    if token["imported"]:
        return _imported(token["imported"], token["alias"] or token["imported"])
    if token["several"] is not None:
        return "\n".join(_imported(name, name) for name in re.findall(r"\w+", token["several"]))
    return "" if token["comment"] or token["dropped"] else token["name"] or token[0]


def _imported(name: str, alias: str) -> str:
    return f"{alias}: {_COMMON[name]}" if name in _COMMON else f"%import common.{name} -> {alias}"


def _as_terminal(token: re.Match[str]) -> str:
    if token["imported"]:
        return _imported(token["imported"], _terminal(token["alias"]))
    return _terminal(token["name"]) if token["name"] else token[0]


def _terminal(name: str) -> str:
    return f"T_{name.encode().hex().upper()}"


def _in_json(token: str) -> str:
    """A string, a range or a regular expression, for its text as JSON escapes it. Other tokens stay as they are."""
    if re.fullmatch(f"{_STRING}i?", token):
        literal = token.removesuffix("i")
        escaped = _escape(text := ast.literal_eval(literal))
        return token if escaped == text else json.dumps(escaped, ensure_ascii=False) + token[len(literal) :]
    if token.startswith('"'):
        first, last = (ord(ast.literal_eval(end)) for end in re.findall(_STRING, token))
        if not any(first <= ord(character) <= last for character in _ESCAPED):
            return token
        token = rf"/[\u{first:04x}-\u{min(last, 0xFFFF):04x}]/"
    if not token.startswith("/"):
        return token
    body, _, flags = token[1:].rpartition("/")
    return f"/{_PIECE.sub(partial(_atom_in_json, flags=_dot_flags(token)), body)}/{flags}"


def _atom_in_json(piece: re.Match[str], flags: re.RegexFlag) -> str:
    atom = piece["atom"]
    escapes = [re.escape(_escape(character)) for character in _matched(atom, _ESCAPED, flags)] if atom else []
    if not escapes:
        return piece[0]
    return f"(?:{'|'.join([_UNESCAPED if atom == '.' else f'[{atom}&&{_UNESCAPED}]', *escapes])})"


def _takes(regex: str, character: str) -> bool:
    atoms = (piece["atom"] for piece in _PIECE.finditer(regex[1:].rpartition("/")[0]))
    return any(_matched(atom, character, re.DOTALL) for atom in atoms if atom)


def _dot_flags(regex: str) -> re.RegexFlag:
    """A flag `s` anywhere counts everywhere. That allows a little too much, which the check of the call finds."""
    return re.DOTALL if re.search(r"\(\?[a-z]*s|s[a-z]*\Z", regex) else re.NOFLAG


@lru_cache(maxsize=1024)
def _matched(atom: str, characters: str, flags: re.RegexFlag) -> list[str]:
    """Python has no Unicode classes. The usual ones, letters and numbers, have none of the characters in question."""
    if re.search(r"^\[\^?\[|--|&&|~~|\|\||\[:", atom):
        raise ValueError("Python would misread this class")
    return re.findall(re.sub(r"\\p(\{[LN]\w?\}|[LN])", "a", atom), characters, flags)


def _escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
