"""Embedding and reranking through a real server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import checkpoints, pretrained
from tests.support.references import DOCUMENTS, LONG, QUERY, TEXTS, cosines, recorded


def embed(server, texts, model=None, **fields):
    return server.http.post("/api/embed", json={"model": model or server.model("minilm"), "input": texts, **fields})


def create_from_folder(server, name, folder):
    files = {path.relative_to(folder).as_posix(): server.upload(path) for path in folder.rglob("*") if path.is_file()}
    reply = server.http.post("/api/create", json={"model": name, "files": files, "stream": False})
    assert reply.status_code == 200, reply.text
    return name


def test_uploaded_checkpoint_embeds_as_sentence_transformers_does(server):
    model = create_from_folder(server, "minilm-imported", pretrained.checkpoint(pretrained.MINILM))

    vectors = np.array(embed(server, TEXTS, model, keep_alive=0).json()["embeddings"])

    assert cosines(vectors, recorded("minilm")).min() > 0.9999
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)


def test_concurrent_requests_each_get_their_own_vectors(server):
    orders = [[(client + n * n) % 3 for n in range(1 + 3 * client)] for client in range(8)]
    server.model("minilm")

    with ThreadPoolExecutor(len(orders)) as clients:
        replies = clients.map(lambda order: embed(server, [TEXTS[index] for index in order]), orders)

    for order, reply in zip(orders, replies, strict=True):
        assert cosines(np.array(reply.json()["embeddings"]), recorded("minilm")[order]).min() > 0.9999


def test_huge_input_is_cut_to_its_head(server):
    reply = embed(server, LONG * 1000).json()

    assert reply["prompt_eval_count"] == 256
    assert cosines(np.array(reply["embeddings"][0]), recorded("minilm")[-1]) > 0.9999


def test_num_ctx_limits_an_input(server):
    assert embed(server, LONG, options={"num_ctx": 32}).json()["prompt_eval_count"] == 32


def test_long_input_is_refused_if_it_may_not_be_cut(server):
    reply = embed(server, ["short", LONG], truncate=False)

    assert reply.status_code == 400
    assert "input 1 has at least" in reply.json()["error"]


def test_relevance_is_the_cross_encoders_probability(server):
    request = {"model": server.model("reranker"), "query": QUERY, "documents": DOCUMENTS, "keep_alive": 0}

    results = server.http.post("/v1/rerank", json=request).json()["results"]

    order, scores = [each["index"] for each in results], np.array([each["relevance_score"] for each in results])
    assert server.http.post("/api/show", json={"model": request["model"]}).json()["capabilities"] == ["rerank"]
    assert order == np.argsort(-recorded("reranker")).tolist()
    assert np.log(scores / (1 - scores)) == pytest.approx(recorded("reranker")[order], abs=0.03)


def test_causal_embedder_reads_an_input_longer_than_its_batch(server, tmp_path):
    checkpoints.make_embedder(checkpoints.write("qwen3", tmp_path, max_position_embeddings=8192), "lasttoken")
    model = create_from_folder(server, "causal-embedder", tmp_path)

    reply = embed(server, [LONG + "a", LONG + "b", LONG + "a"], model, truncate=False, keep_alive=0).json()

    first, other, again = np.array(reply["embeddings"])
    assert reply["prompt_eval_count"] > 3 * 2048
    assert np.linalg.norm(first - again) < np.linalg.norm(first - other) / 10
