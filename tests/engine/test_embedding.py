"""The embedder on real contexts, against what the reference implementations computed."""

from contextlib import ExitStack

import gguf
import numpy as np
import pytest

from pannier.engine.embed.embedder import Embedder
from pannier.engine.embed.lanes import Lanes
from pannier.engine.embed.passages import Passage
from pannier.engine.ipc.work import Passages
from pannier.engine.llama import loading
from pannier.engine.llama.context import Context
from pannier.errors import InvalidRequestError, PromptTooLongError, RunnerError
from pannier.planner.plan import ContextShape, Files, Placement
from pannier.store.header import read_header
from pannier.store.importers import convert
from tests.support import checkpoints, pretrained, tiny
from tests.support.references import DOCUMENTS, LONG, QUERY, TEXTS, cosines, recorded


@pytest.fixture
def load():
    def embedder(path, batch_tokens=512, threads=1):
        shape = ContextShape(pool_tokens=512, slots=8, batch_tokens=batch_tokens, max_outputs=batch_tokens)
        model = loading.load_model(Files(str(path)), Placement())
        stack.callback(model.close)
        context = Context(model, shape, threads, [], 64 << 20)
        stack.callback(context.close)
        return Embedder(context)

    with ExitStack() as stack:
        yield embedder


def passages(texts, query=None, *, truncate=True):
    return Passages(texts, 1 << 20, truncate, query)


def drain(embedder):
    outcomes = {}
    while embedder.busy:
        outcomes |= embedder.step()
    return outcomes


def rows(vectors):
    return np.frombuffer(vectors.float32, np.float32).reshape(-1, vectors.width)


def run(embedder, texts, query=None):
    embedder.submit(0, embedder.tokenize(passages(texts, query)))
    return rows(drain(embedder)[0])


def causal_embedder(folder, mode="lasttoken"):
    checkpoints.make_embedder(checkpoints.write("qwen3", folder), mode)
    return convert(folder, folder, "F32", lambda done, total: None)[0]


@pytest.mark.parametrize("kernels", ["0", "1"])
def test_vectors_match_sentence_transformers(load, kernels, monkeypatch):
    monkeypatch.setenv("PANNIER_KERNELS", kernels)

    assert cosines(run(load(pretrained.minilm()), TEXTS), recorded("minilm")).min() > 0.9999


def test_scores_match_sentence_transformers(load):
    assert run(load(pretrained.reranker()), DOCUMENTS, QUERY)[:, 0] == pytest.approx(recorded("reranker"), abs=0.03)


def test_requests_share_one_batch_and_get_their_own_rows(load):
    embedder = load(pretrained.minilm())
    for request, texts in enumerate([TEXTS[:2], TEXTS[2:3], []]):
        embedder.submit(request, embedder.tokenize(passages(texts)))

    outcomes = dict(embedder.step())

    assert cosines(np.vstack([rows(outcomes[request]) for request in range(3)]), recorded("minilm")[:3]).min() > 0.9999
    assert outcomes[0].token_count == 12 + 2


def test_lanes_give_the_vectors_of_one_context(load, monkeypatch):
    started, start = [], Lanes.start
    monkeypatch.setattr(Lanes, "start", lambda *arguments: started.append(start(*arguments)) or started[-1])
    texts = [f"{number}. {text}" for number in range(6) for text in TEXTS]

    alone, in_lanes = (run(load(pretrained.minilm(), threads=threads), texts) for threads in (1, 3))

    assert len(started) > 3
    assert cosines(in_lanes, alone).min() > 0.9999


def test_request_cancelled_while_a_lane_reads_it_spoils_no_other(load):
    embedder = load(pretrained.minilm(), threads=2)
    for request in 0, 1:
        embedder.submit(request, embedder.tokenize(passages(TEXTS * 4)))
    embedder.step()

    embedder.cancel(0)
    outcomes = drain(embedder)

    assert list(outcomes) == [1]
    assert cosines(rows(outcomes[1]), np.tile(recorded("minilm"), (4, 1))).min() > 0.9999


def test_input_longer_than_the_batch_is_cut_or_refused(load):
    embedder = load(pretrained.minilm(), batch_tokens=64)

    embedder.submit(0, embedder.tokenize(passages([LONG])))

    assert drain(embedder)[0].token_count == 64
    with pytest.raises(PromptTooLongError, match="and 64 fit"):
        embedder.tokenize(passages([LONG], truncate=False))


def test_each_kind_of_model_refuses_the_other_kind_of_work(load):
    with pytest.raises(InvalidRequestError, match="cannot rerank"):
        load(pretrained.minilm()).tokenize(passages(["a"], "b"))
    with pytest.raises(InvalidRequestError, match="gives no embeddings"):
        load(pretrained.reranker()).tokenize(passages(["a"]))


@pytest.mark.parametrize("mode", ["lasttoken", "mean_tokens"])
@pytest.mark.parametrize("batch_tokens", [24, 128], ids=["in chunks", "packed"])
def test_causal_embedder_matches_transformers(mode, batch_tokens, load, tmp_path):
    embedder = load(causal_embedder(tmp_path, mode), batch_tokens, threads=2)

    embedder.submit(0, [Passage(checkpoints.TOKENS), Passage([7, 8, 9]), Passage(checkpoints.TOKENS)])

    for row in rows(drain(embedder)[0])[::2]:
        assert row == pytest.approx(recorded(f"qwen3 {mode}"), abs=0.01)


def test_causal_embedder_ends_a_cut_input_with_its_closing_token(load, tmp_path):
    (passage,) = load(causal_embedder(tmp_path), 32).tokenize(passages([LONG]))

    assert (len(passage.tokens), passage.tokens[-1]) == (256, 2)


def test_cancel_in_the_middle_of_a_passage_leaves_nothing_behind(load, tmp_path):
    embedder = load(causal_embedder(tmp_path), 24)
    embedder.submit(0, [Passage([9] * 100)] * 3)
    embedder.submit(1, [Passage(checkpoints.TOKENS)])
    embedder.step()

    embedder.cancel(0)

    ((request, vectors),) = drain(embedder).items()
    assert request == 1
    assert rows(vectors)[0] == pytest.approx(recorded("qwen3 lasttoken"), abs=0.01)


def test_input_that_overflows_fails_its_own_request_only(load, tmp_path):
    path = causal_embedder(tmp_path, "mean_tokens")
    header, poisoned = read_header(path), 3
    (table,) = (tensor for tensor in header.tensors if tensor.name == "token_embd.weight")
    np.memmap(path, np.float32, "r+", header.data_offset + table.offset, table.shape[::-1])[poisoned] = np.nan
    embedder = load(path)
    embedder.submit(0, [Passage([7]), Passage([7, poisoned, 8])])
    embedder.submit(1, [Passage(checkpoints.TOKENS)])

    outcomes = drain(embedder)

    assert isinstance(outcomes[0], RunnerError)
    assert "input 1" in str(outcomes[0])
    assert rows(outcomes[1])[0] == pytest.approx(recorded("qwen3 mean_tokens"), abs=0.01)


def test_reranker_with_a_template_scores_the_filled_template(load, tmp_path):
    source = causal_embedder(tmp_path)
    header = read_header(source)
    tensors = {
        tensor.name: np.memmap(source, np.float32, "r", header.data_offset + tensor.offset, tensor.shape[::-1])
        for tensor in header.tensors
    }
    head = tensors["cls.output.weight"] = tiny.Draw(0).matrix(2, checkpoints.WIDTH)
    metadata = {key: value for key, value in header.metadata.items() if not key.startswith("general.")} | {
        "qwen3.pooling_type": int(gguf.PoolingType.RANK),
        "qwen3.classifier.output_labels": ["yes", "no"],
        "tokenizer.chat_template.rerank": "<s>Query: {query}\nDocument: {document}</s>",
    }
    reranker = load(tiny.save(tmp_path / "reranker.gguf", "qwen3", metadata, tensors))

    scores = run(reranker, DOCUMENTS[:3], QUERY)[:, 0]

    yes, no = head @ run(load(source), [f"<s>Query: {QUERY}\nDocument: {text}" for text in DOCUMENTS[:3]]).T
    assert scores == pytest.approx(1 / (1 + np.exp(no - yes)), abs=0.003)
