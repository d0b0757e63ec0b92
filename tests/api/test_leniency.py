"""What real clients send beside the dialects' own shapes, with no server."""

import base64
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
from pannier.chat.request import Message, ToolCall, ToolChoice
from pannier.errors import InvalidRequestError
from tests.api.test_translation import FUNCTION, HELLO, SCHEMA, translate, user

OTHER = {"type": "function", "name": "other"}
FIND = {"type": "function", **FUNCTION}


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (rb"cut \ud83c", "cut \ufffd"),
        (rb"\uDF0D \ud83c\ud83c\udf0d\udf0d", "\ufffd \ufffd🌍\ufffd"),
        (rb"\\ud83c \\\ud83c \\ud83c\udf0d", "\\ud83c \\\ufffd \\ud83c\ufffd"),
        (b"caf\xe9 \xff", "caf\ufffd \ufffd"),
    ],
)
def test_broken_character_becomes_the_replacement_character(written, read):
    assert body.parse(b'{"prompt": "%b"}' % written, GenerateBody).prompt == read


def test_text_after_the_json_is_passed_over_unless_it_holds_fields():
    assert body.parse(b'{"prompt": "a"}}\0', GenerateBody).prompt == "a"
    with pytest.raises(InvalidRequestError, match="not valid JSON"):
        body.parse(b'{"prompt": "a"}, "system": "b"}', GenerateBody)


@pytest.mark.parametrize(
    ("kind", "fields", "words"),
    [
        (GenerateBody, {"prompt": 7}, "`prompt` is an integer; give a string"),
        (OpenAiChat, user(7), "`messages[0].content[0]` is an integer; give an object"),
        (OpenAiChat, {"n": 129}, "`n` must be at most 128"),
        (
            OpenAiChat,
            {"logit_bias": {"cat": 1}},
            "the keys of `logit_bias` must be token ids; get them from /api/tokenize",
        ),
        (
            OpenAiChat,
            {"tool_choice": {"mode": "all"}},
            "`tool_choice.mode` cannot be 'all'; give one of any, auto, none, required",
        ),
        (
            ResponseBody,
            {"input": [{"content": [{"input_audio": {"format": "wav"}}]}]},
            "`input[0].content[0].input_audio` has no `data`; add it",
        ),
    ],
)
def test_wrong_field_is_explained_in_plain_words(kind, fields, words):
    with pytest.raises(InvalidRequestError) as refusal:
        translate(kind, **fields)

    assert str(refusal.value) == words


def test_empty_values_and_other_spellings_are_read():
    messages = [None, {"content": "hello", "images": ["", None, "data:image/png;base64,"]}]

    request = translate(OllamaChat, messages=messages, keep_alive="-1", format=json.dumps(SCHEMA), shift="true")

    assert request.input == (Message("user", "hello"),)
    assert (request.keep_alive_s, request.schema, request.shift) == (math.inf, SCHEMA, True)
    assert translate(GenerateBody, images=["-_8"], keep_alive="300").input.images == (b"\xfb\xff",)
    assert translate(OpenAiChat, **user({"type": "image_url", "image_url": {"url": ""}})).input == (Message("user"),)


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        *((empty, {}) for empty in ("null", "", "[]", None, [])),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ({"a": 1}, {"a": 1}),
        ('{"a": "cu', {"arguments": '{"a": "cu'}),
        ("12 monkeys", {"arguments": "12 monkeys"}),
        ("[1]", {"arguments": [1]}),
    ],
)
@pytest.mark.parametrize("kind", [OllamaChat, OpenAiChat, ResponseBody, MessagesBody], ids=lambda kind: kind.__module__)
def test_past_call_is_rendered_whatever_its_arguments(kind, given, kept):
    call = {"name": "f", "arguments": given}
    turn = {"role": "assistant", "tool_calls": [{"function": call}]}
    if kind is MessagesBody:
        turn["content"] = [{"type": "tool_use", "name": "f", "input": given}]

    request = translate(kind, messages=[turn], input=[{"type": "function_call", **call}])

    assert request.input[0].tool_calls == (ToolCall("f", kept),)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (
            OpenAiChat,
            {"tools": [{"function": FUNCTION}, {"type": "web_search"}], "web_search_options": {}, "verbosity": "low"},
        ),
        (OpenAiChat, {"functions": [FUNCTION], "n": 0}),
        (
            OpenAiChat,
            {
                "tools": [{"function": FUNCTION}, OTHER],
                "tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": [{"function": FUNCTION}]}},
            },
        ),
        (
            ResponseBody,
            {
                "tools": [FIND, {"type": "web_search"}, {"type": "mcp"}],
                "text": {"verbosity": "low"},
                "background": True,
            },
        ),
        (ResponseBody, {"tools": [FIND, OTHER], "tool_choice": {"type": "allowed_tools", "tools": [FIND]}}),
        (ResponseBody, {"input": [{"type": "additional_tools", "tools": [FIND]}, {"type": "web_search_call"}, *HELLO]}),
        (
            MessagesBody,
            {"tools": [{"name": "find"}, {"type": "web_search_20250305", "name": "web_search"}], "mcp_servers": [{}]},
        ),
    ],
)
def test_offers_and_hints_are_passed_over(kind, fields):
    request = translate(kind, **{"messages": HELLO, "input": "hello"} | fields)

    assert ([tool.name for tool in request.tools], request.tool_choice.mode) == (["find"], "auto")
    assert request.input == (Message("user", "hello"),)


@pytest.mark.parametrize(
    ("output", "text"), [({"rows": 2}, '{"rows":2}'), ([{"stdout": "a", "stderr": "b"}], "ab"), ([{"text": "a"}], "a")]
)
def test_no_shape_of_a_result_loses_its_text(output, text):
    item = {"type": "shell_call_output", "call_id": "c", "output": output}

    assert translate(ResponseBody, input=[item]).input[0].content == text


def test_choice_among_no_tools_is_no_choice():
    assert translate(OpenAiChat, messages=HELLO, tools=[], tool_choice="required").tool_choice == ToolChoice()


def test_custom_tool_is_a_function_of_one_text_that_tells_its_grammar():
    tool = {"type": "custom", "name": "edit", "description": "Edits.", "format": {"definition": "start: /a+/"}}
    call = {"type": "custom_tool_call", "call_id": "c", "name": "edit", "input": "aa"}
    result = {"type": "custom_tool_call_output", "call_id": "c", "output": "done"}

    request = translate(
        ResponseBody, input=[call, result], tools=[tool], tool_choice={"type": "custom", "name": "edit"}
    )

    assert request.tools[0].parameters["required"] == ["input"]
    assert "start: /a+/" in request.tools[0].description
    assert request.tool_choice == ToolChoice("required", "edit")
    assert request.input == (
        Message("assistant", tool_calls=(ToolCall("edit", {"input": "aa"}, "c"),)),
        Message("tool", "done", tool_name="edit", tool_call_id="c"),
    )


@pytest.mark.parametrize("kind", [OpenAiChat, CompletionBody])
@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    ],
)
def test_other_servers_spellings_of_a_schema_are_enforced(kind, fields):
    assert translate(kind, messages=HELLO, prompt="hello", **fields).schema == SCHEMA


@pytest.mark.parametrize("kind", [OllamaChat, OpenAiChat, ResponseBody, MessagesBody], ids=lambda kind: kind.__module__)
def test_template_variables_are_passed_on_and_may_turn_thinking_on(kind):
    variables = {"enable_thinking": True, "Persona": None}

    request = translate(kind, messages=HELLO, input="hello", chat_template_kwargs=variables)

    assert (request.template_variables, request.think) == (variables, True)


def test_roles_and_levels_are_for_the_template_to_judge():
    request = translate(OpenAiChat, messages=[{"role": "Control", "content": "x"}], reasoning_effort="XHigh")

    assert (request.input[0].role, request.think) == ("control", "xhigh")


def test_no_block_in_a_tool_result_locks_the_chat():
    blocks = [{"type": "tool_reference", "tool_name": "find"}, {"type": "document", "source": {"type": "base64"}}]
    searched = [{"type": "server_tool_use", "input": {}}, {"type": "web_search_tool_result", "content": {"type": "e"}}]
    turns = [
        {"role": "assistant", "content": [*searched, {"type": "text", "text": "Found."}]},
        {"role": "user", "content": [{"type": "tool_result", "content": blocks}]},
    ]

    said, result = translate(MessagesBody, messages=turns).input

    assert said == Message("assistant", "Found.")
    assert result.content == "The tool find is available.\n[The tool returned a document block that you cannot read.]"


@pytest.mark.parametrize("end", [";", ""])
def test_billing_header_is_no_part_of_the_prompt(end):
    header = f"x-anthropic-billing-header: cc_version=2.1.9.a1f; cc_entrypoint=cli; cch=7b3e0{end}"
    blocks = [{"type": "text", "text": header}, {"type": "text", "text": "Be brief."}]
    expected = (Message("system", "Be brief."), Message("user", header))
    asked = [{"role": "user", "content": header}]

    assert translate(MessagesBody, system=blocks, messages=asked).input == expected
    assert (
        translate(OllamaChat, messages=[{"role": "system", "content": f"{header}\nBe brief."}, *asked]).input
        == expected
    )


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (OllamaChat, {"options": [], "tools": {}, "format": [], "tool_choice": {}}),
        (OpenAiChat, {"logit_bias": [], "chat_template_kwargs": "", "response_format": [], "temperature": ""}),
        (ResponseBody, {"metadata": [], "truncation": "", "reasoning": []}),
        (MessagesBody, {"thinking": [], "tools": {}, "output_config": {"format": {}}}),
    ],
)
def test_empty_value_of_the_wrong_type_is_absent(kind, fields):
    said = {"messages": HELLO, "input": "hello"}

    assert translate(kind, **said, **fields) == translate(kind, **said)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("REQUIRED", ToolChoice("required")),
        ({"type": "any"}, ToolChoice("required")),
        ("find", ToolChoice("required", "find")),
        ({"name": "find"}, ToolChoice("required", "find")),
    ],
)
def test_tool_choice_with_one_possible_meaning_is_read(written, meant):
    assert translate(OpenAiChat, messages=HELLO, tools=[FIND], tool_choice=written).tool_choice == meant


def test_file_in_a_result_that_cannot_be_read_becomes_a_note_but_a_users_is_refused():
    pdf = {"type": "input_file", "file_data": "data:application/pdf;base64,AAAA"}
    note = "[The tool returned a input_file block that you cannot read.]"
    result = {"type": "function_call_output", "call_id": "c", "output": [pdf]}

    assert translate(ResponseBody, input=[result]).input[0].content == note
    assert translate(OpenAiChat, messages=[{"role": "tool", "content": [pdf]}]).input[0].content == note
    with pytest.raises(InvalidRequestError, match="cannot read content of type 'input_file'"):
        translate(ResponseBody, input=[{"role": "user", "content": [pdf]}])


def test_tools_own_json_stays_json_and_a_text_file_is_read():
    rows = [{"type": "dog", "text": "Rex"}, {"text": "a", "score": 1}]
    url = "data:text/csv;base64," + base64.b64encode("\ufeffa,é".encode()).decode()
    attached = {"role": "user", "content": [{"type": "file", "file": {"file_data": url}}]}

    (result,) = translate(ResponseBody, input=[{"type": "function_call_output", "output": rows}]).input

    assert json.loads(result.content) == rows
    assert translate(OpenAiChat, messages=[attached]).input[0].content == "a,é"


@pytest.mark.parametrize(("written", "meant"), [(True, 0), (False, None), (0, 0), (3, 3)])
def test_completions_logprobs_may_be_a_switch(written, meant):
    (request,) = body.convert({"prompt": "a", "logprobs": written}, CompletionBody).requests()

    assert request.top_logprobs == meant
