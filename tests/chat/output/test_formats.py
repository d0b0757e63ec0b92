import pytest

from pannier.chat.output.families import FAMILIES
from pannier.chat.output.formats import PLAIN, choose
from pannier.chat.output.grammar import constrain
from pannier.chat.output.parser_names import PARSERS
from pannier.chat.request import ToolChoice
from tests.support.output import CALL, CALLS, WEATHER, Parsed, accepts, parse

ARGUMENTS = '{"city": "Oslo", "days": 3}'
EACH, END, COMMA = "{{ range $i, $call := .ToolCalls }}", "{{ end }}", "{{ if $i }}, {{ end }}"
NAME, VALUES = "{{ $call.Function.Name }}", "{{ json $call.Function.Arguments }}"
ENVELOPE = f'{{"name": "{NAME}", "arguments": {VALUES}}}'
WRITTEN = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TURN_MARKERS = {
    "harmony": "<|start|>",
    "olmo3": "<functions>",
    "llama-3": "<|start_header_id|>ipython",
    "llama-4": "<|header_start|>ipython",
}


def go(assistant):
    source = "{{ .Tools }}{{ range .Messages }}{{ .Content }}" + assistant + "<|end|>{{ end }}"
    return choose(source, go=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_template_that_writes_a_familys_call_is_of_that_family(family):
    assert choose(TURN_MARKERS.get(family, "") + CALLS[family]).calls == FAMILIES[family].calls


def test_template_that_shows_no_format_is_plain():
    assert choose("{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}{{ tools }}") == PLAIN
    assert choose("{{ .Prompt }}", go=True) == PLAIN


def test_parser_name_beats_the_template_unless_it_is_unknown():
    assert choose(CALLS["hermes"], "qwen3-coder").calls == FAMILIES["qwen-xml"].calls
    assert choose(CALLS["hermes"], "passthrough") == PLAIN
    assert choose(CALLS["hermes"], "brand-new").calls == FAMILIES["hermes"].calls


def test_every_parser_name_but_passthrough_parses_something():
    assert [name for name in PARSERS if choose("", name) == PLAIN] == ["passthrough"]


def test_template_with_a_thinking_switch_is_trusted_to_use_it():
    assert choose("{% if enable_thinking %}<think>{% else %}</think>{% endif %}").thinking.switched
    assert not choose("{{ message.content.split('</think>')[-1] }}").thinking.switched


@pytest.mark.parametrize(
    ("block", "output"),
    [
        (f"<tool_call>\n{EACH}{ENVELOPE}\n{END}</tool_call>", CALLS["hermes"]),
        (f"[TOOL_CALLS] [{EACH}{ENVELOPE}{END}]</s>", f"[TOOL_CALLS] [{WRITTEN}]"),
        (f"<|tool_call|>[{EACH}{ENVELOPE}{END}]<|/tool_call|>", f"<|tool_call|>[{WRITTEN}]<|/tool_call|>"),
        (f"{EACH}\n{ENVELOPE}{END}", WRITTEN),
        (f" functools[{EACH}{COMMA}{ENVELOPE}{END}]", f"functools[{WRITTEN}]"),
        (f"Action: ```json\n[{EACH}{ENVELOPE}{END}]```", f"Action: ```json\n[{WRITTEN}]```"),
        (f"{EACH}<do {NAME}>{VALUES}</do>{END}", f"<do weather>{ARGUMENTS}</do>"),
        (f"{EACH}[TOOL_CALLS]{NAME}[CALL_ID]1[ARGS]{VALUES}{END}", CALLS["mistral"]),
    ],
)
def test_go_templates_calls_are_inferred_from_what_it_prints(block, output):
    format = go("{{- if .ToolCalls }}" + block + "{{ else }}none{{ end }}")
    grammar = constrain(format, "", tools=[WEATHER], choice=ToolChoice("required")).grammar

    assert parse(format, output, [WEATHER]) == Parsed(calls=(CALL,))
    assert accepts(grammar, output)


def test_go_template_that_shows_tools_but_no_calls_takes_bare_json():
    assert parse(go(""), WRITTEN, [WEATHER]) == Parsed(calls=(CALL,))


def test_go_templates_thinking_tags_are_the_text_around_the_thinking():
    format = go("{{ if and $.IsThinkSet .Thinking -}}\n <muse>\n{{ .Thinking }}\n</muse>\n{{ end }}")

    assert parse(format, "<muse> Hm.</muse> Yes.") == Parsed("Hm.", "Yes.")


def test_go_thinking_needs_both_tags_inside_the_loop_over_messages():
    assert go("{{ if .Thinking }}<think>{{ .Thinking }}{{ end }}").thinking is None
    assert choose("{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}", go=True).thinking is None
