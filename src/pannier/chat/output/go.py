"""Infers tags from the text that a Go template writes around `.Thinking` and `.ToolCalls`."""

import re
from dataclasses import dataclass, field

from pannier.chat.output.syntax import Calls, Envelope, Maybe, Name, Object, Thinking

_ACTION = re.compile(r"\{\{(-\s)?(.*?)(\s-)?\}\}", re.DOTALL)
_NAME, _ARGUMENTS = "\0n", "\0a"
_LONGEST_CALL = 1000
_ENVELOPE = re.compile(
    rf'(?P<before>[^{{\0]*?)(?P<list>\[\s*)?(,\s*)?\{{[^\0]*?"(?P<name>\w+)":\s*"?{_NAME}'
    rf'[^\0]*?"(?P<arguments>\w+)":\s*{_ARGUMENTS}[^\0]*\}},?(\s*\])?(?P<after>[^\0]*)'
)
_NAMED = re.compile(rf"(?P<before>[^\0]*[^\0\s][^\0]*){_NAME}(?P<middle>[^\0]*){_ARGUMENTS}(?P<after>[^\0]*)")


@dataclass
class _Block:
    """One branch of an `if`, `range` or `with`; or, with no body, any other action."""

    action: str
    body: list[str | _Block] = field(default_factory=list)
    parent: _Block | None = None


def thinking(template: str) -> Thinking | None:
    """Return the first and last text of the block that prints `.Thinking` for each message."""
    for block in _blocks(template):
        if block.parent and not block.body and re.search(r"\.Thinking\b", block.action) and _per_message(block):
            first, last = block.parent.body[0], block.parent.body[-1]
            if isinstance(first, str) and isinstance(last, str) and first.strip() and last.strip():
                return Thinking(first.strip(), last.strip())
    return None


def calls(template: str) -> Calls | None:
    """Return the shape of what the template prints `if .ToolCalls`."""
    for block in _blocks(template):
        if not re.match(r"(else )?(if|with|range)\b.*\.ToolCalls\b", block.action):
            continue
        text = _printed(block)[:_LONGEST_CALL]
        if found := _ENVELOPE.fullmatch(text):
            envelope = Envelope(found["name"], found["arguments"], listed=bool(found["list"]))
            marker = (found["before"].lstrip(),) if found["before"].strip() else ()
            return Calls((*marker, envelope, _closing(found)))
        if found := _NAMED.fullmatch(text):
            return Calls((found["before"].lstrip(), Name(), found["middle"], Object(), _closing(found)))
    return None


def _closing(found: re.Match[str]) -> Maybe:
    """Not forced, since the text after a call may include the end of the turn."""
    return Maybe(found["after"].rstrip(), forced=False)


def _blocks(template: str) -> list[_Block]:
    """Return every action, in order, each linked to the branch that it stands in."""
    current = root = _Block("")
    blocks: list[_Block] = []
    at, trim = 0, False
    for found in _ACTION.finditer(template):
        text = template[at : found.start()]
        text = text.lstrip() if trim else text
        if text := text.rstrip() if found[1] else text:
            current.body.append(text)
        at, trim, action = found.end(), bool(found[3]), found[2].strip()
        if re.match(r"(end|else)\b", action):
            current = current.parent or root
        if action != "end" and not action.startswith("/*"):
            blocks.append(_Block(action, parent=current))
            current.body.append(blocks[-1])
            if re.match(r"(if|else|range|with|define|block)\b", action):
                current = blocks[-1]
    return blocks


def _per_message(block: _Block | None) -> bool:
    while block and not re.match(r"range\b.*\.Messages\b", block.action):
        block = block.parent
    return block is not None


def _printed(block: _Block) -> str:
    """Return a block's text as if every branch were taken once, with a call's name and arguments marked."""
    pieces = []
    pending = block.body[::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            pieces.append(item)
        elif item.body:
            pending += item.body[::-1]
        elif ".Function.Name" in item.action:
            pieces.append(_NAME)
        elif ".Function.Arguments" in item.action:
            pieces.append(_ARGUMENTS)
    return "".join(pieces)
