"""The tools that a request offers and its choice among them, as Ollama and OpenAI spell them."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from pannier.api import body
from pannier.chat.request import TextGrammar, Tool, ToolCall, ToolChoice
from pannier.errors import InvalidRequestError

Mode = Literal["auto", "none", "required", "any", ""]

_MODES: dict[str, Literal["auto", "none", "required"]] = {
    "": "auto", "auto": "auto", "none": "none", "required": "required", "any": "required",
}  # fmt: skip
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class _Grammar(Struct):
    definition: str = ""
    syntax: Literal["lark", "regex"] = "lark"


class _Format(_Grammar):
    grammar: _Grammar | None = None


class Function(Struct):
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False
    format: _Format | None = None  # of a custom tool's text

    def with_text_input(self, name: str) -> Tool:
        """Models call only functions, so a custom tool is one whose single argument is the text."""
        given = self.format and (self.format.grammar or self.format)
        if not given or not given.definition:
            return Tool(name, self.description, _TEXT_INPUT)
        description = f"{self.description}\n\n`input` must follow this grammar:\n{given.definition}".lstrip()
        return Tool(name, description, _TEXT_INPUT, strict=True, grammar=TextGrammar(given.definition, given.syntax))


class Definition(Function):
    """Chat nests a tool's fields under its type, responses do not."""

    type: str = "function"
    function: Function | None = None
    custom: Function | None = None

    @property
    def fields(self) -> Function:
        return self.function or self.custom or self


class Offered(Definition):
    tools: list[Definition] = []  # of a namespace


class _Named(Definition):
    namespace: str = ""

    @property
    def full_name(self) -> str:
        return qualified(self.namespace, self.fields.name)


class _Allowed(Struct):
    mode: Mode = "auto"
    tools: list[_Named] = []


class NamedChoice(_Named):
    """The one tool to call, or the tools that are allowed."""

    type: str = ""
    mode: Mode = "auto"
    tools: list[_Named] = []
    allowed_tools: _Allowed | None = None


Choice = str | NamedChoice  # the string is a mode, or else a tool's name


class Offer(Struct, frozen=True):
    """What the model is given, and what a reply needs to name its calls as the client did."""

    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = ToolChoice()
    custom: frozenset[str] = frozenset()
    namespaces: dict[str, str] = {}  # by the tool's name


def offer(offered: Sequence[Offered], choice: Choice, *, parallel: bool = True) -> Offer:
    """Tools that a provider would run, such as web search, are passed over unless the choice forces one."""
    mode, name, allowed = _read_choice(choice)
    tools, custom, namespaces = {}, set(), {}
    for namespace, each in _members(offered):
        full_name = qualified(namespace, each.fields.name)
        if allowed is not None and full_name not in allowed and namespace not in allowed:
            continue
        if each.type == "custom":
            custom.add(full_name)
            tools[full_name] = each.fields.with_text_input(full_name)
        else:
            tools[full_name] = Tool(full_name, each.fields.description, each.fields.parameters, each.fields.strict)
        if namespace:
            namespaces[full_name] = namespace
    if not tools and mode == "required" and (offered or name):
        raise InvalidRequestError(
            "tool_choice demands a call, but the request has no function or custom tool for it, "
            "and this server runs no tools of its own; offer one, or set tool_choice to auto"
        )
    chosen = ToolChoice(mode, name, parallel) if tools else ToolChoice()
    return Offer(tuple(tools.values()), chosen, frozenset(custom), namespaces)


def _members(offered: Sequence[Offered]) -> Iterator[tuple[str, Definition]]:
    for each in offered:
        namespace = each.name if each.type == "namespace" else ""
        for member in each.tools if namespace else [each]:
            if member.fields.name and (member.function or member.type in ("function", "custom", "")):
                yield namespace, member


def _read_choice(choice: Choice) -> tuple[Literal["auto", "none", "required"], str | None, set[str] | None]:
    """The mode, the tool that is forced, and the names that are allowed."""
    if isinstance(choice, str):
        return (_MODES[choice.lower()], None, None) if choice.lower() in _MODES else ("required", choice, None)
    if choice.type == "allowed_tools":
        allowed = choice.allowed_tools or choice
        return _read_choice(allowed.mode)[0], None, {each.full_name for each in allowed.tools} - {""}
    if choice.fields.name:
        return "required", choice.full_name, None
    if choice.type in _MODES:
        return _MODES[choice.type], None, None
    if choice.type in ("function", "custom"):
        raise InvalidRequestError("tool_choice names no tool; give its name")
    raise InvalidRequestError(
        f"tool_choice forces {choice.type[:40]!r}, but this server runs no tools of its own; offer it as a function"
    )


def qualified(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def past_arguments(given: Any) -> dict[str, Any]:
    """The arguments of a call in the history. It cannot be made again, so what is no object is kept inside one."""
    for _ in range(2):  # some clients encode the text of the JSON once more
        if isinstance(given, str) and given.strip():
            try:
                given = body.decode(given.encode(), "arguments")
            except InvalidRequestError:
                break
    if isinstance(given, dict):
        return given
    empty = given in (None, []) or (isinstance(given, str) and not given.strip())
    return {} if empty else {"arguments": given}


def text_input(call: ToolCall) -> str:
    """The text for a custom tool, whatever the model called its one argument."""
    values = [call.arguments["input"]] if "input" in call.arguments else list(call.arguments.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else body.encode(call.arguments).decode()
