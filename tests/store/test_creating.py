import json

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from pannier.errors import InvalidRequestError, PannierError
from pannier.store import showing
from pannier.store.create.creating import Creation, Info, create
from pannier.store.create.recipe import parse_recipe
from pannier.store.header import read_header
from tests.support import checkpoints, tiny
from tests.support.ggufs import assert_sound, make, small, tensors_of, upload

TEXTS = {
    "template": "{{ .System }}\n{{ .Prompt }} ",
    "system": 'Say "hi"\n"""like this"""\nand stop.',
    "license": ["one"],
    "parameters": {"num_ctx": 99, "stop": ["a", " b"], "temperature": 0.25},
    "messages": [{"role": "user", "content": "Hi"}],
    "renderer": "r",
    "requires": "0.14.0",
}


def test_gguf_is_stored_as_it_is_and_described_by_its_header(store, tmp_path):
    weights = tiny.write("gemma3", tmp_path)

    model = make(store, "a", tiny.projector("gemma3", tmp_path), weights)

    assert model.weights.read_bytes() == weights.read_bytes()
    assert model.projector_header.architecture == "clip"
    assert model.details() == {
        "parent_model": "",
        "format": "gguf",
        "family": "gemma3",
        "families": ["gemma3", "clip"],
        "parameter_size": f"{round(sum(map(len, tensors_of(weights).values())) / 4000)}K",
        "quantization_level": "F32",
    }


def test_message_may_have_any_role_and_no_content(store, tmp_path):
    messages = [{"role": "User", "content": None}, {"role": "control", "content": "thinking"}]

    model = make(store, "m", small(tmp_path / "a.gguf"), messages=messages)

    assert model.messages == [{"role": "user", "content": ""}, messages[1]]
    Creation(model="m", parent="p", messages=messages).check()


def test_capabilities_are_stored_for_ollama(store, tmp_path):
    assert make(store, "m", small(tmp_path / "a.gguf"), capabilities=("tools",)).config.capabilities == ("tools",)


def test_child_replaces_merges_or_appends_each_kind_of_layer(store, tmp_path):
    parent = make(store, "parent", small(tmp_path / "a.gguf"), **TEXTS)

    changes = {"system": "new", "license": "two", "parameters": {"stop": ["c"], "top_k": 3.0}}
    child = make(store, "child", parent="parent", info=Info(base_name="base"), **changes)

    assert (child.weights, child.template, child.messages) == (parent.weights, TEXTS["template"], TEXTS["messages"])
    assert (child.system, child.licenses) == ("new", ("one", "two"))
    assert child.parameters == {"num_ctx": 99, "stop": ["c"], "temperature": 0.25, "top_k": 3}
    assert isinstance(child.parameters["top_k"], int)
    assert (child.config.renderer, child.config.base_name) == ("r", "base")
    assert child.details()["parent_model"] == "parent:latest"


def test_shown_modelfile_makes_the_same_model(store, tmp_path):
    adapters = upload(store, tiny.lora("gemma3", tmp_path))
    files = tiny.write("gemma3", tmp_path), tiny.projector("gemma3", tmp_path)
    model = make(store, "a", *files, adapters=adapters, **TEXTS)

    recipe = parse_recipe(showing.modelfile(model, with_paths=True), tmp_path)
    adapters = upload(store, *recipe.uploads["adapters"].values())
    again = make(store, "b", *recipe.uploads["files"].values(), adapters=adapters, **recipe.fields)

    assert again.digest == model.digest
    assert len(again.adapters) == 1


def test_split_parts_become_one_gguf(store, tmp_path):
    parts = small(tmp_path / "a.gguf", split=2)

    model = make(store, "a", *reversed(parts))

    assert len(parts) == 3
    assert tensors_of(model.weights) == tensors_of(*parts)
    assert model.header.metadata == read_header(small(tmp_path / "whole.gguf")).metadata


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (lambda folder: small(folder / "a.gguf", split=2)[::2], "3 parts but 2 were given"),
        (lambda folder: [small(folder / "a.gguf"), small(folder / "b.gguf", 1)], "2 models"),
        (lambda folder: [tiny.projector("gemma3", folder)], "no weights"),
        (lambda folder: [written(folder / "page.gguf")], "page.gguf: this is not a GGUF"),
        (lambda folder: [written(folder / "adapter_model.safetensors")], "no config.json"),
    ],
)
def test_files_that_are_not_one_model_are_refused(store, tmp_path, files, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        make(store, "a", *files(tmp_path))
    assert store.models() == []


@pytest.mark.parametrize(("quantize", "file_type"), [("", "F16"), ("Q4_0", "Q4_0")])
def test_safetensors_folder_is_imported_with_its_subfolders(store, tmp_path, quantize, file_type):
    folder = checkpoints.make_embedder(checkpoints.write("qwen3", tmp_path / "source"), "lasttoken")
    paths = parse_recipe("FROM .", folder).uploads["files"]
    files = {name: upload(store, path)[path.name] for name, path in paths.items()}

    create(store, Creation(model="a", files=files, quantize=quantize), lambda progress: None)

    assert store.get("a").header.file_type == file_type
    assert store.get("a").header.of_architecture("pooling_type") == 3


def written(path):
    path.write_text("<html>")
    return path


def arrays_of(path):
    return {tensor.name: tensor.data.astype(np.float32) for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(("family", "stabilised", "scale"), [("llama", False, 2), ("qwen3", True, 4)])
def test_peft_adapter_changes_the_weights_as_merging_it_would(store, tmp_path, family, stabilised, scale):
    folder, weights, pairs = checkpoints.write(family, tmp_path / "base"), checkpoints.tensors(family), {}
    base = make(store, "base", *folder.iterdir(), quantize="F32")
    for module in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.down_proj"):
        name, draw = f"model.layers.1.{module}", np.random.default_rng(len(pairs)).standard_normal
        rows, columns = weights[f"{name}.weight"].shape
        down, up = draw((4, columns), np.float32), draw((rows, 4), np.float32)
        pairs |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
        weights[f"{name}.weight"] += scale * up @ down
    save_file(weights, folder / "model.safetensors")
    merged = arrays_of(make(store, "merged", *folder.iterdir(), quantize="F32").weights)
    save_file(pairs, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8, "use_rslora": stabilised}))
    files = parse_recipe("FROM base\nADAPTER adapter_model.safetensors", tmp_path).uploads["adapters"]

    (adapter,) = make(store, "tuned", parent="base", adapters=upload(store, *files.values())).adapters

    original, lora = arrays_of(base.weights), arrays_of(adapter)
    factor = read_header(adapter).metadata["adapter.lora.alpha"] / 4
    assert len(lora) == 8
    for name in {name.rpartition(".")[0] for name in lora}:
        tuned = original[name] + factor * lora[f"{name}.lora_b"] @ lora[f"{name}.lora_a"]
        np.testing.assert_allclose(tuned, merged[name], atol=0.05)


def test_adapter_must_be_an_adapter_for_that_architecture(store, tmp_path):
    weights = small(tmp_path / "a.gguf")
    for adapter, cause in ((tiny.lora("gemma3", tmp_path), "is for gemma3"), (weights, "is a model, not an adapter")):
        with pytest.raises(InvalidRequestError, match=cause):
            make(store, "a", weights, adapters=upload(store, adapter))


@pytest.mark.parametrize("name", ["/etc/config.json", "../a.gguf", "a/../../b", "a\\b", "C:a", "", "a\0"])
def test_file_names_stay_relative(name):
    with pytest.raises(InvalidRequestError, match="must be relative"):
        Creation(model="a", files={name: "sha256:" + "0" * 64}).check()


def test_damaged_upload_is_dropped_so_that_it_can_be_sent_again(store, tmp_path):
    files = upload(store, small(tmp_path / "a.gguf"))
    blob = store.blobs.path(files["a.gguf"])
    blob.write_bytes(blob.read_bytes()[:-1] + b"x")

    with pytest.raises(InvalidRequestError, match="was damaged"):
        create(store, Creation(model="a", files=files), print)
    assert not blob.exists()


def test_quantizing_shrinks_the_model_and_reports_as_it_goes(store, tmp_path):
    parent, steps = make(store, "f16", tiny.write("llama", tmp_path, width=256, tensor_type="F16")), []

    create(store, Creation(model="q", parent="f16", quantize="q4_k"), steps.append)

    model = store.get("q")
    assert model.details()["quantization_level"] == model.header.file_type == "Q4_K_M"
    assert model.size < parent.size / 2.5
    bar = [step.completed for step in steps if step.status == "quantizing F16 model to Q4_K_M"]
    assert len(bar) > 1 and bar == sorted(bar)
    assert_sound(store)
    with pytest.raises(InvalidRequestError, match="this one is Q4_K_M"):
        make(store, "again", parent="q", quantize="Q8_0")


def test_model_that_llama_cpp_cannot_quantize_is_an_error_with_its_words(store, tmp_path):
    with pytest.raises(PannierError, match=r"could not quantize.*nonsense"):
        make(store, "a", small(tmp_path / "a.gguf", architecture="nonsense"), quantize="Q8_0")
    assert list(store.blobs.staging.iterdir()) == []
