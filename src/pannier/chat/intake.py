"""Checks a request against its model, before the model is loaded."""

from msgspec import Struct
from msgspec.structs import replace

from pannier.chat import conversation, media
from pannier.chat.capabilities import Abilities, abilities
from pannier.chat.output.formats import PLAIN, Format
from pannier.chat.output.parser_names import PARSERS
from pannier.chat.request import Completion, Message, Request, ThinkLevel
from pannier.chat.templates import choosing
from pannier.chat.templates.choosing import Source
from pannier.chat.templates.interface import Conversation
from pannier.errors import InvalidRequestError
from pannier.options import resolve
from pannier.store.model import StoredModel

MAX_MESSAGES = 50_000
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIAS = 100

_MISSED = "[An image or audio file was left out, because this model cannot take it.]"


class Accepted(Struct, frozen=True):
    """A request that its model can serve."""

    request: Request
    conversation: Conversation
    source: Source | None  # None: the text is raw, or goes between the model's infill tokens
    format: Format
    media_files: list[bytes]
    model_stops: tuple[str, ...]


def is_empty(request: Request) -> bool:
    """An empty request asks only to load or unload."""
    given = request.input
    return not (given.prompt or given.suffix or given.images) if isinstance(given, Completion) else not given


def size(request: Request) -> int:
    """Roughly, in characters. Refuses a chat with so many messages that even going through them takes long."""
    given = request.input
    if isinstance(given, Completion):
        return len(given.prompt) + len(given.suffix)
    if len(given) > MAX_MESSAGES:
        raise InvalidRequestError(f"the chat has {len(given)} messages; the limit is {MAX_MESSAGES}")
    return conversation.size(given)


def accept(request: Request, model: StoredModel, prefer_go: bool | None) -> Accepted:
    _check_numbers(request)
    given, able = request.input, abilities(model, prefer_go)
    if "completion" not in able.capabilities:
        route = "generate" if isinstance(given, Completion) else "chat"
        raise InvalidRequestError(f'"{request.model}" does not support {route}')
    if request.tools and "tools" not in able.capabilities:
        _check_renderer(model, able)
        if request.tool_choice.mode != "none":
            raise InvalidRequestError(f"{model.parsed_name.full} does not support tools")
        request = replace(request, tools=())
    if isinstance(given, Completion):
        source, messages = _read_completion(given, model, able)
        format = source.format if source and not given.suffix else PLAIN
    else:
        _check_renderer(model, able)
        source = (able.source_with_tools if request.tools else able.source) or choosing.builtin("chatml")
        format, messages = source.format, conversation.of_chat(given, model)
    _check_parser(model, source)
    lifted, files = conversation.lift_media([_within_senses(message, able) for message in messages])
    media.check_supported(request.model, able.capabilities, files)
    chat = Conversation(lifted, request.tools, _think(request, format, able), request.template_variables)
    return Accepted(request, chat, source, format, files, resolve({}, model.parameters).stop)


def _within_senses(message: Message, able: Abilities) -> Message:
    """A user can take a file back, but a tool's result stays in the history. So the model is told what it misses."""
    if message.role != "tool" or not message.images:
        return message
    kept = tuple(file for file in message.images if media.capability_for(file) in able.capabilities)
    notes = [_MISSED] * (len(message.images) - len(kept))
    return replace(message, content="\n".join(filter(None, [message.content, *notes])), images=kept)


def _check_numbers(request: Request) -> None:
    if not 0 <= (request.top_logprobs or 0) <= MAX_TOP_LOGPROBS:
        raise InvalidRequestError(f"top_logprobs must be between 0 and {MAX_TOP_LOGPROBS}")
    if not 0 <= (request.thinking_budget or 0) < 2**31:
        raise InvalidRequestError(f"the thinking budget must be between 0 and {2**31 - 1} tokens")
    if not all(abs(bias) <= MAX_LOGIT_BIAS for bias in request.logit_bias.values()):
        raise InvalidRequestError(f"logit_bias takes values between -{MAX_LOGIT_BIAS} and {MAX_LOGIT_BIAS}")


def _check_renderer(model: StoredModel, able: Abilities) -> None:
    if model.config.renderer and not able.source:
        raise InvalidRequestError(
            f'{model.name} needs Ollama\'s built-in renderer "{model.config.renderer}", which Pannier lacks, and '
            "its GGUF has no chat template; pull a GGUF of this model from hf.co, or send raw prompts"
        )


def _check_parser(model: StoredModel, source: Source | None) -> None:
    parser = model.config.parser
    if source and parser and parser not in PARSERS and not source.format.calls:
        raise InvalidRequestError(
            f'{model.name} needs Ollama\'s built-in parser "{parser}", which Pannier lacks, so its answers would hold '
            "raw markers; to get them as they are, create the model again with PARSER passthrough"
        )


def _read_completion(given: Completion, model: StoredModel, able: Abilities) -> tuple[Source | None, list[Message]]:
    alone = [Message("user", given.prompt, images=given.images)]
    if given.raw and (given.system or given.template or given.context):
        raise InvalidRequestError("raw mode does not support template, system, or context")
    if given.raw and not given.suffix:
        return None, alone
    if given.suffix:
        if given.images:
            raise InvalidRequestError("a suffix leaves no place for images or audio; send the one or the other")
        text = given.template or model.template or ""
        return (choosing.go_source(text) if ".Suffix" in text else None), alone
    if given.template:
        source = choosing.written_source(given.template, model.config.parser)
    else:
        _check_renderer(model, able)
        source = able.source or choosing.builtin("plain")
    return source, conversation.of_completion(given, model)


def _think(request: Request, format: Format, able: Abilities) -> bool | ThinkLevel | None:
    if request.think and not format.thinking and "thinking" not in able.capabilities:
        if request.think is True:
            raise InvalidRequestError(f'"{request.model}" does not support thinking')
        return None  # a level is a hint, which agents send to every model
    if request.thinking_budget == 0:
        return False
    return True if request.think is None and format.thinking else request.think
