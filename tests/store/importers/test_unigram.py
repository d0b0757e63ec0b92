"""Embedders and rerankers with a Unigram tokenizer, against what their reference implementations computed."""

import json

import numpy as np
import pytest

from pannier.errors import InvalidRequestError
from pannier.planner.plan import Files
from pannier.store.header import read_header
from pannier.store.importers import convert
from tests.layouts.models import embedded
from tests.store.importers import roberta
from tests.support import pretrained
from tests.support.references import cosines

RECORDED = json.loads(roberta.RECORDED.read_text())


def imported(folder):
    return Files(str(convert(folder, folder, "F32", lambda done, total: None)[0]))


def test_multilingual_minilm_gives_the_vectors_of_sentence_transformers():
    vectors = embedded(Files(str(pretrained.multilingual())), *roberta.SENTENCES).reshape(len(roberta.SENTENCES), -1)

    assert cosines(vectors[:, :64], np.array(RECORDED["multilingual"])).min() > 0.9999


def test_xlm_roberta_counts_positions_from_its_padding_token(tmp_path):
    files = imported(roberta.write(tmp_path))

    vectors = embedded(files, *roberta.TEXTS).reshape(len(roberta.TEXTS), -1)

    assert cosines(vectors, np.array(RECORDED["vectors"])).min() > 0.9999
    assert read_header(files.weights).of_architecture("context_length") == 32


def test_xlm_roberta_reranker_gives_the_scores_of_transformers(tmp_path):
    scores = embedded(imported(roberta.write(tmp_path, ranks=True)), *roberta.TEXTS, query=roberta.QUERY)

    assert scores == pytest.approx(RECORDED["scores"], abs=0.005)


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("tokenizer.json", lambda it: it["model"].update(type="WordLevel"), 'model.type is "WordLevel", which is not'),
        ("tokenizer.json", lambda it: it["model"].update(byte_fallback=True), "reads unknown letters as one"),
        ("tokenizer.json", lambda it: it["added_tokens"][1].pop("id"), "lacks the setting added_tokens[1].id"),
        ("tokenizer.json", lambda it: it["added_tokens"][1].update(id=-1), "added_tokens[1].id is -1"),
        ("tokenizer.json", lambda it: it.update(normalizer={"type": "NFKD"}), "(NFKD, then WhitespaceSplit, then"),
        ("tokenizer.json", lambda it: it["normalizer"].update(precompiled_charsmap=None), "splits text in a way"),
        ("config.json", lambda it: it.update(hidden_act="relu"), 'hidden_act is "relu"'),
        ("config.json", lambda it: it.update(id2label={"0": 1}), 'id2label is {"0": 1}'),
        ("config.json", lambda it: it.pop("hidden_size"), "lacks the setting hidden_size"),
        ("config.json", lambda it: it.update(pad_token_id=40), "leaves no position"),
    ],
)
def test_refusal_names_the_setting_and_the_remedy(tmp_path, file, change, words):
    content = json.loads((roberta.write(tmp_path) / file).read_text())
    change(content)
    (tmp_path / file).write_text(json.dumps(content))

    with pytest.raises(InvalidRequestError, match=r"; use a GGUF of this model instead$") as refusal:
        imported(tmp_path)

    assert words in str(refusal.value)
    assert "$" not in str(refusal.value)
