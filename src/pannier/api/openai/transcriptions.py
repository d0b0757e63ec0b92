"""/v1/audio/transcriptions: a chat in which an audio model is asked to write down what it hears."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response

from pannier.api.answers import Events, ask
from pannier.api.http import Stream, data, json_reply, read_bytes
from pannier.api.openai.choices import FRAMING
from pannier.chat import audio
from pannier.chat.request import Delta, Done, Message, Request, Usage
from pannier.errors import InvalidRequestError

MAX_FIELDS = 64
_INSTRUCTION = "Write down every word that is spoken in the audio. Reply with those words and nothing else."


async def create(http: HttpRequest) -> Response:
    form = await asyncio.to_thread(_form, http.headers.get("content-type", ""), await read_bytes(http))
    file = form.pop("file", b"")
    fields = {name: value.decode(errors="replace").strip() for name, value in form.items()}
    format = fields.get("response_format") or "json"
    if format not in ("json", "text", "verbose_json"):
        raise InvalidRequestError(
            f"the response_format {format[:40]!r} needs times or speakers, which the model does not give; "
            "ask for json or text"
        )
    events = _transcript(ask(http, _request(fields, file)))
    if fields.get("stream", "").lower() == "true":
        return Stream(_chunks(events), FRAMING)
    *_, last = [event async for event in events]
    if format == "text":
        return PlainTextResponse(last["text"])
    return json_reply({"text": last["text"], "usage": last["usage"]})


def _form(content_type: str, body: bytes) -> dict[str, bytes]:
    """Fields and files by name. Nothing is written to disk."""
    import python_multipart

    found: list[tuple[bytes, bytes]] = []

    def keep(name: bytes | None, value: bytes | None) -> None:
        found.append((name or b"", value or b""))
        if len(found) > MAX_FIELDS:
            raise InvalidRequestError(f"the form has more than {MAX_FIELDS} fields; send fewer")

    def keep_file(file: Any) -> None:
        keep(file.field_name, file.file_object.getvalue())

    wrong = InvalidRequestError("the body is not multipart/form-data; send the fields `model` and `file` as a form")
    if not content_type.lower().startswith("multipart/form-data"):
        raise wrong
    try:
        parser = python_multipart.create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: keep(field.field_name, field.value),
            keep_file,
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
        parser.finalize()
    except InvalidRequestError:
        raise
    except ValueError:
        raise wrong from None
    return {name.decode(errors="replace"): value for name, value in found}


def _request(fields: dict[str, str], file: bytes) -> Request:
    if not audio.is_audio(file):
        raise InvalidRequestError("`file` is missing or is not audio; send WAV, MP3, FLAC or Ogg Vorbis")
    try:
        temperature = float(fields.get("temperature") or 0)
    except ValueError:
        raise InvalidRequestError("temperature is not a number; give one such as 0.2, or leave it out") from None
    text = _INSTRUCTION
    if language := fields.get("language"):
        text += f" The language is: {language}."
    if prompt := fields.get("prompt"):
        text += f" Context: {prompt}"
    messages = (Message("user", text, images=(file,)),)
    return Request(fields.get("model", ""), messages, {"temperature": temperature}, think=False, truncate=False)


async def _transcript(events: Events) -> AsyncGenerator[dict[str, Any]]:
    """The events of a streamed reply. No reply has a place to say that it was cut short, so that is an error."""
    pieces: list[str] = []
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Delta) and event.content:
                pieces.append(event.content)
                yield {"type": "transcript.text.delta", "delta": event.content}
            elif isinstance(event, Done):
                if event.reason == "length":
                    raise InvalidRequestError(
                        f"the transcript was cut off after {event.usage.output_tokens} tokens; "
                        "send the audio in parts, or raise the model's num_ctx or num_predict"
                    )
                yield {"type": "transcript.text.done", "text": "".join(pieces).strip(), "usage": _usage(event.usage)}


async def _chunks(events: AsyncGenerator[dict[str, Any]]) -> AsyncGenerator[bytes]:
    async with aclosing(events):
        async for event in events:
            yield data(event)


def _usage(usage: Usage) -> dict[str, Any]:
    tokens = {"input_tokens": usage.prompt_tokens, "output_tokens": usage.output_tokens}
    return {"type": "tokens", **tokens, "total_tokens": sum(tokens.values())}
