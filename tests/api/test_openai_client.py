"""OpenAI's client, checking every reply against its own types, against the real server."""

import json

import openai
import pytest

from tests.api.test_ollama_client import GREETING, Town, says

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": WEATHER}]


def test_chat_stream_has_openais_order(openai_client, agent):
    usage = {"include_usage": True}
    *chunks, ending, last = openai_client.chat.completions.create(
        model=agent, messages=says("Hi"), stream=True, stream_options=usage
    )

    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == GREETING
    assert (ending.choices[0].finish_reason, last.choices, last.id) == ("stop", [], chunks[0].id)
    assert last.usage.total_tokens == last.usage.prompt_tokens + last.usage.completion_tokens


def test_chat_reports_reasoning_length_and_cached_tokens(openai_client, agent):
    create = openai_client.chat.completions.create
    thought = create(model=agent, messages=says("Ponder"), reasoning_effort="low")
    cut = create(model=agent, messages=says("Ponder"), reasoning_effort="low", max_completion_tokens=2)

    assert (thought.choices[0].message.reasoning, thought.choices[0].message.content) == ("Let me see.", "Forty-two.")
    assert thought.usage.completion_tokens_details.reasoning_tokens >= 2
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 2)
    assert cut.usage.prompt_tokens_details.cached_tokens > 0


def test_chat_tool_round_trip(openai_client, agent):
    with openai_client.chat.completions.stream(model=agent, messages=says("Forecast"), tools=TOOLS) as stream:
        (asked,) = stream.get_final_completion().choices
    (call,) = asked.message.tool_calls
    history = [*says("Forecast"), asked.message, {"role": "tool", "tool_call_id": call.id, "content": "sleet"}]

    (answer,) = openai_client.chat.completions.create(model=agent, messages=history, tools=TOOLS).choices

    assert (asked.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Tromsø"})
    assert (answer.finish_reason, answer.message.content) == ("stop", "Take a coat.")


def test_required_tool_is_called_by_a_model_that_would_chat(openai_client, agent):
    reply = openai_client.chat.completions.create(
        model=agent, messages=says("Hi"), tools=TOOLS, tool_choice="required", parallel_tool_calls=False
    )

    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["weather"]


def test_structured_output(openai_client, agent):
    chat = openai_client.chat.completions.parse(
        model=agent, messages=says("Describe"), response_format=Town, reasoning_effort="none"
    )
    response = openai_client.responses.parse(
        model=agent, input="Describe", text_format=Town, reasoning={"effort": "none"}
    )

    assert chat.choices[0].message.parsed == response.output_parsed == Town(city="Oslo", people=700000)


def test_n_choices_differ_repeat_with_their_seed_and_count_the_prompt_once(server, openai_client):
    request = {"model": server.model("tiny-llama"), "messages": says("Hi"), "max_tokens": 6, "seed": 1}
    request |= {"temperature": 100, "extra_body": {"top_k": 0}, "top_p": 1}  # so flat that only the draws matter
    one = openai_client.chat.completions.create(**request)
    three = openai_client.chat.completions.create(**request, n=3)
    streamed = ["", "", ""]
    for chunk in openai_client.chat.completions.create(**request, n=3, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""

    assert [choice.message.content for choice in three.choices] == streamed
    assert len(set(streamed)) == 3
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens > one.usage.completion_tokens


def test_logit_bias_and_logprobs(server, openai_client):
    (choice,) = openai_client.chat.completions.create(
        model=server.model("tiny-llama"),
        messages=says("Hi"),
        max_tokens=3,
        logit_bias={str(ord("z")): 100},
        logprobs=True,
        top_logprobs=4,
    ).choices

    assert choice.message.content == "zzz"
    assert [(entry.token, len(entry.top_logprobs)) for entry in choice.logprobs.content] == [("z", 4)] * 3


def test_prompt_over_the_context_is_refused_with_openais_code(openai_client, agent):
    with pytest.raises(openai.BadRequestError, match="2048") as caught:
        openai_client.chat.completions.create(model=agent, messages=says("word " * 300) * 3, stream=True)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_answer_each_prompt(openai_client, agent):
    reply = openai_client.completions.create(model=agent, prompt=["Hi", "sleet"], logprobs=1)

    assert [(choice.index, choice.text) for choice in reply.choices] == [(0, GREETING), (1, "Take a coat.")]
    assert (reply.choices[1].logprobs.tokens, reply.choices[1].logprobs.text_offset) == (["Take", " a coat."], [0, 4])


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_stream(server, agent):
    # OpenAI's own type forbids the null finish_reason that its chunks have, so this client does not check.
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")

    chunks = list(client.completions.create(model=agent, prompt="Hi", stream=True))

    assert "".join(chunk.choices[0].text for chunk in chunks) == GREETING
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_responses_stream_keeps_the_text_beside_the_call(openai_client, agent):
    tools = [{"type": "function", "strict": False, **WEATHER}]
    with openai_client.responses.stream(model=agent, input="Forecast", tools=tools) as stream:
        events = list(stream)
        asked = stream.get_final_response()
    message, call = asked.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "sleet"}

    answer = openai_client.responses.create(model=agent, input=[*says("Forecast"), message, call, result], tools=tools)

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item.type for event in events if event.type == "response.output_item.done"] == [
        "message",
        "function_call",
    ]
    assert (asked.output_text, json.loads(call.arguments)) == ("Checking.", {"city": "Tromsø"})
    assert answer.output_text == "Take a coat."
    assert answer.usage.input_tokens_details.cached_tokens > 0


def test_responses_reason_and_admit_being_cut(openai_client, agent):
    *_, last = openai_client.responses.create(model=agent, input="Ponder", reasoning={"effort": "low"}, stream=True)
    cut = openai_client.responses.create(model=agent, input="Hi", max_output_tokens=2)

    assert (last.response.output[0].summary[0].text, last.response.output_text) == ("Let me see.", "Forty-two.")
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_embeddings_are_the_same_in_base64_and_never_cut_unasked(server):
    # The client's strict check sees the base64 before it is unpacked.
    create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused").embeddings.create
    model = server.model("minilm")

    packed, plain = create(model=model, input=["a", "b"]), create(model=model, input="b", encoding_format="float")

    assert packed.data[1].embedding == pytest.approx(plain.data[0].embedding, abs=0.01)
    assert packed.usage.prompt_tokens == 6
    with pytest.raises(openai.BadRequestError, match="exceeds the context length"):
        create(model=model, input="word " * 1000)


def test_models_with_a_slash_are_listed_and_found(openai_client, agent):
    assert f"{agent}:latest" in [model.id for model in openai_client.models.list()]
    assert openai_client.models.retrieve(agent).owned_by == "team"
    with pytest.raises(openai.NotFoundError):
        openai_client.models.retrieve("absent")


def test_strict_tool_is_called_with_arguments_that_fit_whatever_the_model_would_write(openai_client, agent):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": city, "strict": True}}]

    reply = openai_client.chat.completions.create(
        model=agent, messages=says("Forecast"), tools=tools, reasoning_effort="none", max_tokens=200
    )

    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"city": "Oslo"}
