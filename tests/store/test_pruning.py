import shutil
from pathlib import Path

import pytest

from pannier.store import layouts, staging
from pannier.store.pruning import prune
from tests.layouts.models import old_gptoss, stored
from tests.support import stores
from tests.support.ggufs import make, small
from tests.support.stores import blob_names


@pytest.fixture
def orphan(store, tmp_path):
    """An old blob that nothing names, beside models in both trees."""
    make(store, "a", small(tmp_path / "a.gguf"))
    children = (
        stores.manifest(store, small(tmp_path / f"{n}.gguf", n), runner=r) for n, r in ((1, "ggml"), (2, "mlx"))
    )
    stores.name_new(store, "b/latest", stores.manifest_list(store, *children))
    path = store.blobs.path(stores.blob(store, b"orphan")["digest"])
    stores.age_blobs(store)
    return path


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


def test_it_shows_and_then_removes_the_same_things_and_nothing_else(store, orphan, tmp_path):
    needed = files_in(store.root) - {orphan}
    layouts.runnable(stored(store, "gone", model=old_gptoss(tmp_path)), store.cache_dir)
    shutil.rmtree(store.root / "manifests/registry.ollama.ai/library/gone")
    for path in ("staging/pull-1/data", "staging/scratch-1/upload", f"sha256-{'0' * 64}-partial"):
        (store.blobs.folder / path).parent.mkdir(exist_ok=True)
        (store.blobs.folder / path).write_text("half")
    stores.age_blobs(store)
    before = files_in(tmp_path)

    shown = prune(store, remove=False)
    assert files_in(tmp_path) == before
    assert prune(store, remove=True) == shown

    assert {each.kind for each in shown} == {"blob", "unfinished download", "leftover", "adapted copy"}
    assert files_in(store.root) == needed
    assert not list(store.cache_dir.glob("layouts/sha256-*"))
    assert prune(store, remove=True) == []


def test_copy_and_links_of_a_model_in_use_are_not_unused(store, orphan, tmp_path):
    held = store.hold(stored(store, "m", model=old_gptoss(tmp_path)))

    assert [(each.name, each.kept) for each in prune(store, remove=True)] == [(orphan.name, "")]
    assert Path(held.files.weights).stat().st_nlink == 2
    held.release()


@pytest.mark.parametrize("prefix", [staging.SCRATCH, staging.DOWNLOAD])
def test_work_in_progress_keeps_its_folder_and_every_blob(store, orphan, prefix):
    with staging.scratch(store.blobs.staging, prefix) as folder:
        (folder / "data").write_text("half")

        [unused] = prune(store, remove=True)

        assert "is running" in unused.kept
        assert orphan.exists() and (folder / "data").exists()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda store, orphan: orphan.touch(), "under an hour old"),
        (lambda store, orphan: (store.blobs.folder / f"sha256-{'0' * 64}-partial-3").touch(), "is running"),
        (lambda store, orphan: (store.root / "manifests-v3").mkdir(), "manifests-v3"),
        (lambda store, orphan: [shutil.rmtree(tree) for tree in store.root.glob("manifests*")], "no folder of"),
    ],
    ids=["fresh upload", "Ollama is pulling", "unknown folder", "disk not mounted"],
)
def test_blob_that_may_be_needed_is_kept_with_the_reason(store, orphan, change, reason):
    change(store, orphan)
    before = blob_names(store)

    assert all(reason in each.kept for each in prune(store, remove=True))
    assert blob_names(store) == before


def test_absent_store_is_not_made(store):
    assert prune(store, remove=True) == []
    assert not store.root.exists()
