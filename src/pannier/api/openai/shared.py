"""Fields that OpenAI's three routes of generation have in common."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from pannier.api import body, fields
from pannier.chat.request import Completion, Message, Request
from pannier.errors import InvalidRequestError

HEARTBEAT = b": waiting\n\n"


class Sampled(Struct):
    """OpenAI's fields, and those that clients send to other servers."""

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
    think: bool | fields.Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    moderation: Any = None
    # What clients send to constrain other servers.
    json_schema: dict[str, Any] | str | None = None
    guided_json: dict[str, Any] | str | None = None
    structured_outputs: dict[str, Any] = {}
    grammar: Any = None
    guided_grammar: Any = None
    guided_regex: Any = None
    guided_choice: Any = None

    def _think(self, *efforts: fields.Effort | None) -> bool | str | None:
        return fields.think(*efforts, self.think, fields.thinking_in(self.chat_template_kwargs))

    def _schema(self, format: Format) -> dict[str, Any] | None:
        outputs = self.structured_outputs
        fields.refuse(
            "describe the answer with a JSON Schema instead",
            **{name: getattr(self, name) for name in ("grammar", "guided_grammar", "guided_regex", "guided_choice")},
            structured_outputs=any(outputs.get(name) for name in ("grammar", "regex", "choice", "structural_tag")),
        )
        for given in (self.json_schema, self.guided_json, outputs.get("json")):
            if given not in (None, ""):
                return _as_schema(given)
        return fields.ANY_OBJECT if outputs.get("json_object") else format.constraint()

    def _request(self, input: Completion | tuple[Message, ...], max_tokens: int | None, **rest: Any) -> Request:
        fields.refuse("moderate the text in your own program", moderation=self.moderation)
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
            stop=[self.stop] if self.stop and isinstance(self.stop, str) else self.stop,
            num_predict=max_tokens,
        )
        keep_alive_s, bias = fields.keep_alive_s(self.keep_alive), fields.logit_bias(self.logit_bias)
        return Request(
            self.model,
            input,
            options,
            keep_alive_s,
            logit_bias=bias,
            template_variables=self.chat_template_kwargs,
            **rest,
        )


class Format(Struct):
    """Chat nests the schema, responses do not."""

    type: Literal["text", "json_object", "json_schema", "json", ""] = "text"
    name: str = "response"
    json_schema: dict[str, Any] = {}
    schema: dict[str, Any] | None = None

    def constraint(self) -> dict[str, Any] | None:
        if self.type in ("text", ""):
            return None
        if self.json_schema.keys() - {"name", "description", "strict", "schema"} and "schema" not in self.json_schema:
            return self.json_schema  # the schema itself, with no wrapper
        schema = self.json_schema.get("schema", self.schema)
        return fields.ANY_OBJECT if schema is None else _as_schema(schema)


def _as_schema(given: Any) -> dict[str, Any]:
    schema = body.decode(given.encode(), "the schema") if isinstance(given, str) else given
    if not isinstance(schema, dict):
        raise InvalidRequestError("the schema is not a JSON object; give a JSON Schema")
    return schema


class Reasoning(Struct):
    effort: fields.Effort | None = None


class _Url(Struct):
    url: str = ""


class _InputAudio(Struct):
    data: str  # its format is told from the file itself


class _File(Struct):
    file_data: str = ""


class ContentPart(_File):
    type: str = ""
    text: str = ""
    refusal: str = ""
    image_url: str | _Url | None = None
    input_audio: _InputAudio | None = None
    file: _File | None = None  # chat nests it, responses do not
    file_id: str = ""

    def part(self) -> fields.Part:
        if self.type in ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"):
            return self.text or self.refusal
        if not self.type and self.text:
            return self.text
        if self.type in ("image_url", "input_image") and not (self.image_url or self.file_id):
            return ""
        if self.type in ("image_url", "input_image", "") and self.image_url:
            return fields.media(self.image_url if isinstance(self.image_url, str) else self.image_url.url)
        if self.type == "input_audio" and self.input_audio:
            return fields.media(self.input_audio.data)
        if (text := fields.text_file((self.file or self).file_data)) is not None:
            return text
        raise InvalidRequestError(
            f"this server cannot read content of type {self.type[:40]!r} as it is given; "
            "send a file's text as text, an image in a data URL, and audio as input_audio"
        )

    def part_of_result(self) -> fields.Part:
        with suppress(InvalidRequestError):
            return self.part()
        return fields.unreadable_result(self.type)


Content = str | list[ContentPart]


def parts(content: str | Sequence[ContentPart], *, of_result: bool = False) -> list[fields.Part]:
    if isinstance(content, str):
        return [content]
    return [each.part_of_result() if of_result else each.part() for each in content]
