"""A schema's regular expressions, in the forms that the validator and a grammar can read."""

import re

_TOKEN = re.compile(r"\\k<\w*>|\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_BACK_REFERENCE = re.compile(r"\\([1-9]|k<\w*>)")
_ONE_CHARACTER = re.compile(r"\[(?!\^)(.+)\]|(\\[dsw\W]|[\w -])")
_ANYTHING = r"[\s\S]*"
_PYTHON_ANCHORS = {r"\A": "^", r"\Z": "$", r"\z": "$"}


def standard(pattern: str) -> str:
    """Without Python's anchors, and without the needless escapes and loose hyphens that most engines forgive."""
    return "".join(_PYTHON_ANCHORS.get(token) or _tidy(token) for token in _TOKEN.findall(pattern))


def _tidy(token: str) -> str:
    def tidied(escape: re.Match[str]) -> str:
        return escape[1] + r"\-" if escape[1] else escape[2] or escape[0]

    return re.sub(r"""(\\[dswDSW])-|\\([_@:!"'%,;<=>` ])|\\.""", tidied, token)


def regular(pattern: str) -> list[str]:
    """Patterns that all match whatever this one matches, and as little else as is easily had."""
    kept: list[str] = []
    leading: list[list[str]] = []  # look-arounds that stand at the very start
    inside: list[str] = []
    depth = entered = 0
    alternates = False
    for token in _TOKEN.findall(pattern):
        if not inside and token in _LOOK_AROUND:
            entered = depth
        depth += token.startswith("(") - (token == ")")
        if inside or token in _LOOK_AROUND:
            inside.append(token)
            if depth == entered:
                if kept == ["^"]:
                    leading.append(inside)
                else:
                    kept.append("(?:)")
                inside = []
        elif token not in (r"\b", r"\B"):
            alternates |= token == "|" and not depth
            kept.append(f"(?:{_ANYTHING})" if _BACK_REFERENCE.fullmatch(token) else token)
    conditions = [] if alternates else [_condition(tokens[0], tokens[1:-1]) for tokens in leading]
    return ["".join(kept), *filter(None, conditions)]


def _condition(kind: str, body: list[str]) -> str:
    """What a look-ahead at the start asks of the whole text, or "" if that is not simple."""
    if kind == "(?=":
        return "" if "|" in body else "^" + "".join(body).removeprefix("^")
    match body[body[:1] == ["^"] :] if kind == "(?!" else []:
        case [first] if others := _complement(first):
            return f"^(?:{others}{_ANYTHING})?$"
        case [only, "*", "$"] if others := _complement(only):
            return others
    return ""


def _complement(token: str) -> str:
    found = _ONE_CHARACTER.fullmatch(token)
    return f"[^{found[1] or found[2]}]" if found else ""
