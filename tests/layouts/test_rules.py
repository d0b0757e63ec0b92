import base64
from pathlib import Path

import gguf
import numpy as np
import pytest

from pannier.engine.llama import loading
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.errors import InvalidRequestError
from pannier.planner.plan import Files, Placement
from pannier.store import layouts
from pannier.store.header import read_header
from pannier.store.importers import convert
from pannier.store.layouts import rewrite
from pannier.store.store import Store
from tests.layouts.models import contents, embedded, marked, stored
from tests.store.importers import roberta
from tests.support import tiny
from tests.support.logits import Direct


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "models", tmp_path / "cache")


@pytest.mark.parametrize("arch", tiny.ARCHITECTURES)
def test_ordinary_files_are_used_in_place(store, tmp_path, arch):
    parts = {"model": tiny.write(arch, tmp_path), "adapter": tiny.lora(arch, tmp_path)}
    model = stored(store, "m", projector=tiny.projector("gemma3", tmp_path), **parts)

    files = layouts.runnable(model, store.cache_dir)

    assert files == Files(str(model.weights), str(model.projector), (str(model.adapters[0]),), identity=files.identity)
    assert not store.cache_dir.exists()


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "advice"),
    [
        ("gptoss", {}, ["blk.0.ffn_gate_up_exps.weight"], "gpt-oss"),
        ("mllama", {}, [], "gemma-3"),
        ("gemma3", {}, ["dense.0.weight"], "USER/REPOSITORY"),
        ("olmo3", {}, ["a.blk.0.attn_q.weight"], "USER/REPOSITORY"),
        ("bert", {"tokenizer.ggml.precompiled_charsmap": ["A", "?"]}, [], "USER/REPOSITORY"),
        ("unheard-of", {}, ["v.blk.0.attn_q.weight"], "USER/REPOSITORY"),
        ("qwen25vl", {}, ["v.unexpected.weight"], "USER/REPOSITORY"),
    ],
)
def test_other_layouts_are_refused_with_what_to_pull(store, tmp_path, architecture, keys, tensors, advice):
    model = stored(store, "m", model=marked(tmp_path, architecture, keys, tensors))

    with pytest.raises(InvalidRequestError, match=rf"'m:latest' .*{architecture}.*pannier pull hf\.co/.*{advice}"):
        layouts.runnable(model, store.cache_dir)


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors"),
    [
        ("gemma3n", {}, ["token_embd.weight", "per_layer_token_embd.weight"]),
        ("gemma4", {"tokenizer.ggml.model": "gemma4"}, []),
        ("llama4", {}, ["token_embd.weight"]),
        ("qwen35moe", {}, ["blk.0.ssm_dt.bias", "blk.0.ssm_beta.weight"]),
        ("gpt-oss", {}, ["blk.0.attn_sinks.weight"]),
        ("qwen3next", {}, ["blk.0.ssm_dt.bias"]),
        ("qwen3vl", {"qwen3vl.rope.dimension_sections": [24, 20, 20, 0]}, []),
        ("mistral3", {"mistral3.rope.scaling.yarn_beta_fast": 32.0}, []),
        ("lfm2", {}, ["token_embd_norm.weight", "blk.0.attn_output_norm.weight"]),
    ],
)
def test_upstream_files_of_the_same_families_are_left_alone(store, tmp_path, architecture, keys, tensors):
    model = stored(store, "m", model=marked(tmp_path, architecture, keys, tensors))

    files = layouts.runnable(model, store.cache_dir)

    assert files == Files(str(model.weights), identity=files.identity)


def test_old_llava_projector_sees_as_the_same_weights_with_a_type_do(store, tmp_path):
    keys, tensors = contents(tiny.projector("gemma3", tmp_path, image_size=56))
    draw, width = tiny.Draw(0), tiny.Spec.width
    tensors = {name: data for name, data in tensors.items() if not name.startswith("mm.")}
    tensors |= {"v.class_embd": draw.values(64), "v.position_embd.weight": draw.values(17, 64)}
    tensors |= {"mm.0.weight": draw.matrix(width, 64), "mm.2.weight": draw.matrix(width, width)}
    tensors |= {"mm.0.bias": draw.values(width), "mm.2.bias": draw.values(width)}
    old, new = (
        tiny.save(tmp_path / f"{kind}.gguf", "clip", keys | {"clip.projector_type": kind}, tensors)
        for kind in (None, "mlp")
    )
    model = stored(store, "llava", model=tiny.write("llama", tmp_path), projector=old)
    red, blue = (np.full((56, 56, 3), colour, np.uint8) for colour in ((255, 0, 0), (0, 0, 255)))

    files = layouts.runnable(model, store.cache_dir)

    assert files.weights == str(model.weights)
    with Direct(model.weights) as direct:
        seen = direct.look(Path(files.projector), red, "a", "b")
        assert seen == pytest.approx(direct.look(new, red, "a", "b"))
        assert seen != pytest.approx(direct.look(new, blue, "a", "b"), abs=0.01)
    store.delete("llava")
    assert not layouts.folders(store.cache_dir)


def test_spelled_out_charsmap_embeds_as_the_same_weights_with_a_table_of_bytes_do(store, tmp_path):
    (upstream,) = convert(roberta.write(tmp_path / "checkpoint"), tmp_path, "F32", lambda done, total: None)
    keys, tensors = contents(upstream)
    key = "tokenizer.ggml.precompiled_charsmap"
    keys[key] = list(base64.b64encode(bytes(keys[key])).decode())
    model = stored(store, "arctic", model=tiny.save(tmp_path / "arctic.gguf", "bert", keys, tensors))

    files = layouts.runnable(model, store.cache_dir)

    assert embedded(files, "A cab") == pytest.approx(embedded(Files(str(upstream)), "a cab"))  # the table lowers an A


def test_projector_of_no_known_type_is_refused(store, tmp_path):
    model = stored(store, "m", model=tiny.write("llama", tmp_path), projector=marked(tmp_path, "clip"))

    with pytest.raises(InvalidRequestError, match=r"projector.*pannier pull"):
        layouts.runnable(model, store.cache_dir)


def test_early_llama3_gets_its_tokenizer_and_end_token_without_a_copy(store, tmp_path):
    words = [".Ċ", *(f"w{n}" for n in range(257, 128009)), "<|eot_id|>"]
    keys = tiny.tokenizer(dict.fromkeys(words, gguf.TokenType.NORMAL), end=128001)
    keys |= {"tokenizer.ggml.pre": None, "tokenizer.ggml.merges": [". Ċ"]}
    tensors = {
        t.name: t.data for t in gguf.GGUFReader(tiny.write("llama", tmp_path)).tensors if t.name != "output.weight"
    }
    tensors["token_embd.weight"] = np.zeros((256 + len(words), tiny.Spec.width), np.float32)
    path = tiny.save(
        tmp_path / "llama3.gguf", "llama", tiny.hyperparameters("llama", tiny.Spec()) | keys, tensors, "F16"
    )
    model = stored(store, "llama3", model=path)

    def read_as(files):
        vocabulary = Vocabulary(loading.load_model(files, Placement(), dry=True))
        return vocabulary.tokenize("a.\n", parse_special=False), vocabulary.eos

    files = layouts.runnable(model, store.cache_dir)

    assert files.weights == str(model.weights)
    assert read_as(Files(files.weights)) == ([97, 46, 10], 128001)
    assert read_as(files) == ([97, 256], 128009)


def test_tensors_of_different_types_are_joined_in_f32(tmp_path):
    values = tiny.Draw(0).values(2, 32)
    paths = [tiny.save(tmp_path / f"{kind}.gguf", "clip", {}, {"t": values}, kind) for kind in ("F16", "Q8_0")]
    headers = [read_header(path) for path in paths]
    data = [path.read_bytes()[h.data_offset :][: h.tensors[0].size] for path, h in zip(paths, headers, strict=True)]

    piece = rewrite.joined([rewrite.whole(header.tensors[0]) for header in headers])

    assert (piece.type, piece.shape) == (rewrite.F32, (32, 4))
    assert np.frombuffer(piece.rework(data), np.float32) == pytest.approx(np.tile(values.ravel(), 2), abs=0.02)
