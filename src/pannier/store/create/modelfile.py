"""The Modelfile grammar: text to instructions, and back."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pannier.errors import InvalidRequestError

KEYWORDS = (
    "FROM", "ADAPTER", "DRAFT", "TEMPLATE", "SYSTEM", "RENDERER", "PARSER", "REQUIRES", "PARAMETER", "MESSAGE",
    "LICENSE", "CAPABILITY",
)  # fmt: skip
_KEYED = ("PARAMETER", "MESSAGE")
_MARKS = ('"""', '"')
_LINE_END = re.compile(r"\r\n|\r|\n")
_BLOCK = re.compile(r"<<(END\d*)\s*")
_WORD = re.compile(r"\s*(\S*)\s*(.*)", re.DOTALL)


class Instruction(NamedTuple):
    keyword: str
    value: str
    key: str = ""  # a parameter's name or a message's role
    line: int = 0


class ModelfileError(InvalidRequestError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"(line {line}): {problem}")


def parse(text: str) -> list[Instruction]:
    lines = enumerate(_LINE_END.split(text), start=1)
    instructions = []
    for number, line in lines:
        word, rest = _first_word(line.removeprefix("\ufeff"))  # joined files have the mark in the middle
        if not word or word.startswith("#"):
            continue
        keyword = word.upper()
        if keyword not in KEYWORDS:
            raise ModelfileError(
                number,
                f'unknown instruction {word[:40]!r}; use one of {", ".join(KEYWORDS)}, and put """ around long text',
            )
        key, rest = _first_word(rest) if keyword in _KEYED else ("", rest)
        if not rest:
            if keyword in ("SYSTEM", "TEMPLATE", "LICENSE") and not any(line.strip() for _, line in lines):
                break  # nothing follows that could have been meant as the text
            raise ModelfileError(number, f"{keyword} {key}".strip() + " needs a value on the same line")
        instructions.append(Instruction(keyword, _value(rest, number, lines), key.lower(), number))
    return instructions


def render(instructions: Iterable[Instruction]) -> str:
    return "".join(
        " ".join(filter(None, (each.keyword, each.key, _quoted(each.value)))) + "\n" for each in instructions
    )


def _first_word(text: str) -> tuple[str, str]:
    match = _WORD.match(text)
    assert match
    return match[1], match[2]


def _value(start: str, number: int, lines: Iterator[tuple[int, str]]) -> str:
    """The rest of the line or, if that opens a quote, everything up to a line that ends with the same mark."""
    if block := _BLOCK.fullmatch(start):
        return _block(block[1], number, lines)
    mark = next((mark for mark in _MARKS if start.startswith(mark)), None)
    if mark is None:
        return start.rstrip()
    parts = [start.removeprefix(mark)]
    while not parts[-1].rstrip().endswith(mark):
        if (following := next(lines, None)) is None:
            raise ModelfileError(number, f"this {mark} is never closed; the closing {mark} must be last on its line")
        parts.append(following[1])
    return "\n".join(parts).rstrip().removesuffix(mark)


def _block(end: str, number: int, lines: Iterator[tuple[int, str]]) -> str:
    parts: list[str] = []
    for _, line in lines:
        if line.strip() == end:
            return "\n".join(parts)
        parts.append(line)
    raise ModelfileError(number, f"this <<{end} is never closed; end the text with a line that has only {end}")


def _quoted(value: str) -> str:
    *inner_lines, last_line = (line.rstrip() for line in _LINE_END.split(value))
    if value and value == last_line.lstrip() and not value.startswith(('"', "<<")):
        return value
    # There are no escapes: a mark will do only if no inner line ends with it.
    if not value.startswith('"') and not any(line.endswith('"') for line in inner_lines):
        return f'"{value}"'
    if not any(line.endswith('"""') for line in inner_lines):
        return f'"""{value}"""'
    end = next(end for number in itertools.count() if (end := f"END{number or ''}") not in value)
    return "\n".join([f"<<{end}", *_LINE_END.split(value), end])
