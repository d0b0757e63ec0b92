"""Which draft a stored model gets."""

import re

import numpy as np
import pytest

from pannier.store import drafts
from pannier.store.layouts.heads import _NAMES
from tests.layouts.models import stored
from tests.support import drafted, tiny


def source_of(store, model):
    held = store.hold(model)
    held.release()
    return held.files.draft, held.files.notes


def test_much_smaller_model_with_the_same_vocabulary_is_found(store, tmp_path, monkeypatch):
    def add(name, **spec):
        return stored(store, name, model=tiny.write("llama", tmp_path, **spec))

    large = add("large", width=256, feed_forward=1024, layers=3)
    add("half", width=256, feed_forward=1024, layers=1)
    add("foreign", layers=1, vocabulary=1000)
    stored(store, "broken", model=tiny.write("llama", tmp_path, layers=1, seed=3)).weights.write_bytes(b"GGUF")
    monkeypatch.setattr(drafts, "SMALLEST_TARGET_BYTES", 0)
    assert source_of(store, large) == (None, ())

    add("padded", layers=2, vocabulary=300)
    source, _ = source_of(store, large)

    assert (source.name, source.kind) == ("padded:latest", "model")


def test_draft_that_cannot_be_driven_is_named_and_the_own_head_is_used(store, tmp_path):
    _, metadata, tensors = drafted.read(tiny.write("llama", tmp_path, layers=1))
    eagle = tiny.save(tmp_path / "eagle.gguf", "eagle3", metadata, tensors)

    source, [note] = source_of(store, stored(store, "m", model=drafted.with_head(tmp_path), draft=eagle))

    assert source.kind == "own head" and "EAGLE-3" in note


@pytest.mark.parametrize("missing", [None, "mtp.layers.0.attn_q.weight"])
def test_head_in_ollamas_layout_becomes_a_last_layer_if_it_is_whole(missing, store, tmp_path):
    arch, metadata, wanted = drafted.read(drafted.with_head(tmp_path))
    old_names = {f"blk.4.nextn.{new}.weight": f"mtp.{old}.weight" for old, new in _NAMES.items()}
    tensors = {
        old_names.get(name) or re.sub(r"^blk\.4\.", "mtp.layers.0.", name): data for name, data in wanted.items()
    }
    tensors = {name: data - bool(re.match(r"mtp.*norm", name)) for name, data in tensors.items() if name != missing}
    metadata |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": None}
    metadata["qwen35.attention.head_count_kv"] = [0, 1, 0, 1]

    held = store.hold(stored(store, "m", model=tiny.save(tmp_path / "ollama.gguf", arch, metadata, tensors)))

    _, _, found = drafted.read(held.files.weights)
    assert found.keys() == {name for name in wanted if not (missing and name.startswith("blk.4."))}
    assert all(np.array_equal(data, wanted[name]) for name, data in found.items())
    with drafted.Loop(held.files.weights, kind=held.files.draft.kind if held.files.draft else "model") as loop:
        loop.ask("Hello", 20)
        loop.finish()
    assert bool(loop.passes) == (not missing)
    held.release()
