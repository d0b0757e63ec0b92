"""Fields that OpenAI's three routes of generation have in common."""

from typing import Any, Literal

from msgspec import Struct

from pannier.api import body, fields
from pannier.chat.request import Completion, Message, Request
from pannier.errors import InvalidRequestError

HEARTBEAT = b": waiting\n\n"


class Sampled(Struct):
    """`top_k`, `min_p`, `repeat_penalty`, `options` and `keep_alive` are additions to OpenAI's fields."""

    model: str = ""
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    logit_bias: fields.Bias = {}
    options: dict[str, Any] = {}
    keep_alive: fields.KeepAlive = None
    moderation: Any = None

    def _request(self, input: Completion | tuple[Message, ...], max_tokens: int | None, **rest: Any) -> Request:
        fields.refuse(moderation=self.moderation)
        options = fields.options(
            self.options,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            seed=self.seed,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            num_predict=max_tokens,
        )
        keep_alive_s, bias = fields.keep_alive_s(self.keep_alive), fields.logit_bias(self.logit_bias)
        return Request(self.model, input, options, keep_alive_s, logit_bias=bias, **rest)


class _Schema(Struct):
    schema: dict[str, Any] | None = None


class Format(Struct):
    """Chat nests the schema, responses do not."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    json_schema: _Schema | None = None
    schema: dict[str, Any] | None = None

    def constraint(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is None and self.type == "json_schema":
            raise InvalidRequestError("the json_schema format has no schema; give one, or use json_object")
        return fields.ANY_OBJECT if schema is None else schema


class Reasoning(Struct):
    effort: fields.Effort | None = None


class _Url(Struct):
    url: str


class ContentPart(Struct):
    type: str
    text: str = ""
    refusal: str = ""
    image_url: str | _Url | None = None

    def part(self) -> fields.Part:
        if self.type in ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"):
            return self.text or self.refusal
        if self.type in ("image_url", "input_image") and self.image_url:
            return fields.image(self.image_url if isinstance(self.image_url, str) else self.image_url.url)
        raise InvalidRequestError(
            f"this content of type {self.type[:40]!r} is not supported; send text or an image_url"
        )


Content = str | list[ContentPart]


def parts(content: Content) -> list[fields.Part]:
    return [content] if isinstance(content, str) else [each.part() for each in content]


def arguments(text: str) -> dict[str, Any]:
    """A tool call's arguments, which this dialect sends as JSON in a string."""
    value = body.decode(text.encode(), "a tool call's `arguments`") if text.strip() else {}
    if not isinstance(value, dict):
        raise InvalidRequestError("a tool call's `arguments` must hold a JSON object")
    return value
