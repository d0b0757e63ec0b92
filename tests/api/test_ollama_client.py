"""Ollama's own client and LangChain, against the real server."""

import json
import math
from datetime import UTC, datetime

import ollama
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama

from tests.support.server import wait_until

GREETING = "Hello there, world 🌍"


class Town(pydantic.BaseModel):
    city: str
    people: int


def weather(city: str) -> str:
    """Tell the weather.

    Args:
        city: Where
    """
    return "sleet"


def says(text):
    return [{"role": "user", "content": text}]


def test_stream_and_single_reply_agree(ollama_client, agent):
    chunks = list(ollama_client.chat(agent, says("Hi"), stream=True))
    reply = ollama_client.chat(agent, says("Hi"))

    assert "".join(chunk.message.content for chunk in chunks) == reply.message.content == GREETING
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert (reply.model, reply.done_reason, reply.eval_count) == (agent, "stop", chunks[-1].eval_count)
    assert reply.total_duration >= reply.eval_duration > 0


def test_generate_stops_counts_and_returns_its_context(server, ollama_client, agent):
    stopped = ollama_client.generate(agent, "Hi", options={"stop": ["re, w"]})
    cut = ollama_client.generate(agent, "Hi", options={"num_predict": 2})
    text = server.http.post("/api/detokenize", json={"model": agent, "tokens": cut.context}).json()["content"]

    assert (stopped.response, stopped.done_reason) == ("Hello the", "stop")
    assert (cut.response, cut.done_reason, cut.eval_count) == ("Hello there", "length", 2)
    assert text.endswith("assistant\nHello there")


def test_curl_needs_no_content_type_and_a_repeated_prompt_comes_from_the_cache(server, agent):
    form = {"content-type": "application/x-www-form-urlencoded"}
    text = json.dumps({"model": agent, "prompt": "Once more. " * 20})

    _, second = (server.http.post("/api/generate", content=text, headers=form) for _ in range(2))

    last = json.loads(second.text.splitlines()[-1])
    assert second.headers["content-type"] == "application/x-ndjson"
    assert last["prompt_eval_count"] > last["prompt_cached_count"] >= 220


def test_thinking_is_kept_apart(ollama_client, agent):
    message = ollama_client.chat(agent, says("Ponder"), think=True).message

    assert (message.thinking, message.content) == ("Let me see.", "Forty-two.")


def test_tool_round_trip(ollama_client, agent):
    asked = ollama_client.chat(agent, says("Forecast"), tools=[weather]).message
    (call,) = asked.tool_calls
    result = {"role": "tool", "tool_name": call.function.name, "content": weather(**call.function.arguments)}

    answer = ollama_client.chat(agent, [*says("Forecast"), asked, result], tools=[weather]).message

    assert (asked.content, call.function.name, call.function.arguments) == ("Checking.", "weather", {"city": "Tromsø"})
    assert (answer.content, answer.tool_calls) == ("Take a coat.", None)


def test_logprobs_cover_every_byte(ollama_client, server, agent):
    body = {"model": agent, "prompt": "Hi", "logprobs": True, "top_logprobs": 2, "stream": False}

    entries = server.http.post("/api/generate", json=body).json()["logprobs"]

    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == GREETING
    assert all(entry["logprob"] <= 0 and len(entry["top_logprobs"]) == 2 for entry in entries)
    assert ollama_client.generate(agent, "Hi", logprobs=True).logprobs[0].token == "Hello"


def test_long_chat_loses_old_turns_and_says_so_or_is_refused(server, agent):
    turns = [{"role": role, "content": "word " * 10} for role in ["user", "assistant"] * 5 + ["user"]]
    body = {"model": agent, "messages": turns, "options": {"num_ctx": 300}, "stream": False}

    refused = server.http.post("/api/chat", json=body | {"truncate": False})

    assert server.http.post("/api/chat", json=body).json()["truncated_messages"] >= 6
    assert refused.status_code == 400
    assert "300" in refused.json()["error"]


def test_render_only_shows_the_prompt(server, agent):
    reply = server.http.post("/api/chat", json={"model": agent, "messages": says("Hi"), "_debug_render_only": True})

    assert reply.json()["_debug_info"]["rendered_template"].endswith("user\nHi<|im_end|>\n<|im_start|>assistant\n")


def test_load_ps_and_unload(ollama_client, agent):
    def listed():
        return [model for model in ollama_client.ps().models if model.name == f"{agent}:latest"]

    assert ollama_client.generate(agent, keep_alive=-1).done_reason == "load"
    (row,) = listed()
    assert row.size > row.size_vram == 0
    assert (row.context_length, row.details.family) == (2048, "llama")
    assert row.expires_at.year > datetime.now(UTC).year + 200

    assert ollama_client.chat(agent, keep_alive=0).done_reason == "unload"
    wait_until(lambda: not listed(), "the model to unload")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ({"model": "absent"}, 404, "model 'absent' not found"),
        ({"options": {"top_p": "high"}}, 400, "top_p"),
        ({"format": {"type": "nonsense"}}, 400, "nonsense"),
        ({"images": [b"picture"]}, 400, "image"),
    ],
)
def test_refusal_of_a_stream_has_a_true_status(ollama_client, agent, arguments, status, cause):
    with pytest.raises(ollama.ResponseError, match=cause) as caught:
        list(ollama_client.generate(**{"model": agent, "prompt": "Hi", "stream": True} | arguments))
    assert caught.value.status_code == status


def test_tokenize_and_back(server, agent):
    tokens = server.http.post("/api/tokenize", json={"model": agent, "content": "né"}).json()["tokens"]

    assert tokens == list("né".encode())
    assert server.http.post("/api/detokenize", json={"model": agent, "tokens": tokens}).json() == {"content": "né"}


def test_embeddings_by_the_new_route_and_the_old(server, ollama_client):
    model = server.model("minilm")

    cat, kitten, tax = ollama_client.embed(model, ["a cat sleeps", "a kitten naps", "tax law"]).embeddings
    (short,) = ollama_client.embed(model, "a cat sleeps", dimensions=8).embeddings

    assert math.dist(cat, kitten) < math.dist(cat, tax)
    assert (len(cat), len(short), math.hypot(*short)) == (384, 8, pytest.approx(1, abs=1e-4))
    assert ollama_client.embeddings(model, "a cat sleeps").embedding == pytest.approx(cat, abs=0.01)
    assert ollama_client.embed(model, []).embeddings == []
    with pytest.raises(ollama.ResponseError, match="400"):
        ollama_client.embed(model, "word " * 1000, truncate=False)


@pytest.mark.parametrize("path", ["/api/rerank", "/v1/rerank"])
def test_rerank_puts_the_answer_first(server, path):
    documents = ["Bananas are yellow.", {"text": "Paris is the capital of France."}, "Lyon is in France."]
    body = {"model": server.model("reranker"), "query": "capital of France?", "documents": documents, "top_n": 2}

    results = server.http.post(path, json=body).json()["results"]

    assert [result["index"] for result in results] == [1, 2]
    assert results[0]["document"] == documents[1]
    assert 1 >= results[0]["relevance_score"] > 0.9 > results[1]["relevance_score"] >= 0


def test_langchain_calls_a_tool_and_reads_its_result(server, agent):
    model = ChatOllama(model=agent, base_url=server.url, validate_model_on_init=True).bind_tools([weather])

    asked = model.invoke("Forecast")
    (call,) = asked.tool_calls
    answer = model.invoke([HumanMessage("Forecast"), asked, ToolMessage("sleet", tool_call_id=call["id"])])

    assert (call["name"], call["args"]) == ("weather", {"city": "Tromsø"})
    assert answer.content == "Take a coat."
    assert answer.usage_metadata["input_tokens"] > asked.usage_metadata["input_tokens"]


def test_langchain_structured_output_fits_even_where_the_model_would_chat(server, agent):
    model = ChatOllama(model=agent, base_url=server.url, reasoning=False).with_structured_output(Town)

    assert model.invoke("Describe") == Town(city="Oslo", people=700000)
    assert isinstance(model.invoke("Hi"), Town)
