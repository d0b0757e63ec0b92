"""Manifest lists and split models in a registry."""

import json

import pytest

from pannier.errors import InvalidRequestError, PannierError
from pannier.settings import Settings
from pannier.store.header import read_header
from pannier.store.manifest import LIST_TYPE, MANIFEST_TYPE
from pannier.store.remote import pulling, pushing
from pannier.store.remote.stand_in import stand_in
from pannier.store.remote.web import Policy
from tests.support import stores
from tests.support.ggufs import small, tensors_of
from tests.support.registry import Registry, Storage, digest_of

POLICY = Policy(insecure=True, first_pause_s=0)
MLX, GGML, LLAMACPP = {"tensor": b"mlx"}, {"model": b"ggml"}, {"model": b"llamacpp"}


@pytest.fixture
def registry():
    with Storage() as storage, Registry(storage=storage) as running:
        yield running


def transfer(direction, store, name):
    statuses = []
    direction(store, name, POLICY, lambda progress: statuses.append(progress.status))
    return statuses


@pytest.mark.parametrize("runners", [{"mlx": MLX, "ggml": GGML, "llamacpp": LLAMACPP}, {"mlx": MLX, "ggml": GGML}])
def test_pull_stores_the_list_and_fetches_only_its_best_child(store, registry, runners):
    name, best = registry.add_list("me/a:v1", **runners), list(runners)[-1]

    transfer(pulling.pull, store, name)

    assert LIST_TYPE in registry.seen[0].headers["accept"]
    assert store.get(name).weights.read_bytes() == best.encode()
    assert len(stores.blob_names(store)) == 4  # the list, the child, its config and its weights
    [link] = store.root.glob("manifests-v2/127.0.0.1%3A*/me/a/v1")
    assert link.read_bytes() == registry.manifests["me/a:v1"]


def test_tag_that_turns_into_a_list_and_back_leaves_nothing_behind(store, registry):
    transfer(pulling.pull, store, registry.add("me/a:v1", model=b"first"))
    before = stores.entries(store), stores.blob_names(store)

    transfer(pulling.pull, store, name := registry.add_list("me/a:v1", llamacpp=LLAMACPP))
    assert store.get(name).weights.read_bytes() == b"llamacpp"
    transfer(pulling.pull, store, registry.add("me/a:v1", model=b"first"))

    assert (stores.entries(store), stores.blob_names(store)) == before


def test_list_without_a_gguf_child_is_refused(store, registry):
    with pytest.raises(InvalidRequestError, match="no GGUF weights"):
        transfer(pulling.pull, store, registry.add_list("me/a:v1", mlx=MLX))


def test_child_with_other_bytes_is_refused(store, registry):
    name = registry.add_list("me/a:v1", llamacpp=LLAMACPP)
    registry.blobs[json.loads(registry.manifests["me/a:v1"])["manifests"][0]["digest"]] += b" "

    with pytest.raises(PannierError, match="digest mismatch"):
        transfer(pulling.pull, store, name)
    assert stores.blob_names(store) == set()


def test_list_whose_children_are_all_here_is_pushed_whole(store, registry, tmp_path):
    children = [stores.manifest(store, small(tmp_path / "a.gguf"), runner=run, system=run) for run in ("ggml", "mlx")]
    the_list = stores.manifest_list(store, *children)
    del the_list["manifests"][0]
    stores.name_new(store, f"{registry.address.replace(':', '%3A')}/me/a/v1", the_list)

    transfer(pushing.push, store, f"{registry.address}/me/a:v1")

    assert registry.seen[-1].headers["content-type"] == LIST_TYPE
    assert {*registry.blobs, digest_of(registry.manifests["me/a:v1"])} == {
        name.replace("-", ":") for name in stores.blob_names(store)
    }


def test_list_with_an_absent_child_is_pushed_as_the_child_that_is_here(store, registry):
    transfer(pulling.pull, store, name := registry.add_list("me/a:v1", mlx=MLX, llamacpp=LLAMACPP))

    assert any("only the llamacpp variant" in status for status in transfer(pushing.push, store, name))
    assert registry.seen[-1].headers["content-type"] == MANIFEST_TYPE
    assert digest_of(registry.manifests["me/a:v1"]) == f"sha256:{store.get(name).digest}"


def test_split_child_of_a_list_is_planned_and_pulled(store, registry, tmp_path):
    parts = small(tmp_path / "a.gguf", split=2)
    name = registry.add_list("me/a:v1", mlx=MLX, llamacpp={"model": [part.read_bytes() for part in parts]})

    planned = read_header(stand_in(f"http://{name}", Settings(), tmp_path).weights)
    transfer(pulling.pull, store, name)

    assert [tensor.name for tensor in planned.tensors] == list(tensors_of(*parts))
    assert tensors_of(*store.get(name).shards) == tensors_of(*parts)
