"""Ollama's Go templates. This is the only module that knows gotpl."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from functools import cached_property
from typing import Any

import gotpl
from gotpl.parse.nodes import ActionNode, ParsedTemplate
from gotpl.parse.parser import parse_template
from gotpl.runtime.gofmt import sprintf
from msgspec.structs import replace

from pannier.chat import budget
from pannier.chat.request import Message
from pannier.chat.templates import go_values
from pannier.chat.templates.histories import late_system_as_user, merged
from pannier.chat.templates.interface import Conversation
from pannier.chat.templates.levels import COMMON, Levels
from pannier.errors import InvalidRequestError

_BLOCK_EDGE = re.compile(rb"\{\{-?\s*(?:(?:if|range|with|block|define)\b|(end)\b)")
_LATE_SYSTEM = Conversation(
    (Message("user", "a"), Message("assistant", "b"), Message("system", "sample_late"), Message("user", "c"))
)


class GoTemplate:
    continues = True

    def __init__(self, source: str) -> None:
        self.source = source
        try:
            names = _names(_parse(source))
            self.levels = Levels(COMMON, "medium") if "ThinkLevel" in names else Levels()
            self._takes_messages = "Messages" in names
            if not self._takes_messages and "Response" not in names:
                source += "{{ .Response }}"
            self._whole = _compile(source)
            self._last_turn = self._whole if self._takes_messages else _compile(_up_to_response(source))
        except Exception as error:  # gotpl lets Python's own errors through
            raise InvalidRequestError(f"the template cannot be read: {error!s:.300}") from None

    @cached_property
    def _shows_late_system(self) -> bool:
        with suppress(InvalidRequestError):
            return "sample_late" in self._render(_LATE_SYSTEM, 1)
        return False

    def render(self, conversation: Conversation, *, open_answer: bool = True) -> str:
        """A Go template decides for itself, by the last role, whether to open an answer."""
        given = conversation.messages
        # System text that came after an answer stays in its place: at the front it would spoil the cached prefix.
        late = next((index for index, message in enumerate(given) if message.role == "assistant"), len(given))
        if any(message.role == "system" for message in given[late:]) and not self._shows_late_system:
            conversation = replace(conversation, messages=late_system_as_user(given, late))
        return self._render(conversation, late)

    def _render(self, conversation: Conversation, late: int) -> str:
        messages = merged(conversation.messages)
        common = _common_values(conversation, self.levels)
        if self._takes_messages:
            system = "\n\n".join(
                message.content for message in conversation.messages[:late] if message.role == "system"
            )
            values = {"Messages": [go_values.message(message) for message in messages], "System": system}
            return _execute(self._whole, common | values)
        *earlier, last = _turns(messages)
        texts = [_execute(self._whole, common | turn) for turn in earlier]
        return "".join(texts) + _execute(self._last_turn, common | last)

    def insert(self, prefix: str, suffix: str) -> str:
        """The prompt for filling in the middle."""
        values = _common_values(Conversation(()), self.levels) | {"Prompt": prefix, "Suffix": suffix}
        return _execute(self._last_turn, values)


def _common_values(conversation: Conversation, levels: Levels) -> dict[str, Any]:
    think = conversation.think
    return {
        **conversation.variables,
        **dict.fromkeys(("System", "Prompt", "Suffix", "Response"), ""),
        "Messages": [],
        "Tools": go_values.tools(conversation.tools),
        "Think": bool(think),
        "ThinkLevel": (levels.nearest(str(think)) or "medium") if think else "",
        "IsThinkSet": think is not None,
    }


def _turns(messages: list[Message]) -> list[dict[str, str]]:
    """Group messages for a template that renders one system text, prompt and response at a time."""
    order = ("System", "Prompt", "Response")
    turns: list[dict[str, str]] = [{}]
    for message in messages:
        place = {"system": 0, "assistant": 2}.get(message.role, 1)
        if any(field in turns[-1] for field in order[place:]):
            turns.append({})
        turns[-1][order[place]] = message.content
    return turns


def _execute(template: gotpl.Template, values: dict[str, Any]) -> str:
    output = _Output()
    try:
        template.render_to(output, values)  # type: ignore[arg-type]
    except Exception as error:  # gotpl lets Python's own errors through
        raise InvalidRequestError(f"the template fails on these messages: {error!s:.300}") from None
    return "".join(output.pieces)


class _Output:
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self._size = 0

    def write(self, text: str) -> int:
        self._size += len(text)
        budget.check_size(self._size)
        self.pieces.append(text)
        return len(text)


class _Clock:
    """Stands in for gotpl's budget, which only counts: it reads these at each iteration and nested template."""

    max_output_chars = max_function_calls = None

    @property
    def max_iterations(self) -> None:
        budget.check_time()

    @property
    def max_template_depth(self) -> int:
        budget.check_time()
        return 50


def _compile(source: str) -> gotpl.Template:
    """Pipe every printed value through `_print`: gotpl has no other way to print a map or a list as JSON."""
    ends = sorted(action.pipeline.end for action in _printing_actions(_parse(source)))
    text = source.encode()  # gotpl's offsets count bytes
    pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]
    return gotpl.Template(
        b" | _print".join(pieces).decode(),
        functions=_FUNCTIONS,
        sandbox=gotpl.SandboxPolicy(
            allow_functions=_FUNCTIONS,
        ),
        budget=_Clock(),  # type: ignore[arg-type]
    )


def _up_to_response(source: str) -> str:
    """The template without what follows the response, which the model is about to write."""
    ends = [action.end for action in _printing_actions(_parse(source)) if "Response" in _names(action)]
    if not ends:
        return source
    head = source.encode()[: min(ends)]
    open_blocks = sum(-1 if end else 1 for end in _BLOCK_EDGE.findall(head))
    return head.decode() + "{{ end }}" * open_blocks


def _parse(source: str) -> ParsedTemplate:
    return parse_template(source, functions=_FUNCTIONS)


def _walk(node: Any) -> Iterator[Any]:
    if isinstance(node, tuple):
        for item in node:
            yield from _walk(item)
    elif dataclasses.is_dataclass(node):
        yield node
        for field in dataclasses.fields(node):
            yield from _walk(getattr(node, field.name))


def _names(tree: Any) -> set[str]:
    return {name for node in _walk(tree) for name in getattr(node, "fields", ())}


def _printing_actions(tree: Any) -> Iterator[ActionNode]:
    return (node for node in _walk(tree) if isinstance(node, ActionNode) and not node.pipeline.declarations)


def _printf(pattern: str, *values: Any) -> str:
    printable = [go_values.printable(value) for value in values]
    budget.check_format(pattern, printable)
    return sprintf(pattern, *printable)


def _print(*values: Any) -> str:
    """As in Go, a space goes between two values of which neither is a string."""
    gaps = [
        i > 0 and not isinstance(values[i - 1], str) and not isinstance(value, str) for i, value in enumerate(values)
    ]
    return _printf("".join(" %v" if gap else "%v" for gap in gaps), *values)


def _json(value: Any) -> str:
    text = go_values.to_json(value)
    budget.check_size(len(text))
    return text


def _escaping(name: str) -> Callable[..., str]:
    """Go's own function, held to the budget: escaping its own result again doubles a text."""
    template = gotpl.Template(f"{{{{ {name} . }}}}")

    def escape(*values: Any) -> str:
        text = _print(*values)
        budget.check_size(6 * len(text))
        return template.render(text)

    return escape


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "_print": go_values.printable,
    "print": _print,
    "printf": _printf,
    "println": lambda *values: _printf(" ".join(["%v"] * len(values)) + "\n", *values),
    "json": _json,
    "toTypeScriptType": go_values.typescript_type,
    "currentDate": lambda *ignored: date.today().isoformat(),
    "yesterdayDate": lambda *ignored: (date.today() - timedelta(days=1)).isoformat(),
    **{name: _escaping(name) for name in ("html", "js", "urlquery")},
}
