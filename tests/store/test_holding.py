import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pannier.errors import BusyError, NotFoundError
from pannier.store import layouts
from pannier.store.layouts import writing
from pannier.store.model import DamagedError
from tests.layouts.models import old_gptoss, stored
from tests.support import stores
from tests.support.ggufs import make, small, tensors_of


@pytest.fixture
def weights(tmp_path):
    return small(tmp_path / "a.gguf")


def leftovers(store):
    return [*store.blobs.staging.glob("*"), *store.cache_dir.glob("held/*"), *store.cache_dir.glob("layouts/*/*")]


def fail_links(monkeypatch, number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Path, "hardlink_to", fail)


@pytest.mark.parametrize(
    "change",
    [
        lambda store, other: store.delete("a"),
        lambda store, other: make(store, "a", other),
        lambda store, other: [(store.blobs.folder / name).unlink() for name in stores.blob_names(store)],
    ],
    ids=["removed", "replaced", "removed by Ollama"],
)
def test_held_model_outlives_its_blobs(store, weights, tmp_path, change):
    model = make(store, "a", weights, system="Be brief.")
    held = store.hold(model)

    change(store, small(tmp_path / "b.gguf", seed=1))
    store.tidy()

    assert not model.weights.exists()
    assert Path(held.files.weights).name == model.weights.name
    assert Path(held.files.weights).read_bytes() == weights.read_bytes()
    assert (model.details()["family"], model.system) == ("llama", "Be brief.")
    held.release()
    assert leftovers(store) == []


def test_every_shard_is_held_in_order(store, tmp_path):
    parts = small(tmp_path / "a.gguf", split=2)
    stores.name_new(store, "a/latest", stores.manifest(store, *parts))
    held = store.hold(store.get("a"))

    store.delete("a")

    paths = map(Path, (held.files.weights, *held.files.more_weights))
    assert [path.read_bytes() for path in paths] == [part.read_bytes() for part in parts]
    held.release()


@pytest.mark.parametrize("during_adaptation", [False, True])
def test_adapted_copy_outlives_its_model(store, tmp_path, monkeypatch, during_adaptation):
    model, write = stored(store, "m", model=old_gptoss(tmp_path)), writing.write
    expected = list(tensors_of(model.weights).values())
    if during_adaptation:
        monkeypatch.setattr(writing, "write", lambda *arguments: (store.delete("m"), write(*arguments)))

    held = store.hold(model)
    if not during_adaptation:
        store.delete("m")

    assert model.weights.name in Path(held.files.weights).name
    assert list(tensors_of(held.files.weights).values()) == expected
    held.release()
    assert leftovers(store) == []


def test_second_hold_uses_the_first_ones_copy(store, tmp_path, monkeypatch):
    model = stored(store, "m", model=old_gptoss(tmp_path))
    store.hold(model).release()
    monkeypatch.delattr(writing, "write")

    held = store.hold(model)

    assert Path(held.files.weights).samefile(layouts.runnable(model, store.cache_dir).weights)
    held.release()


def test_identity_follows_the_contents_and_not_the_paths_or_the_name(store, weights, tmp_path):
    model, twin = make(store, "a", weights), make(store, "b", parent="a", system="Other.")
    other = make(store, "c", small(tmp_path / "b.gguf", seed=1))

    def identity(model):
        held = store.hold(model)
        held.release()
        return held.files.identity

    before = identity(model)
    assert before == identity(twin) == layouts.runnable(model, store.cache_dir).identity != identity(other)
    assert len({model.weights_key, twin.weights_key, other.weights_key}) == 2
    os.utime(model.weights, (1, 1))  # as when a pull has repaired it
    assert identity(model) != before


@pytest.mark.parametrize("number", [errno.EROFS, errno.EPERM])
def test_files_are_used_in_place_where_no_link_can_be_made(store, tmp_path, weights, monkeypatch, number):
    models = [make(store, "a", weights), stored(store, "m", model=old_gptoss(tmp_path))]
    fail_links(monkeypatch, number)

    for model in models:
        held = store.hold(model)
        assert held.files == layouts.runnable(model, store.cache_dir)
        held.release()
        assert Path(held.files.weights).exists()


def test_passing_failure_to_link_is_told_and_leaves_nothing(store, weights, monkeypatch):
    model = make(store, "a", weights)
    fail_links(monkeypatch, errno.EIO)

    with pytest.raises(BusyError, match="Input/output error; try again"):
        store.hold(model)
    assert leftovers(store) == []


def test_blob_that_is_a_symbolic_link_is_held_by_its_file(store, weights):
    model = make(store, "a", weights)
    shutil.move(model.weights, store.root / "a.gguf")
    model.weights.symlink_to("../a.gguf")

    held = store.hold(model)

    assert Path(held.files.weights).read_bytes() == weights.read_bytes()
    held.release()


def test_model_that_went_before_it_was_held_is_not_called_damaged(store, tmp_path):
    removed, replaced, damaged = (make(store, f"m{n}", small(tmp_path / f"{n}.gguf", seed=n)) for n in range(3))
    store.delete("m0")
    make(store, "m1", small(tmp_path / "new.gguf", seed=9))
    damaged.weights.unlink()

    for model, error in ((removed, NotFoundError), (replaced, BusyError), (damaged, DamagedError)):
        with pytest.raises(error):
            store.hold(model)
    assert leftovers(store) == []


def test_links_of_a_killed_server_go_at_the_next_start(store, tmp_path):
    stored(store, "m", model=old_gptoss(tmp_path))
    script = (
        "import os, pathlib, sys; from pannier.store.store import Store;"
        "store = Store(*map(pathlib.Path, sys.argv[1:])); held = store.hold(store.get('m')); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, store.root, store.cache_dir], check=True)
    assert list(store.blobs.staging.glob("*/sha256-*"))
    assert list(store.cache_dir.glob("held/*/sha256-*"))

    store.tidy()

    assert [path.parent.parent.name for path in leftovers(store)] == ["layouts"]
