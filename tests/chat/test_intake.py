"""Who renders, and what a model is refused, from its stored files alone."""

import pytest

from pannier.chat import intake
from pannier.chat.capabilities import capabilities, shown_template, thinking
from pannier.chat.request import Completion, Message, Request, ToolCall, ToolChoice
from pannier.chat.templates.choosing import builtin, with_trained_tools
from pannier.errors import InvalidRequestError
from pannier.settings import Settings
from pannier.store.store import Store
from tests.support import tiny
from tests.support.conversations import QUESTION, WEATHER

QWEN = builtin("qwen3-vl", "thinks").text
UNREACHED_TOOLS = (
    "{% if documents %}" + QWEN + "{% endif %}{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
)
GO = "{{ range .Messages }}{{ .Content }}{{ end }}"
GO_TOOLS = (
    '{{ .Tools }}{{ range .Messages }}{{ if eq .Role "tool" }}{{ end }}{{ if .ToolCalls }}<call>{{ end }}{{ end }}'
)


@pytest.fixture(scope="module")
def create(server):
    store = Store(server.folder / "models", server.folder / "cache")

    def create(jinja=None, name="chooser", **fields):
        return store.get(server.add(name, tiny.write("llama", server.folder, layers=1, template=jinja), **fields))

    return create


def accept(model, *messages, **fields):
    return intake.accept(Request("m", messages or (QUESTION,), **fields), model, None)


@pytest.mark.parametrize(
    ("jinja", "fields", "forced", "expected"),
    [
        (tiny.CHATML, {}, None, tiny.CHATML),
        (tiny.CHATML, {"template": GO}, None, GO),
        (tiny.CHATML, {"template": GO}, False, tiny.CHATML),
        (QWEN, {"template": GO}, None, QWEN),
        (QWEN, {"template": GO}, True, GO),
        (QWEN, {"template": GO, "parser": "qwen3"}, None, GO),
        (UNREACHED_TOOLS, {"template": GO_TOOLS}, None, GO_TOOLS),
        (QWEN, {"template": GO_TOOLS}, None, QWEN),
        (builtin("qwen3-coder").text, {"template": GO_TOOLS}, None, GO_TOOLS),
        (tiny.CHATML, {"template": GO, "renderer": "cogito"}, None, tiny.CHATML),
        (None, {"template": GO, "renderer": "qwen3.5"}, None, builtin("qwen3.5").text),
        (None, {"renderer": "gemma4"}, None, builtin("gemma4").text),
        (None, {"renderer": "gemma4", "name": "gemma4:31b"}, None, builtin("gemma4", "large").text),
        (QWEN, {"template": tiny.CHATML, "renderer": "qwen3.5"}, True, tiny.CHATML),
        (None, {}, None, "{{ .Prompt }}"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_template_is_chosen_by_ollamas_rules(create, jinja, fields, forced, expected):
    assert shown_template(create(jinja, **fields), Settings(go_template=forced)) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"template": "{{ .Prompt }}{{ .Suffix }}"}, ["insert"]),
        ({"template": GO_TOOLS}, ["tools"]),
        ({"renderer": "qwen3-vl-instruct"}, ["tools"]),
        ({"renderer": "qwen3-vl-thinking"}, ["tools", "thinking"]),
    ],
)
def test_capabilities_follow_the_template_in_use(create, fields, expected):
    assert capabilities(create(**fields), Settings()) == ["completion", *expected]


def test_unknown_renderer_is_refused_but_for_raw_prompts(create):
    model = create(renderer="brand-new", template=GO)

    with pytest.raises(InvalidRequestError, match=r'renderer "brand-new".*raw prompts'):
        accept(model)
    assert intake.accept(Request("m", Completion("Hi", raw=True)), model, None).source is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": (WEATHER,)}, "registry.ollama.ai/library/chooser:latest does not support tools"),
        ({"think": True}, '"m" does not support thinking'),
        ({"top_logprobs": 21}, "between 0 and 20"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias"),
        ({"thinking_budget": -1}, "budget"),
    ],
)
def test_what_cannot_be_honoured_is_refused(create, fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        accept(create(tiny.CHATML), **fields)


def test_chat_has_a_limit_of_messages():
    with pytest.raises(InvalidRequestError, match="50001 messages"):
        intake.size(Request("m", (QUESTION,) * 50_001))


def test_model_that_can_think_does_unless_told_not_to(create):
    model = create(QWEN)
    requests = ({}, {"think": False}, {"think": "low"}, {"thinking_budget": 0})

    assert [accept(model, **fields).conversation.think for fields in requests] == [True, False, "low", False]


def test_results_are_tied_to_their_calls_by_id_or_name_or_order(create):
    calls = (ToolCall("a", {}), ToolCall("b", {}), ToolCall("c", {}, "third"))
    results = (Message("tool", tool_name="b"), Message("tool", tool_call_id="third"), Message("tool"))

    calling, *results = accept(create(QWEN), Message("assistant", tool_calls=calls), *results).conversation.messages

    ids = {call.name: call.id for call in calling.tool_calls}
    assert len(set(ids.values())) == 3
    assert [(result.tool_name, result.tool_call_id) for result in results] == [(name, ids[name]) for name in "bca"]


def test_hints_that_the_model_cannot_take_are_passed_over(create):
    chat = accept(create(tiny.CHATML), think="high", tools=(WEATHER,), tool_choice=ToolChoice("none")).conversation

    assert (chat.think, chat.tools) == (None, ())


def test_unknown_parser_is_refused_unless_the_template_shows_the_format(create):
    assert accept(create(QWEN, parser="brand-new")).format.calls
    with pytest.raises(InvalidRequestError, match=r'parser "brand-new".*passthrough'):
        accept(create(tiny.CHATML, parser="brand-new"))


def test_thinking_values_are_those_that_the_template_takes(create):
    with_levels = create("{{ reasoning_effort | default('low') }}" + QWEN)

    assert thinking(with_levels, Settings()) == {"values": [False, "low", "medium", "high"], "default": "low"}
    assert thinking(create(QWEN), Settings()) == {"values": [False, True], "default": True}
    assert thinking(create(tiny.CHATML), Settings()) is None


def test_only_the_largest_smollm2_gets_a_template_for_tools():
    own = "You are a helpful AI assistant named SmolLM" + tiny.CHATML

    assert [with_trained_tools(own, width) for width in (960, 2048)] == [own, builtin("smollm2").text]


def test_image_in_a_tools_result_does_not_lock_the_chat_of_a_model_that_cannot_see(create):
    model, picture = create(tiny.CHATML), (b"\x89PNG",)
    accepted = accept(model, QUESTION, Message("tool", "A screenshot", images=picture))

    assert accepted.media_files == [] and "was left out" in accepted.conversation.messages[-1].content
    with pytest.raises(InvalidRequestError, match="does not support images"):
        accept(model, Message("user", "Look", images=picture))
