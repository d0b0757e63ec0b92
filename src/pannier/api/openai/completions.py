"""/v1/completions."""

from functools import partial
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from pannier.api import fields
from pannier.api.http import read
from pannier.api.openai import choices
from pannier.chat.request import Completion, Delta, Done, Request
from pannier.errors import InvalidRequestError


class CompletionBody(choices.Choosing):
    prompt: str | list[str] = ""
    suffix: str = ""
    raw: bool = False  # an addition: without it the prompt goes through the model's template, as in Ollama
    logprobs: int | bool | None = None
    echo: bool = False

    def requests(self) -> list[Request]:
        alternatives = (0 if self.logprobs else None) if isinstance(self.logprobs, bool) else self.logprobs
        fields.refuse(
            "a prompt gets no logprobs, so leave out one of the two", echo=self.echo and alternatives is not None
        )
        prompts = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        if not 0 < len(prompts) <= choices.MAX_CHOICES:
            raise InvalidRequestError(f"prompt has {len(prompts)} texts; give from 1 to {choices.MAX_CHOICES}")
        inputs = (Completion(prompt, suffix=self.suffix, raw=self.raw) for prompt in prompts)
        # The reply has no place for thinking, so none is asked for.
        rest = {"schema": self._schema(self.response_format), "top_logprobs": alternatives}
        return [self._request(each, self.max_tokens, think=False, truncate=False, **rest) for each in inputs]


class _Writer(choices.Writer):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: Request, *, echo: bool) -> None:
        self._unsent = request.input.prompt if echo and isinstance(request.input, Completion) else ""
        self._offset = 0

    def whole(self, delta: Delta, done: Done) -> dict[str, Any]:
        return self.chunk(delta, done)

    def chunk(self, delta: Delta, done: Done | None = None) -> dict[str, Any]:
        logprobs = self._logprobs(delta) if delta.logprobs else None
        text, self._unsent = self._unsent + delta.content, ""
        return {
            "text": text,
            "logprobs": logprobs,
            "finish_reason": done and ("length" if done.reason == "length" else "stop"),
        }

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        entries = fields.logprobs(delta.logprobs)
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries],
            "text_offset": offsets,
        }


async def create(http: HttpRequest) -> Response:
    body = await read(http, CompletionBody)
    return await choices.reply(http, body, body.requests(), partial(_Writer, echo=body.echo))
