"""The one request type that every dialect is translated to, and the events that answer it."""

from typing import Any, Literal

from msgspec import Struct, field

from pannier.chat.caller import OPERATOR, Caller, Tally

Role = str  # "system", "user", "assistant", "tool", or one that only some templates read; in lower case
ThinkLevel = str  # as the client said it, in lower case: "minimal", "low", "medium", "high", "xhigh", "max" or another
Reason = Literal["stop", "length", "load", "unload"]


class ToolCall(Struct, frozen=True):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class TextGrammar(Struct, frozen=True):
    definition: str
    syntax: Literal["lark", "regex"] = "lark"


class Tool(Struct, frozen=True):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}  # a JSON Schema
    strict: bool = False  # any call must fit the schema, even one that the model was free not to make
    grammar: TextGrammar | None = None  # of a custom tool's one argument, `input`


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # with "required": this tool only
    parallel: bool = True


class Message(Struct, frozen=True):
    role: Role
    content: str = ""  # each "[img]" takes the next image; the others go in front
    thinking: str = ""
    images: tuple[bytes, ...] = ()  # image and audio files: Ollama's field holds both
    tool_calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""
    tool_call_id: str = ""


class Completion(Struct, frozen=True):
    """A single prompt, as opposed to a conversation."""

    prompt: str
    system: str | None = None
    template: str | None = None
    suffix: str = ""
    images: tuple[bytes, ...] = ()
    raw: bool = False
    context: tuple[int, ...] = ()


class Request(Struct, frozen=True):
    model: str
    input: Completion | tuple[Message, ...]
    options: dict[str, Any] = {}  # Ollama's names, not yet checked
    keep_alive_s: float | None = None  # infinity keeps the model loaded
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = ToolChoice()
    schema: dict[str, Any] | None = None
    think: bool | ThinkLevel | None = None
    thinking_budget: int | None = None
    template_variables: dict[str, Any] = {}  # for a Jinja template
    truncate: bool = True
    shift: bool = False
    top_logprobs: int | None = None  # None reports no logprobs
    logit_bias: dict[int, float] = {}
    render_only: bool = False
    caller: Caller = OPERATOR


class Logprob(Struct, frozen=True):
    piece: bytes
    logprob: float
    alternatives: tuple[Logprob, ...] = ()


class Started(Struct, frozen=True):
    """The request was found valid and is with the model. Always the first event of an answer."""

    prompt_tokens: int
    tally: Tally = field(default_factory=Tally)


class Delta(Struct, frozen=True):
    """More of the answer, to be read in the order of these fields."""

    thinking: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()


class Usage(Struct, frozen=True):
    prompt_tokens: int = 0  # cached ones included
    cached_tokens: int = 0
    output_tokens: int = 0
    thinking_tokens: int = 0  # of the output
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    load_ns: int = 0
    prompt_ns: int = 0
    output_ns: int = 0
    total_ns: int = 0


class Done(Struct, frozen=True):
    """Always the last event, unless an error is raised."""

    reason: Reason
    usage: Usage = Usage()
    stop_string: str | None = None
    truncated_messages: int = 0
    context: tuple[int, ...] = ()  # prompt and answer, for a Completion that is not raw
    context_tokens: int = 0  # for a load: the most that a request with its options may have
    rendered: str | None = None  # for render_only
    image_count: int = 0  # for render_only


Event = Started | Delta | Done


class Embeddings(Struct, frozen=True):
    vectors: list[list[float]]  # in the order of the texts
    usage: Usage


class Scores(Struct, frozen=True):
    relevance: list[float]  # from 0 to 1, in the order of the documents
    usage: Usage
