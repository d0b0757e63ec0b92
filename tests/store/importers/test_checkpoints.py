"""Reading checkpoints as people have them, and refusing the ones that would come out wrong."""

import json
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from pannier.errors import InvalidRequestError
from pannier.store.header import read_header
from pannier.store.importers import check_supported, convert, writing
from tests.support import checkpoints

NORM = "model.norm.weight"
UP = "model.layers.0.mlp.up_proj.weight"


def with_tensors(folder, changes, **config):
    checkpoints.write("llama", folder, **config)
    arrays = checkpoints.tensors("llama") | changes
    checkpoints.save(folder / "model.safetensors", {name: each for name, each in arrays.items() if each is not None})
    return folder


def test_shards_and_block_size_do_not_change_the_file(tmp_path, imported, monkeypatch):
    (whole,) = imported(checkpoints.write("llama", tmp_path / "whole"))
    monkeypatch.setattr(writing, "_BLOCK_VALUES", 200)
    (sharded,) = imported(checkpoints.write("llama", tmp_path / "sharded", shards=3))

    assert sharded.read_bytes() == whole.read_bytes()


def test_half_and_single_precision_sources_agree(tmp_path, imported):
    files = []
    for dtype in (np.float16, np.float32):
        arrays = {name: each.astype(np.float16).astype(dtype) for name, each in checkpoints.tensors("llama").items()}
        save_file(arrays, checkpoints.write("llama", tmp_path) / "model.safetensors")
        files.append(imported(tmp_path)[0].read_bytes())

    assert files[0] == files[1]


def test_memory_stays_below_the_largest_tensor(tmp_path, imported, monkeypatch):
    monkeypatch.setattr(writing, "_BLOCK_VALUES", 1 << 15)
    inner = 1 << 14
    large = {"gate": (inner, checkpoints.WIDTH), "up": (inner, checkpoints.WIDTH), "down": (checkpoints.WIDTH, inner)}
    names = {f"model.layers.{n}.mlp.{key}_proj.weight": shape for n in range(2) for key, shape in large.items()}
    with_tensors(tmp_path, {name: np.ones(shape, np.float32) for name, shape in names.items()}, intermediate_size=inner)

    tracemalloc.start()
    imported(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < inner * checkpoints.WIDTH * 2


def test_progress_reaches_its_total_over_both_files(tmp_path):
    reports = []

    paths = convert(checkpoints.write("smolvlm", tmp_path), tmp_path, None, lambda *report: reports.append(report))

    assert reports == sorted(reports)
    assert reports[-1][0] == reports[-1][1] > paths[0].stat().st_size


def test_stopped_import_leaves_no_file(tmp_path):
    def stop_at_the_end(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(checkpoints.write("smolvlm", tmp_path), tmp_path, None, stop_at_the_end)

    assert not list(tmp_path.glob("*.gguf"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "unsupported architecture 'MambaForCausalLM'"),
        ({"model_type": "rwkv"}, "unsupported architecture 'rwkv'"),
        ({"architectures": ["Qwen3ForCausalLM"], "quantization_config": {"bits": 4}}, "already quantized"),
    ],
)
def test_config_alone_is_enough_to_refuse(config, message):
    with pytest.raises(InvalidRequestError, match=message):
        check_supported(config)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 1}, r"k_proj\.weight has shape \(32, 64\), but config\.json implies \(16, 64\)"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
        ({"num_hidden_layers": 2**30}, "lacks the tensor model.layers.2"),
    ],
)
def test_config_that_cannot_be_honoured_is_refused(changes, message, tmp_path, imported):
    with pytest.raises(InvalidRequestError, match=message):
        imported(checkpoints.write("llama", tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({NORM: np.full(64, np.nan, np.float32)}, "NaN or infinity"),
        ({UP: np.full((96, 64), 1e9, np.float32)}, "too large for Q8_0; use BF16"),
    ],
)
def test_unsound_weights_are_refused(changes, message, tmp_path, imported):
    with pytest.raises(InvalidRequestError, match=message):
        imported(with_tensors(tmp_path, changes))


@pytest.mark.parametrize(
    ("file", "keep_bytes", "message"),
    [
        ("model-00002-of-00002.safetensors", None, "lacks model-00002-of-00002.safetensors"),
        ("model-00002-of-00002.safetensors", 20_000, "damaged or incomplete"),
        ("tokenizer.json", None, "lacks tokenizer.json"),
        ("config.json", 20, "config.json is not valid JSON"),
    ],
)
def test_missing_or_cut_file_is_named_without_its_folder(file, keep_bytes, message, tmp_path, imported):
    path = checkpoints.write("llama", tmp_path, shards=2) / file
    path.write_bytes(path.read_bytes()[:keep_bytes]) if keep_bytes else path.unlink()

    with pytest.raises(InvalidRequestError, match=message) as refusal:
        imported(tmp_path)
    assert str(tmp_path) not in str(refusal.value)


def test_index_cannot_name_a_file_outside_the_folder(tmp_path, imported):
    checkpoints.write("llama", tmp_path / "other")
    folder = checkpoints.write("llama", tmp_path / "model", shards=2)
    index = {"weight_map": {NORM: "../other/model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    with pytest.raises(InvalidRequestError, match="the checkpoint lacks"):
        imported(folder)


@pytest.mark.parametrize(
    ("file", "content", "tokens"),
    [
        ("sentence_bert_config.json", {"max_seq_length": 100}, 100),
        ("tokenizer_config.json", {"model_max_length": 90}, 90),
        ("tokenizer_config.json", {"model_max_length": int(1e30)}, 256),
    ],
)
def test_embedder_has_the_length_that_its_reference_cuts_at(file, content, tokens, tmp_path, imported):
    checkpoints.make_embedder(checkpoints.write("qwen3", tmp_path), "lasttoken")
    (tmp_path / file).write_text(json.dumps(content))

    assert read_header(imported(tmp_path)[0]).of_architecture("context_length") == tokens


def test_pooling_that_llama_cpp_lacks_is_refused(tmp_path, imported):
    with pytest.raises(InvalidRequestError, match="pooling by 'max_tokens'"):
        imported(checkpoints.make_embedder(checkpoints.write("qwen3", tmp_path), "max_tokens"))


def test_unknown_quantization_is_refused(tmp_path, imported):
    with pytest.raises(InvalidRequestError, match="choose one of Q8_0"):
        imported(checkpoints.write("llama", tmp_path), "Q3")
