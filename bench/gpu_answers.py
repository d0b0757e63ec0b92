"""Checks for `bench.gpu` that a card gives the CPU's answers, in each way that a model can be put on it.

Each starts a server of its own beside the one that it is given, whose `trained` is a GGUF of SmolLM2-1.7B.
"""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bench import models
from pannier.engine.schedule.cells import common_length
from tests.support import drafted, tiny
from tests.support.server import Server
from tests.support.streams import Stream, generate, loaded
from tests.support.workers import Worker

QUESTIONS = {
    "What is the capital of France?": "Paris",
    "What is 12 plus 30?": "42",
    "Which planet is known as the Red Planet?": "Mars",
}
GREEDY = {"temperature": 0}
PROMPT = "The quick brown fox jumps over the lazy dog. " * 3  # more than a card needs to take over the host's layers


@contextmanager
def serving(path, *, draft=None, **env):
    """A server with the model `m`."""
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), **env) as server:
        server.add("m", path, **{"draft_files": {"draft.gguf": server.upload(draft)}} if draft else {})
        try:
            yield server
        except Exception as error:
            error.add_note(server.log())
            raise


def plan(server):
    """Of a model that has layers off the host."""
    found = loaded(server)["m"]["plan"]
    assert any(share["layers"] for share in found["devices"][:-1]), found
    return found


def logprob_gap(server, **options):
    """The largest difference from the CPU in the first token's logprobs."""

    def logprobs(**own):
        reply = generate(server, "m", PROMPT, 1, GREEDY | own, logprobs=True, top_logprobs=5).raise_for_status().json()
        return {each["token"]: each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]}

    found = logprobs(**options)
    plan(server)
    server.http.post("/api/generate", json={"model": "m", "keep_alive": 0})
    wanted = logprobs(num_gpu=0, num_batch=256)
    gap = max(abs(found[token] - wanted[token]) for token in found.keys() & wanted.keys())
    assert gap < 0.5, (found, wanted)
    return f"logprobs within {gap:.3f} of the CPU's"


def trained_answers(given):
    found = []
    for cache_type, options in ("f16", {}), ("q8_0", {}), ("f16", {"num_gpu": 12}):
        with serving(given.trained or models.path("1.7b"), OLLAMA_KV_CACHE_TYPE=cache_type) as server:
            for question, word in QUESTIONS.items():
                answer = generate(server, "m", question, 40, GREEDY | options, raw=False).json()["response"]
                assert word in answer, (cache_type, options, answer)
            found.append(f"{plan(server)['devices'][0]['layers']} layers with {cache_type}")
    return "right answers with " + ", ".join(found)


def quantised_cache(given):
    with serving(tiny.write("llama", given.folder), OLLAMA_KV_CACHE_TYPE="q8_0") as server:
        return logprob_gap(server)


def partly_on_the_card(given):
    """The layers on the host have weights of a type that Pannier's kernels take."""
    with serving(tiny.write("llama", given.folder, width=256, feed_forward=512, tensor_type="Q8_0")) as server:
        return logprob_gap(server, num_gpu=3)


def worker_with_the_card(given):
    with Worker("4GiB", cards="0") as worker:
        path = tiny.write("llama", given.folder, vocabulary=3000)
        with serving(path, PANNIER_WORKERS=worker.address, CUDA_VISIBLE_DEVICES="") as server:
            assert generate(server, "m", PROMPT, 40).json()["eval_count"] == 40
            return logprob_gap(server)


def card_and_worker(given):
    """The nearest that one card comes to two."""
    with Worker("4GiB", cards="0") as worker:
        path = tiny.write("llama", given.folder, vocabulary=3000, layers=12)
        with serving(path, PANNIER_WORKERS=worker.address, OLLAMA_SCHED_SPREAD=1) as server:
            assert generate(server, "m", PROMPT, 40).json()["eval_count"] == 40
            layers = [share["layers"] for share in plan(server)["devices"][:-1]]
            assert len(layers) == 2 and all(layers), layers
            return f"{layers[0]} and {layers[1]} layers, with {logprob_gap(server)}"


def embedding(given):
    arch, metadata, tensors = drafted.read(tiny.write("llama", given.folder))
    passages = [PROMPT[:length] for length in range(5, 130, 3)]
    with serving(
        tiny.save(given.folder / "embedder.gguf", arch, metadata | {"llama.pooling_type": 1}, tensors)
    ) as server:

        def embed(**options):
            reply = server.http.post("/api/embed", json={"model": "m", "input": passages, "options": options})
            return np.array(reply.raise_for_status().json()["embeddings"])

        on_card = embed()
        plan(server)
        least = (on_card * embed(num_gpu=0)).sum(axis=1).min()
    assert least > 0.99
    return f"the cosine with the CPU's vectors is at least {least:.5f}"


def device_sampling(given):
    """Alone and with no drafts, a request has the same batches both ways, and so the same logits."""
    path, texts = tiny.write("llama", given.folder, vocabulary=128_256), []
    choices = {}, GREEDY, {"presence_penalty": 1.5}, {"top_k": 500}
    for switch in "on", "off":
        with serving(path, PANNIER_DEVICE_SAMPLING=switch, PANNIER_SPECULATION="off") as server:
            texts.append(
                [
                    generate(server, "m", f"{n}", 60, each | {"seed": 1}).json()["response"]
                    for n, each in enumerate(choices)
                ]
            )
            streams = [Stream(server, "m", f"Stream {n}", 60, choices[n % 4]) for n in range(16)]
            assert [stream.last().get("eval_count") for stream in streams] == [60] * 16
            plan(server)
    assert texts[0] == texts[1], texts
    return "the same tokens as from whole rows, and sixteen mixed streams finished"


def drafts_on_the_card(given):
    """Rounding depends on the batch, so texts may part at a near tie, but not at once."""
    large = tiny.write("llama", given.folder, layers=48)
    pairs = {
        "model": (large, tiny.write("llama", given.folder, layers=1)),
        "head": (drafted.with_head(given.folder), None),
    }
    found = []
    for kind, (path, draft) in (pairs | {"assistant": drafted.with_assistant(given.folder)}).items():
        with serving(path, PANNIER_SPECULATION="off") as server:
            plain = generate(server, "m", "Once", 200, GREEDY).json()["response"]
        with serving(path, draft=draft) as server:
            reply = generate(server, "m", "Once", 200, GREEDY).raise_for_status().json()
            assert plan(server)["devices"][0]["draft"] and "The runner of" not in server.log(), server.log()
        same = common_length(plain, reply["response"])
        assert same >= 5, (plain, reply["response"])
        found.append(
            f"{kind} {same} ({reply.get('draft_accepted_count', 0)} of {reply.get('draft_count', 0)} drafts kept)"
        )
    return "tokens of 200 before a text parts from the plain one: " + ", ".join(found)


CHECKS = (
    *(device_sampling, drafts_on_the_card, quantised_cache, partly_on_the_card),
    *(worker_with_the_card, card_and_worker, embedding, trained_answers),
)
