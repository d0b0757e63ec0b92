"""A store as Ollama 0.40 writes it."""

import json

import pytest

from pannier.errors import InvalidRequestError, NotFoundError
from pannier.store import trees
from pannier.store.model import DamagedError
from pannier.store.names import parse_name
from tests.support import stores
from tests.support.ggufs import make, small
from tests.support.stores import blob_names, digest_of, entries


@pytest.fixture
def weights(tmp_path):
    return small(tmp_path / "a.gguf")


@pytest.fixture
def child(store, weights):
    return stores.manifest(store, weights, system="llamacpp")


@pytest.fixture
def original(store, tmp_path):
    return stores.manifest(store, small(tmp_path / "old.gguf", seed=1), runner="ggml", system="ggml")


def names(store):
    return sorted(model.name for model in store.models())


@pytest.mark.parametrize("link", [True, False])
@pytest.mark.parametrize(
    ("path", "asked", "listed"),
    [
        ("Mine/latest", "mine", "Mine:latest"),
        ("Mine/latest", "ollama.com/library/Mine", "Mine:latest"),
        ("box%3A5000/me/a/v1", "box:5000/me/a:v1", "box:5000/me/a:v1"),
    ],
)
def test_model_in_the_new_tree_is_found_listed_and_removed(store, child, link, path, asked, listed):
    stores.name_new(store, path, child, link=link)

    assert (store.get(asked).name, store.get(asked).digest) == (listed, digest_of(child))
    assert names(store) == [listed]
    assert store.delete(asked) == ""
    assert entries(store) == blob_names(store) == set()


def test_new_tree_hides_the_old_unless_its_link_leads_nowhere(store, child, original):
    stores.name_old(store, "ollama.com/library/a/latest", original)
    link = stores.name_new(store, "a/latest", child)
    assert (store.get("a").system, names(store)) == ("llamacpp", ["a:latest"])

    link.resolve().unlink()

    assert (store.get("a").system, names(store)) == ("ggml", ["a:latest"])
    assert store.delete("a") == ""
    assert entries(store) == set()


def test_link_to_a_manifest_with_other_bytes_is_damage(store, child, original):
    stores.name_new(store, "a/latest", child).resolve().write_bytes(stores.encoded(original))

    with pytest.raises(DamagedError, match="does not match its digest"):
        store.get("a")


def test_pulled_list_is_its_local_child(store, child):
    stores.pulled(store, "a/latest", child)

    [model] = store.models()

    assert (model.digest, model.system) == (digest_of(child), "llamacpp")
    assert model.size == sum(each["size"] for each in (*child["layers"], child["config"]))
    store.delete("a")
    assert entries(store) == blob_names(store) == set()


def test_choice_of_child_follows_the_children_that_are_there(store, child, original):
    stores.name_new(store, "a/latest", stores.manifest_list(store, original, child))
    assert store.get("a").system == "llamacpp"

    store.blobs.path(f"sha256:{digest_of(child)}").unlink()
    assert store.get("a").system == "ggml"
    stores.blob(store, stores.encoded(child))
    assert store.get("a").system == "llamacpp"


def test_inline_child_is_used_and_keeps_its_blobs(store, child, weights):
    stores.name_new(store, "a/latest", stores.manifest_list(store) | {"manifests": [child]})
    make(store, "b", weights)

    store.delete("b")
    store.copy("a", "c")
    store.delete("a")

    assert store.get("c").weights.read_bytes() == weights.read_bytes()


def test_list_with_only_mlx_weights_is_listed_and_does_not_run(store):
    stores.name_new(store, "a/latest", stores.manifest_list(store, stores.manifest(store, runner="mlx", tensor="1")))

    with pytest.raises(InvalidRequestError, match="no GGUF weights"):
        store.hold(*store.models())


def test_anchors_extra_layers_are_not_passed_on(store, child):
    stores.name_old(store, "a/latest", child, stores.manifest_list(store, child), child)

    store.copy("a", "b")
    made = make(store, "c", parent="a")

    assert json.loads(store.get("b").manifest_bytes) == child
    assert [layer.kind for layer in made.manifest.layers] == ["model", "system"]


def test_writing_a_name_leaves_one_entry_that_every_ollama_reads(store, child, tmp_path):
    stores.pulled(store, "A/latest", child)

    model = make(store, "ollama.com/library/a", small(tmp_path / "b.gguf", seed=2))

    assert entries(store) == {"manifests/registry.ollama.ai/library/A/latest"}
    assert blob_names(store) == {store.blobs.path(layer.digest).name for layer in model.manifest.blobs}


def test_shadow_name_is_hidden_and_goes_with_the_last_list_that_has_its_child(store, child, original):
    stores.converted(store, "a/latest", original, child)
    store.copy("a", "b")
    assert names(store) == ["a:latest", "b:latest"]

    store.delete("a")
    assert store.get(f"llamacpp:{digest_of(child)}").header
    store.delete("b")

    assert entries(store) == blob_names(store) == set()


def test_shadow_name_that_no_list_has_is_shown_so_that_it_can_be_removed(store, child):
    stores.name_old(store, f"llamacpp/{digest_of(child)}", child)

    assert names(store) == [f"llamacpp:{digest_of(child)}"]


def test_copy_of_a_list_is_a_link_whose_every_blob_an_older_ollama_keeps(store, child, original):
    the_list = stores.manifest_list(store, original, child)
    stores.name_new(store, "a/latest", the_list)

    store.copy("a", "b")
    store.delete("a")

    old_tree = {path.parent.name: json.loads(path.read_bytes()) for path in store.root.glob("manifests/*/*/*/*")}
    named = {layer["digest"] for each in old_tree.values() for layer in (*each["layers"], each["config"])}
    assert {digest.replace(":", "-") for digest in named} == blob_names(store)
    assert old_tree["b"]["runner"] == "ggml"
    link = store.root / "manifests-v2/ollama.com/library/b/latest"
    assert link.readlink().as_posix() == f"../../../../blobs/sha256-{digest_of(the_list)}"


def test_windows_gets_copies_and_no_colon_in_a_path(store, child, monkeypatch):
    stores.pulled(store, "a/latest", child)
    monkeypatch.setattr(trees, "_WINDOWS", True)

    store.copy("a", "b")
    store.put(parse_name("box:5000/me/c"), stores.encoded(child))
    store.delete("a")

    assert names(store) == ["b:latest", "box:5000/me/c:latest"]
    assert not [path for path in entries(store) if ":" in path or (store.root / path).is_symlink()]


@pytest.mark.parametrize("form", ["{:.12}", "{}", "sha256:{}", "sha256-{}"])
def test_digest_is_a_name(store, child, original, form):
    the_list = stores.converted(store, "a/latest", original, child)

    found = [store.get(form.format(digest_of(each))) for each in (the_list, child, original)]

    assert [(model.name, model.system) for model in found] == [
        ("a:latest", system) for system in ("llamacpp", "llamacpp", "ggml")
    ]
    with pytest.raises(NotFoundError):
        store.get(digest_of(child)[:11])


def test_digest_removes_a_model_only_if_it_has_one_name(store, weights):
    digest = make(store, "a", weights).digest
    store.copy("a", "b")

    with pytest.raises(InvalidRequestError, match=r"a:latest, b:latest.*by name"):
        store.delete(digest[:12])
    with pytest.raises(InvalidRequestError, match="for a digest"):
        store.copy("a", digest)
    store.delete("b")
    store.delete(digest[:12])

    assert names(store) == []


@pytest.mark.parametrize("unknown", [{"schemaVersion": 3}, {"mediaType": "application/vnd.ollama.index.v3+json"}])
def test_manifest_of_an_unknown_kind_keeps_every_blob(store, child, tmp_path, unknown):
    stores.name_new(store, "future/latest", child | unknown)
    model = make(store, "a", small(tmp_path / "b.gguf", seed=2))

    notice = store.delete("a")

    assert model.weights.exists()
    assert "manifests-v2/ollama.com/library/future/latest" in notice and "pannier prune" in notice
