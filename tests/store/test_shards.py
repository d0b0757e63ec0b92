"""Models whose GGUF is split over several layers."""

import pytest

from pannier.store import layouts, showing
from pannier.store.create.recipe import parse_recipe
from pannier.store.header import read_header
from pannier.store.model import DamagedError
from tests.layouts.models import old_gptoss
from tests.support import stores, tiny
from tests.support.ggufs import make, small, split, tensors_of


@pytest.fixture
def parts(tmp_path):
    return small(tmp_path / "a.gguf", split=2)


def named(store, *weights, **more):
    stores.name_new(store, "a/latest", stores.manifest(store, *weights, **more))
    return store.get("a")


def test_header_has_the_first_shards_metadata_and_every_tensor(store, parts):
    header = named(store, *parts).header

    assert header.of_architecture("context_length") == 512
    assert [tensor.name for tensor in header.tensors] == list(tensors_of(*parts))


def test_of_several_whole_ggufs_the_last_is_the_model(store, tmp_path):
    first, last = (small(tmp_path / f"{seed}.gguf", seed) for seed in range(2))

    assert [path.read_bytes() for path in named(store, first, last).shards] == [last.read_bytes()]


def test_manifest_that_lacks_a_shard_is_damaged(store, parts):
    with pytest.raises(DamagedError, match="split in 3 parts but 2"):
        store.hold(named(store, *parts[:2]))


def test_child_inherits_the_shards_of_the_model_and_of_its_draft(store, parts, tmp_path):
    parent = named(store, *parts, drafts=small(tmp_path / "draft.gguf", seed=1, split=3))

    child = make(store, "b", small(tmp_path / "eye.gguf", seed=2), parent="a")
    same = make(store, "c", parent="a", system="Be brief.")

    assert (same.shards, same.paths("draft")) == (parent.shards, parent.paths("draft"))
    assert (len(child.paths("model")), child.paths("draft")) == (1, parent.paths("draft"))


def test_printed_modelfile_makes_the_model_again(store, parts, tmp_path):
    drafts = small(tmp_path / "draft.gguf", seed=1, split=3)
    recipe = parse_recipe(showing.modelfile(named(store, *parts, drafts=drafts), with_paths=True), tmp_path)
    draft_files = {name: name.replace("-", ":") for name in recipe.uploads["draft_files"]}

    again = make(store, "b", *recipe.uploads["files"].values(), draft_files=draft_files)

    assert tensors_of(*again.paths("model")) == tensors_of(*parts)
    assert tensors_of(*again.paths("draft")) == tensors_of(*drafts)


def test_split_model_is_quantized_like_the_whole_one(store, tmp_path):
    whole = tiny.write("llama", tmp_path)
    named(store, *split(whole, 7))

    ours, expected = make(store, "b", parent="a", quantize="q8_0"), make(store, "c", whole, quantize="q8_0")

    assert tensors_of(*ours.paths("model")) == tensors_of(expected.weights)
    assert ours.config.model_type == expected.config.model_type


def test_split_model_in_ollamas_layout_is_adapted_into_one_file(store, tmp_path):
    whole = old_gptoss(tmp_path)

    files = layouts.runnable(named(store, *split(whole, 1)), store.cache_dir)

    assert files.more_weights == ()
    assert tensors_of(files.weights) == tensors_of(layouts.runnable(make(store, "b", whole), store.cache_dir).weights)
    assert "split.count" not in read_header(files.weights).metadata
