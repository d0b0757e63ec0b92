"""Requests that only a real server can show to be answered."""

import asyncio
import json

import pytest

from pannier.api import body
from pannier.api.http import zstd
from pannier.api.ollama import runners
from pannier.chat import jobs
from pannier.chat.request import Request
from pannier.store.store import Store
from tests.support import stores, tiny

HELLO = [{"role": "user", "content": "hello"}]
FORECAST = [{"role": "user", "content": "Forecast"}]


def test_doubled_slash_reaches_the_route(server):
    assert "models" in server.http.get(f"{server.url}//api//tags").json()


@pytest.mark.parametrize(
    ("frames", "cut", "status"), [(0, None, 200), (0, -3, 400), (body.MAX_BYTES // 2**20, None, 413)]
)
def test_zstd_body_is_unpacked_within_the_limit(server, agent, frames, cut, status):
    packed = zstd.compress(b" " * 2**20) * frames + zstd.compress(json.dumps({"model": agent, "input": "Hi"}).encode())

    reply = server.http.post("/v1/responses", content=packed[:cut], headers={"content-encoding": "zstd"})

    assert reply.status_code == status


def test_no_tokens_to_predict_means_no_limit(server, agent):
    asked = {"model": agent, "messages": HELLO, "stream": False, "options": {"num_predict": 0, "repeat_penalty": 0}}

    reply = server.http.post("/api/chat", json=asked).json()

    assert reply["message"]["content"] == "Hello there, world 🌍"
    assert reply["prompt_eval_cached_count"] == reply["prompt_cached_count"]


def test_chat_names_a_call_as_the_tool_was_offered(server, agent):
    def choice(**fields):
        reply = server.http.post("/v1/chat/completions", json={"model": agent, "messages": FORECAST, **fields})
        return reply.json()["choices"][0]

    custom, old = (
        choice(tools=[{"type": "custom", "custom": {"name": "weather"}}]),
        choice(functions=[{"name": "weather", "parameters": {"type": "object"}}], think=False),
    )

    assert custom["message"]["tool_calls"][0]["custom"] == {"name": "weather", "input": "Tromsø"}
    assert (old["message"]["function_call"]["name"], old["finish_reason"]) == ("weather", "function_call")


def test_completion_echoes_its_prompt(server, agent):
    reply = server.http.post("/v1/completions", json={"model": agent, "prompt": "Say: ", "echo": True, "max_tokens": 1})

    assert (reply.json()["choices"][0]["text"], reply.json()["timings"]["predicted_n"]) == ("Say: Hello", 1)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_effort_is_passed_over_by_a_model_that_cannot_think(server, path):
    effort = {"effort": "high"}
    fields = {"reasoning": effort, "output_config": effort, "max_tokens": 1, "max_output_tokens": 1}

    reply = server.http.post(
        path, json={"model": server.model("tiny-llama"), "messages": HELLO, "input": "a", **fields}
    )

    assert reply.status_code == 200, reply.text


def test_empty_text_has_an_embedding(server):
    reply = server.http.post("/v1/embeddings", json={"model": server.model("minilm"), "input": ""})

    assert len(reply.json()["data"][0]["embedding"]) == 384


def test_load_tells_the_context_that_requests_get_and_the_runner(server, agent):
    def loaded(**options):
        return server.http.post("/api/generate", json={"model": agent, "options": options}).json()["context_length"]

    assert (loaded(), loaded(num_ctx=100), loaded(num_ctx=10**6)) == (2048, 100, 2048)
    assert {row["runner"] for row in server.http.get("/api/ps").json()["models"]} <= {"ggml", "llamacpp"}


def test_ggufs_sampling_ranks_below_parameters_and_above_defaults(tmp_path):
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_p": 0.5}
    weights = tiny.save(tmp_path / "advising.gguf", "llama", metadata, {})
    store = Store(tmp_path / "models", tmp_path / "cache")
    stores.name_new(store, "advising/latest", stores.manifest(store, weights, params='{"top_p": 0.7}'))

    options = asyncio.run(jobs.options(Request("advising", ()), store.get("advising")))

    assert (options.temperature, options.top_p, options.top_k) == (0.6, 0.7, 40)


def test_list_names_its_children_and_the_one_that_runs(tmp_path, agent_file):
    store = Store(tmp_path / "models", tmp_path / "cache")
    stores.pulled(store, "listed/latest", stores.manifest(store, agent_file))

    model = store.get("listed")

    assert runners.details(model)["runner"] == "llamacpp"
    assert [(row["runner"], row["selected"]) for row in runners.manifests(model)] == [
        ("llamacpp", True),
        ("mlx", False),
    ]
