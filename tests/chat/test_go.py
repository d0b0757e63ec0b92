import asyncio

import pytest

from pannier.chat import budget
from pannier.chat.request import Message
from pannier.chat.templates.choosing import go_template
from pannier.chat.templates.interface import Conversation
from pannier.errors import InvalidRequestError
from tests.support.conversations import ANSWER, CALLING, QUESTION, RESULT, SYSTEM, THANKS, WEATHER


def render(source, *messages, **fields):
    return asyncio.run(budget.run(lambda: go_template(source).render(Conversation(messages or (QUESTION,), **fields))))


def test_messages_mode_merges_neighbours_and_collects_system_text():
    source = """ø{{ .System }}|{{ range $i, $m := .Messages }}
        {{- if ne .Role "system" }}{{ .Role }}={{ .Content }}
        {{- if eq (len (slice $.Messages $i)) 1 }}!{{ end }}{{ end }}
    {{- end }}"""

    text = render(source, SYSTEM, QUESTION, THANKS, Message("system", "Hurry."), RESULT, RESULT)

    assert text == "øBe brief.\n\nHurry.|user=Rain in Tromsø?\n\nThanks a lottool=Eleven degreestool=Eleven degrees!"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "{{ if .System }}S:{{ .System }} {{ end }}U:{{ .Prompt }} A:{{ .Response }}; ",
            "S:Be brief. U:Rain in Tromsø? A:It is mild.; U:Thanks a lot A:",
        ),
        ("[{{ .Prompt }}]", "[Rain in Tromsø?]It is mild.[Thanks a lot]"),
        (
            "{{ if .Suffix }}-{{ else if .Prompt }}[{{ .Prompt }}]{{ with 1 }}{{ $.Response }}/{{ end }}{{ end }}/",
            "[Rain in Tromsø?]It is mild.//[Thanks a lot]",
        ),
    ],
)
def test_legacy_mode_runs_once_a_turn_and_stops_at_the_last_response(source, expected):
    assert render(source, SYSTEM, QUESTION, ANSWER, THANKS) == expected


def test_insert_mode_has_prompt_and_suffix():
    source = "{{ if .Suffix }}<PRE>{{ .Prompt }}<SUF>{{ .Suffix }}<MID>{{ else }}{{ .Messages }}{{ end }}"

    assert go_template(source).insert("a", "b") == "<PRE>a<SUF>b<MID>"


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("{{ $call.Arguments }}", '{"city":"Bergen","days":2,"hours":[6,18]}'),
        ('{{ printf "%s(%v)" $call.Name (index $call.Arguments "days") }}', "get_weather(2)"),
        ("{{ json $tool.Description }}", r'"Weather \u003cnow\u003e \u0026 later"'),
        ("{{ $tool.Parameters.Properties.city }}", '{"type":"string","description":"A city"}'),
        ("{{ range $k, $p := $tool.Parameters.Properties }}{{ $p.Type }} {{ end }}", "string integer array string "),
        ("{{ range $tool.Parameters.Properties }}{{ toTypeScriptType . }} {{ end }}", "string number any[] string "),
        ("{{ slice (print .Tools) 0 32 }}", '[{"type":"function","function":{'),
        ("{{ .Think }} {{ .ThinkLevel }} {{ .IsThinkSet }} {{ len currentDate }}", "true medium true 10"),
        ('{{ printf "+%*s|%-*d|" 3 "" 2 1 }}', "+   |1 |"),
        ('{{ html "<a>" }} {{ urlquery "a b" }}', "&lt;a&gt; a+b"),
        ('{{ print 1 2 "a" 3 }}', "1 2a3"),
    ],
)
def test_values_print_as_in_ollama(action, expected):
    start = "{{ $call := (index (index .Messages 0).ToolCalls 0).Function }}{{ $tool := (index .Tools 0).Function }}"

    assert render(start + action, CALLING, tools=(WEATHER,), think=True) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ if .Prompt }}", "cannot be read"),
        ("{{ env 1 }}", "cannot be read"),
        ("{{ .Prompt.upper }}", "not allowed"),
        ("{{ range 99999999999 }}{{ end }}", "did not finish"),
        ('{{ define "a" }}{{ template "a" }}{{ end }}{{ template "a" }}', "depth"),
        ('{{ printf "%99999999d" 1 }}', "more than"),
        ('{{ printf "%*d" 99999999 1 }}', "more than"),
        ('{{ $x := "x" }}{{ range 60 }}{{ $x = print $x $x }}{{ end }}', "more than"),
        ('{{ $x := printf "%9999d" 1 }}{{ range 9999 }}{{ $x }}{{ end }}', "more than"),
    ],
)
def test_faulty_template_is_stopped_with_a_reason(source, message, monkeypatch):
    if message == "did not finish":
        go_template(source)
        monkeypatch.setattr(budget, "TIME_LIMIT_S", 0.1)

    with pytest.raises(InvalidRequestError, match=message):
        render(source)
