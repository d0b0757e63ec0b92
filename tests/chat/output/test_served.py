"""Grammars and thinking budgets through the real server, on models that would not comply by themselves."""

import json
from functools import partial

import jsonschema
import ollama
import openai
import pytest

from tests.support import tiny

WORD = {"type": "string", "maxLength": 8}
COUNT = {"type": "integer", "minimum": 1, "maximum": 30}
PERSON = {
    "type": "object",
    "$defs": {"Pet": {"type": "object", "properties": {"kind": {"enum": ["cat", "dog"]}}, "required": ["kind"]}},
    "properties": {
        "name": WORD,
        "age": COUNT,
        "pets": {"type": "array", "items": {"$ref": "#/$defs/Pet"}, "maxItems": 2},
        "born": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    },
    "required": ["name", "age", "pets", "born"],
}
PARAMETERS = {
    "weather": {"type": "object", "properties": {"city": WORD, "days": COUNT}, "required": ["city", "days"]},
    "lamp": {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in PARAMETERS.items()]
QUESTION = [{"role": "user", "content": "Describe a person."}]


@pytest.fixture(scope="module")
def random_model(server, tmp_path_factory):
    """Return a function from one of Ollama's parser names to a random model that uses that parser."""
    gguf = tiny.write("llama", tmp_path_factory.mktemp("random"), template="{{ tools | length }}" + tiny.CHATML)
    return lambda parser: server.add(f"random-{parser}", gguf, parser=parser)


@pytest.fixture(scope="module")
def complete(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield lambda **fields: client.chat.completions.create(messages=QUESTION, max_tokens=1500, **fields).choices[0]


def chat(server, model, **fields):
    reply = server.http.post("/api/chat", json={"model": model, "messages": QUESTION, "stream": False, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.mark.parametrize(("model", "answers"), [("tiny-llama", 5), ("tiny-qwen35", 2), ("smollm2", 1)])
def test_answer_fits_its_schema(server, model, answers):
    client = ollama.Client(server.url)

    for seed in range(answers):
        options = {"seed": seed, "temperature": 1.5, "num_predict": 1500}
        answer = client.chat(server.model(model), QUESTION, format=PERSON, options=options)

        assert answer.done_reason == "stop"
        jsonschema.validate(json.loads(answer.message.content), PERSON)


def test_answer_that_breaks_a_checked_rule_ends_in_an_error_that_names_it(server):
    twins = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    schema = {"type": "object", "properties": {"tags": twins}, "required": ["tags"]}
    ask = partial(ollama.Client(server.url).chat, server.model("tiny-llama"), QUESTION, format=schema)

    assert ask(options={"num_predict": 3}).done_reason == "length"
    with pytest.raises(ollama.ResponseError, match='rule "uniqueItems" at #/tags'):
        list(ask(stream=True))


def test_hundreds_of_optional_properties_are_enforced(server):
    properties = {f"p{number}": {"type": "boolean"} for number in range(600)}
    schema = {"type": "object", "properties": properties, "required": ["p599"]}

    answer = chat(server, server.model("tiny-llama"), format=schema, options={"seed": 1})

    jsonschema.validate(json.loads(answer["message"]["content"]), schema)


@pytest.mark.parametrize("parser", ["qwen3-thinking", "qwen3.5", "harmony", "gemma4"])
def test_tool_choice_is_enforced(random_model, complete, parser):
    model = random_model(parser)
    fields = {"model": model, "tools": TOOLS, "parallel_tool_calls": False, "extra_body": {"thinking_budget": 4}}

    required = complete(tool_choice="required", seed=1, **fields)
    named = complete(tool_choice={"type": "function", "function": {"name": "weather"}}, seed=2, **fields)

    assert named.message.tool_calls[0].function.name == "weather"
    for choice in (required, named):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name])


@pytest.mark.parametrize("parser", ["qwen3-thinking", "harmony"])
@pytest.mark.parametrize("think", [True, False])
def test_schema_holds_with_thinking_on_or_off(server, random_model, parser, think):
    budget = {"thinking_budget": 10} if think else {}
    answer = chat(server, random_model(parser), format=PERSON, think=think, options={"seed": 3}, **budget)

    assert bool(answer["message"].get("thinking")) == think
    jsonschema.validate(json.loads(answer["message"]["content"]), PERSON)


def test_thinking_ends_at_its_budget_and_the_answer_follows(server, random_model):
    options = {"seed": 4, "num_predict": 60}
    answer = chat(server, random_model("qwen3-thinking"), thinking_budget=20, options=options, logprobs=True)

    written = [entry["token"] for entry in answer["logprobs"]]
    assert answer["message"]["thinking"] == "".join(written[:20]).strip()
    assert answer["message"]["content"] == "".join(written[20:]).removeprefix("</think>").lstrip() != ""
