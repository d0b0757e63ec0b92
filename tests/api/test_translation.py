"""What each dialect's body means, with no server."""

import json
import math

import pytest

from pannier.api import body
from pannier.api.anthropic.messages import MessagesBody
from pannier.api.ollama.generation import ChatBody as OllamaChat
from pannier.api.ollama.generation import GenerateBody
from pannier.api.openai.chat import ChatBody as OpenAiChat
from pannier.api.openai.completions import CompletionBody
from pannier.api.openai.response_body import ResponseBody
from pannier.chat.request import Message, Tool, ToolCall, ToolChoice
from pannier.errors import InvalidRequestError

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "minLength": 2}}, "additionalProperties": False}
HELLO = [{"role": "user", "content": "hello"}]
PICTURE_URL = "data:image/png;base64,cGljdHVyZQ=="
CONVERSATION = (
    Message("system", "Be brief."),
    Message("user", "Where is[img]?", images=(b"picture",)),
    Message("assistant", "Looking.", "Hmm.", tool_calls=(ToolCall("find", {"city": "Oslo"}, "c1"),)),
    Message("tool", "Norway", tool_name="find", tool_call_id="c1"),
)
FUNCTION = {"name": "find", "description": "Finds", "parameters": SCHEMA}
DIALECTS = {
    OllamaChat: {
        "messages": [
            {"role": "System", "content": "Be brief."},
            {"role": "user", "content": "Where is[img]?", "images": ["cGljdH\r\nVyZQ=="]},
            {
                "role": "assistant",
                "content": "Looking.",
                "thinking": "Hmm.",
                "tool_calls": [{"id": "c1", "function": {"name": "find", "arguments": {"city": "Oslo"}}}],
            },
            {"role": "tool", "content": "Norway", "tool_call_id": "c1"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"function": {"name": "find"}},
        "options": {"num_predict": 9, "temperature": 0},
        "format": SCHEMA,
        "think": "high",
    },
    OpenAiChat: {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "Where is"},
                    {"type": "image_url", "image_url": {"url": PICTURE_URL}},
                    {"type": "text", "text": "?"},
                ],
            },
            {
                "role": "assistant",
                "content": "Looking.",
                "reasoning_content": "Hmm.",
                "tool_calls": [{"id": "c1", "function": {"name": "find", "arguments": '{"city": "Oslo"}'}}],
            },
            {"role": "tool", "content": [{"type": "text", "text": "Norway"}], "tool_call_id": "c1"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "find"}},
        "max_completion_tokens": 9,
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}},
        "reasoning_effort": "high",
    },
    ResponseBody: {
        "instructions": "Be brief.",
        "input": [
            {
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "Where is"},
                    {"type": "input_image", "image_url": PICTURE_URL},
                    {"type": "input_text", "text": "?"},
                ],
            },
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}], "content": None},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            {"type": "function_call", "call_id": "c1", "name": "find", "arguments": '{"city": "Oslo"}'},
            {"type": "function_call_output", "call_id": "c1", "output": "Norway"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "find"},
        "max_output_tokens": 9,
        "temperature": 0,
        "text": {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}},
        "reasoning": {"effort": "high"},
    },
    MessagesBody: {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "Where is"},
                    {"type": "image", "source": {"type": "base64", "data": "cGljdHVyZQ=="}},
                    {"type": "text", "text": "?"},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hmm.", "signature": ""},
                    {"type": "text", "text": "Looking."},
                    {"type": "tool_use", "id": "c1", "name": "find", "input": {"city": "Oslo"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Norway"}]},
        ],
        "tools": [{"name": "find", "description": "Finds", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "find"},
        "max_tokens": 9,
        "temperature": 0,
        "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": SCHEMA}},
    },
}


def translate(kind, **fields):
    parsed = body.parse(json.dumps(fields).encode(), kind)
    if kind is CompletionBody:
        return parsed.requests()[0]
    return parsed.request()


@pytest.mark.parametrize("kind", DIALECTS, ids=lambda kind: kind.__module__)
def test_every_dialect_makes_the_same_request(kind):
    request = translate(kind, **DIALECTS[kind])

    assert request.input == CONVERSATION
    assert request.tools == (Tool("find", "Finds", SCHEMA),)
    assert request.tool_choice == ToolChoice("required", "find")
    assert request.options == {"num_predict": 9, "temperature": 0}
    assert (request.schema, request.think) == (SCHEMA, "high")
    assert request.truncate == (kind is OllamaChat)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(None, None), (0, 0), ("0", 0), (1.5, 1.5), ("1h30m", 5400), (-1, math.inf), ("-1s", math.inf), (1e300, math.inf)],
)
def test_keep_alive(given, seconds):
    assert translate(GenerateBody, keep_alive=given).keep_alive_s == seconds


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        (GenerateBody, {"keep_alive": "soon"}, "keep_alive"),
        (GenerateBody, {"format": "yaml"}, "format"),
        (GenerateBody, {"images": ["/etc/hostname.png"]}, "base64"),
        (GenerateBody, {"logit_bias": {"cat": 1}}, "logit_bias"),
        (OpenAiChat, {}, "messages is empty"),
        (OpenAiChat, user({"type": "image_url", "image_url": "http://127.0.0.1/a.png"}), "does not fetch"),
        (OpenAiChat, user({"type": "input_audio"}), "input_audio"),
        (OpenAiChat, {"messages": HELLO, "modalities": ["audio"]}, "modalities"),
        (CompletionBody, {"prompt": "a", "echo": True, "logprobs": 1}, "echo"),
        (CompletionBody, {"prompt": [1, 2]}, "prompt"),
        (ResponseBody, {"input": "a", "tool_choice": {"type": "web_search"}}, "web_search"),
        (ResponseBody, {"input": "a", "tools": [{"type": "web_search"}], "tool_choice": "required"}, "runs no tools"),
        (ResponseBody, {"input": [{"type": "item_reference"}]}, "has no `id`"),
        (ResponseBody, {"input": "a", "conversation": "conv_1"}, "conversation"),
        (ResponseBody, {"input": [{"type": "compaction", "encrypted_content": "gAAAA"}]}, "another server"),
        (OpenAiChat, {"messages": HELLO, "guided_regex": "a+"}, "guided_regex"),
        (MessagesBody, user({"type": "image", "source": {"type": "url", "url": "http://127.0.0.1/a"}}), "base64 image"),
        (MessagesBody, user({"type": "document", "source": {"type": "base64", "data": ""}}), "document"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(kind, fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        translate(kind, **fields)


@pytest.mark.parametrize(
    ("thinking", "expected"),
    [
        (None, (False, None)),
        ({"type": "adaptive"}, (True, None)),
        ({"type": "enabled", "budget_tokens": 64}, (True, 64)),
        ({"type": "disabled"}, (False, None)),
    ],
)
def test_anthropic_thinks_only_when_asked(thinking, expected):
    request = translate(MessagesBody, messages=HELLO, thinking=thinking)

    assert (request.think, request.thinking_budget) == expected


def test_anthropic_tool_results_come_before_the_turns_text_and_keep_their_error_flag():
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "no"}], "is_error": True}

    request = translate(MessagesBody, **user({"type": "text", "text": "Well?"}, result))

    assert request.input == (Message("tool", "Error: no", tool_call_id="c"), Message("user", "Well?"))


def test_openai_leaves_unset_sampling_to_the_model():
    request = translate(OpenAiChat, messages=HELLO, stop="END", logit_bias={"7": -100}, options={"num_ctx": 64})

    assert request.options == {"stop": ["END"], "num_ctx": 64}
    assert request.logit_bias == {7: -100}


@pytest.mark.parametrize(
    ("kind", "tool"),
    [
        (OllamaChat, {"function": FUNCTION | {"strict": True}}),
        (OpenAiChat, {"function": FUNCTION | {"strict": True}}),
        (ResponseBody, {"type": "namespace", "name": "maps", "tools": [FUNCTION | {"strict": True}]}),
        (MessagesBody, {"name": "find", "strict": True}),
    ],
)
def test_strict_tool_constrains_calls_that_the_model_chooses_to_make(kind, tool):
    assert translate(kind, messages=HELLO, input="hello", tools=[tool]).tools[0].strict
