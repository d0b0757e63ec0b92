"""Compaction: the model summarises a conversation, and one item stands for it from then on."""

import secrets
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from pannier.api.answers import Events, whole
from pannier.api.body import encode
from pannier.api.openai.response_items import Item, Summary
from pannier.chat.request import Completion, Delta, Message, Request, ToolChoice
from pannier.errors import InvalidRequestError, PromptTooLongError, RunnerError

_INSTRUCTION = (
    "Summarise the conversation above for someone who will continue it without seeing it. Keep what the user asked "
    "for, what was decided and found, the names of files and other exact details, and what is left to do. "
    "Write only the summary."
)


def request(asked: Request) -> Request:
    """The tools stay in the prompt, so that it starts as the last one did and is found in the prefix cache."""
    if isinstance(asked.input, Completion) or not asked.input:
        raise InvalidRequestError("there is nothing to compact; give the conversation in `input`")
    choice = ToolChoice("none") if asked.tools else ToolChoice()
    messages = (*asked.input, Message("user", _INSTRUCTION))
    return replace(asked, input=messages, tool_choice=choice, schema=None, think=False, top_logprobs=None)


async def summary(events: Events) -> Events:
    """The answer as one delta that holds an item's `encrypted_content`. A summary that was cut is an error."""
    async with aclosing(events):
        yield await anext(events)
        delta, done = await whole(events)
    if done.reason == "length":
        raise PromptTooLongError(
            f"the summary was cut off after {done.usage.output_tokens} tokens; "
            "compact a shorter conversation, or raise max_output_tokens"
        )
    if not delta.content.strip():
        raise RunnerError("the model wrote an empty summary; send the request again, or use another model")
    yield Delta(content=encode(Summary(delta.content.strip())).decode())
    yield done


def standing(items: Sequence[Item]) -> list[Item]:
    """The system messages, which outlast a summary word for word."""
    return [item for item in items if item.role.lower() in ("system", "developer") and item.content]


def as_output(item: Item) -> dict[str, Any]:
    texts = [item.content] if isinstance(item.content, str) else [part.text for part in item.content]
    content = [{"type": "input_text", "text": text} for text in texts]
    head = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "status": "completed"}
    return head | {"role": item.role.lower(), "content": content}
