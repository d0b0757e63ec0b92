"""/v1/responses on a real server: what it stores, compacts and replies."""

import json

import pytest
from openresponses_types import types as spec

from pannier.api.response_store import ResponseStore
from pannier.errors import NotFoundError

WEATHER = {"type": "function", "name": "weather", "parameters": {"type": "object"}}
EVENTS = {
    next(iter(kind.model_fields["type"].annotation)).value: kind
    for name, kind in vars(spec).items()
    if name.endswith("StreamingEvent")
}


@pytest.fixture
def post(server, agent):
    return lambda path="", **fields: server.http.post(f"/v1/responses{path}", json={"model": agent, **fields})


def events(reply):
    return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: ")]


def tokens(reply):
    return reply.json()["usage"]["input_tokens"]


@pytest.mark.parametrize(
    "fields",
    [
        {"input": "Hi", "max_output_tokens": 2, "top_logprobs": 1},
        {"input": "Ponder", "reasoning": {"effort": "max", "summary": "auto"}, "metadata": {"a": "b"}},
        {"input": "Forecast", "tools": [WEATHER, {"type": "web_search"}], "tool_choice": WEATHER},
        {"input": "Describe", "text": {"format": {"type": "json_object"}}, "max_output_tokens": 4},
        {"input": [{"role": "user", "content": "Hi"}, {"type": "compaction_trigger"}]},
        {"input": ""},
    ],
    ids=lambda fields: str(fields["input"])[:8],
)
def test_reply_and_events_are_valid_open_responses(post, fields):
    spec.ResponseResource.model_validate(post(**fields).json())
    streamed = events(post(**fields, stream=True))

    for event in streamed:
        EVENTS[event["type"]].model_validate(event)
    assert [event["sequence_number"] for event in streamed] == list(range(len(streamed)))
    assert streamed[-1]["type"] in ("response.completed", "response.incomplete")


def test_previous_response_and_references_stand_for_their_items(post):
    asked = {"role": "user", "content": "Forecast"}
    first = events(post(input=[asked], tools=[WEATHER], instructions="Only now.", stream=True))[-1]["response"]
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "sleet"}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]

    spelled_out = post(input=[asked, *first["output"], result], tools=[WEATHER])
    chained = post(input=[result], previous_response_id=first["id"], tools=[WEATHER])
    referred = post(input=[asked, *references, result], tools=[WEATHER])

    assert tokens(chained) == tokens(referred) == tokens(spelled_out)
    assert chained.json()["output"][0]["content"][0]["text"] == "Take a coat."
    assert tokens(post(input="And?", previous_response_id=chained.json()["id"], tools=[WEATHER])) > tokens(chained)


def test_response_that_was_not_to_be_stored_is_not_found(post):
    first = post(input="Hi", store=False).json()

    reply = post(input="Hi", previous_response_id=first["id"])

    assert (first["store"], reply.status_code) == (False, 404)
    assert "send the whole conversation" in reply.text


def test_store_is_per_owner_and_never_gives_part_of_a_conversation():
    store = ResponseStore(bytes_per_owner=30_000)
    store.keep("ann", "r1", "", [b"1" * 10_000], {"m1": b"a"})
    store.keep("ann", "r2", "r1", [b"2"], {})
    store.keep("bob", "r3", "", [b"3" * 25_000], {})

    assert store.recall("ann", "r2") == [b"1" * 10_000, b"a", b"2"]
    with pytest.raises(NotFoundError):
        store.recall("bob", "m1")
    assert not store.keep("ann", "huge", "", [b"4" * 30_000], {})
    store.keep("ann", "r4", "r2", [b"4" * 25_000], {})
    with pytest.raises(NotFoundError):
        store.recall("ann", "r4")


def test_custom_tool_is_called_with_text(openai_client, agent):
    tool = {"type": "custom", "name": "weather"}

    with openai_client.responses.stream(model=agent, input="Forecast", tools=[tool]) as stream:
        call = stream.get_final_response().output[-1]

    assert (call.type, call.name, call.input) == ("custom_tool_call", "weather", "Tromsø")


def test_custom_tools_grammar_overrules_the_model(openai_client, agent):
    tool = {"type": "custom", "name": "weather", "format": {"type": "grammar", "syntax": "regex", "definition": "Oslo"}}

    response = openai_client.responses.create(model=agent, input="Forecast", tools=[tool], tool_choice="required")

    assert response.output[-1].input == "Oslo"


def test_streamed_call_that_breaks_its_schema_is_never_sent(post):
    city = {"type": "string", "not": {"pattern": "."}, "minLength": 1, "maxLength": 2}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}

    reply = post(input="Forecast", tools=[WEATHER | {"parameters": parameters}], tool_choice="required", stream=True)

    assert "function_call" not in reply.text
    assert 'rule "not" at #/city' in events(reply)[-1]["response"]["error"]["message"]


def test_only_what_open_responses_has_no_form_for_departs_from_it(openai_client, agent):
    """It has no custom tools, and allows only null as the schema of a format. OpenAI's types need both."""
    text = {"format": {"type": "json_schema", "name": "any", "schema": {"type": "object"}}}
    tools = [{"type": "custom", "name": "weather"}]
    create = openai_client.responses.with_raw_response.create
    reply = create(model=agent, input="Forecast", text=text, tools=tools, tool_choice="required")
    response = reply.parse().to_dict(mode="json")  # the client validates strictly

    assert response["output"].pop()["type"] == "custom_tool_call"
    assert response["text"]["format"]["schema"] == {"type": "object"}
    response["text"]["format"]["schema"] = None
    spec.ResponseResource.model_validate(response)


def test_compaction_keeps_the_system_text_and_is_read_when_sent_back(post):
    history = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "long " * 100}]

    compacted = post("/compact", input=history).json()
    spec.CompactResource.model_validate(compacted)
    standing, item = compacted["output"]
    sent_back = post(input=compacted["output"])

    assert standing["content"][0]["text"] == "Be brief."
    assert json.loads(item["encrypted_content"]) == {"summary": "Hello there, world 🌍"}
    assert tokens(post(input=[standing])) < tokens(sent_back) < 250
    assert tokens(post(previous_response_id=compacted["id"])) == tokens(sent_back)


def test_summary_that_was_cut_is_an_error(post):
    reply = post("/compact", input="Hi", max_output_tokens=1)

    assert (reply.status_code, "the summary was cut off" in reply.text) == (400, True)
