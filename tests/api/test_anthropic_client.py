"""Anthropic's client, checking every reply against its own types, against the real server."""

import anthropic
import pytest

from tests.api.test_ollama_client import GREETING, Town, says

TOOLS = [{"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}]


@pytest.fixture(params=["whole", "streamed"])
def create(request, anthropic_client, agent):
    def whole(messages, **fields):
        return anthropic_client.messages.create(**{"model": agent, "max_tokens": 99, **fields}, messages=messages)

    def streamed(messages, **fields):
        with anthropic_client.messages.stream(**{"model": agent, "max_tokens": 99, **fields}, messages=messages) as s:
            return s.get_final_message()

    return whole if request.param == "whole" else streamed


def test_each_way_of_ending(create):
    ended, cut, stopped = create(says("Hi")), create(says("Hi"), max_tokens=1), create(says("Hi"), stop_sequences=[","])

    assert (ended.content[0].text, ended.stop_reason) == (GREETING, "end_turn")
    assert (cut.content[0].text, cut.stop_reason) == ("Hello", "max_tokens")
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Hello there",
        "stop_sequence",
        ",",
    )


def test_empty_answer_still_has_a_text_block(create):
    assert [block.text for block in create(says("Hi"), stop_sequences=["Hello"]).content] == [""]


def test_usage_adds_up_to_the_counted_tokens(create, anthropic_client, agent):
    fields = {"system": "Be kind. " * 10, "tools": TOOLS}
    counted = anthropic_client.messages.count_tokens(model=agent, messages=says("Hi"), **fields).input_tokens

    _, usage = (create(says("Hi"), **fields).usage for _ in range(2))

    assert usage.input_tokens + usage.cache_read_input_tokens == counted
    assert usage.cache_read_input_tokens > usage.input_tokens


def test_thinking_comes_first_unless_omitted(create):
    thought, text = create(says("Ponder"), thinking={"type": "enabled", "budget_tokens": 50}).content
    hidden, _ = create(says("Ponder"), thinking={"type": "adaptive", "display": "omitted"}).content

    assert (thought.thinking, text.text, hidden.thinking) == ("Let me see.", "Forty-two.", "")


def test_tool_round_trip(create):
    asked = create(says("Forecast"), tools=TOOLS)
    text, call = asked.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "sleet"}

    answer = create([*says("Forecast"), {"role": "assistant", "content": asked.content}, *says([result])], tools=TOOLS)

    assert (asked.stop_reason, text.text, call.input) == ("tool_use", "Checking.", {"city": "Tromsø"})
    assert answer.content[0].text == "Take a coat."


def test_structured_output(anthropic_client, agent):
    reply = anthropic_client.messages.parse(model=agent, max_tokens=99, messages=says("Describe"), output_format=Town)

    assert reply.parsed_output == Town(city="Oslo", people=700000)


def test_errors_have_anthropics_shape(create):
    with pytest.raises(anthropic.NotFoundError) as caught:
        create(says("Hi"), model="absent")
    assert caught.value.body["error"] == {"type": "not_found_error", "message": "model 'absent' not found"}
