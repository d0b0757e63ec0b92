import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from pannier.errors import InvalidRequestError, NotFoundError, PannierError
from pannier.store.disk import DiskError
from pannier.store.model import DamagedError
from pannier.store.store import Store
from tests.support.ggufs import assert_sound, make, small
from tests.support.stores import age_blobs, blob_names


@pytest.fixture
def weights(tmp_path):
    return small(tmp_path / "a.gguf")


def test_case_is_kept_on_disk_and_ignored_in_lookups(store, weights):
    make(store, "Me/Model:Tag", weights)
    store.copy("me/MODEL:tag", "ME/other:tag")

    assert store.get("me/model:tag").name == "Me/Model:Tag"
    assert {model.name for model in store.models()} == {"Me/Model:Tag", "Me/other:Tag"}


def test_model_is_remembered_until_its_manifest_changes(store, weights):
    first = make(store, "a", weights)
    assert store.get("a") is first

    make(Store(store.root, store.cache_dir), "a", weights, system="new")

    assert store.get("a").system == "new"


def test_blob_goes_with_the_last_model_that_uses_it(store, weights):
    model = make(store, "a", weights)
    store.copy("a", "b")

    store.delete("a")
    assert model.weights.exists()
    store.delete("B")

    assert blob_names(store) == set()
    assert list((store.root / "manifests").iterdir()) == []
    with pytest.raises(NotFoundError, match="model 'b' not found"):
        store.delete("b")


@pytest.mark.parametrize("keep_unused", [False, True])
def test_replacing_a_model_removes_its_old_blobs_unless_told_not_to(store, weights, keep_unused):
    store = Store(store.root, store.cache_dir, keep_unused=keep_unused)
    old = make(store, "a", weights)

    make(store, "a", small(weights.with_name("b.gguf"), seed=1))

    assert old.weights.exists() == keep_unused


@pytest.mark.parametrize("damage", [b'{"layers": [', b"", b'{"config": {"digest": "\xff"}}'])
def test_no_blob_is_removed_while_a_manifest_is_unreadable(store, weights, damage):
    make(store, "a", weights)
    store.copy("a", "b")
    (store.root / "manifests/registry.ollama.ai/library/b/latest").write_bytes(damage)
    before = age_blobs(store)

    store.delete("a")
    store.tidy()

    assert blob_names(store) == before
    with pytest.raises(DamagedError, match="manifest cannot be read"):
        store.get("b")


def test_no_blob_is_removed_while_a_folder_of_manifests_is_out_of_reach(store, weights):
    model = make(store, "a", weights)
    (store.root / "manifests/hf.co").symlink_to(store.root / "unmounted")

    store.delete("a")

    assert model.weights.exists()


def test_model_that_only_a_new_ollama_names_keeps_its_blobs(store, weights):
    model = make(store, "a", weights)
    own = store.blobs.add_bytes(model.manifest_bytes, "")
    link = store.root / "manifests-v2/ollama.com/library/mine/latest"
    link.parent.mkdir(parents=True)
    link.symlink_to(f"../../../../blobs/{store.blobs.path(own.digest).name}")
    before = age_blobs(store)

    store.delete("a")
    store.tidy()

    assert blob_names(store) == before


@pytest.mark.parametrize(
    ("stray", "is_kept"),
    [("manifests-v3/a", True), ("index.db", True), (".DS_Store", False), ("lost+found/1", False), ("a.gguf", False)],
)
def test_blobs_are_freed_only_if_the_whole_store_is_understood(store, weights, stray, is_kept):
    model = make(store, "a", weights)
    (store.root / stray).parent.mkdir(exist_ok=True)
    (store.root / stray).touch()

    notice = store.delete("a")

    assert model.weights.exists() == (stray.partition("/")[0] in notice) == is_kept


def test_blob_that_the_system_will_not_remove_is_reported_and_the_model_still_goes(store, weights, monkeypatch):
    model, unlink = make(store, "a", weights), os.unlink

    def refusing(path, **keywords):
        if str(path) == str(model.weights):
            raise PermissionError(errno.EACCES, "In use")
        unlink(path, **keywords)

    monkeypatch.setattr(os, "unlink", refusing)

    assert "kept 1 blob(s) because the system would not remove them (In use)" in store.delete("a")
    assert (store.models(), blob_names(store)) == ([], {model.weights.name})


def test_tidy_removes_only_what_pannier_left_half_written(store, weights):
    model = make(store, "a", weights)
    old, young = (store.blobs.path(store.blobs.add_bytes(data, "").digest) for data in (b"old", b"young"))
    foreign = store.blobs.folder / f"sha256-{'0' * 64}-partial"
    foreign.touch()
    (store.root / "manifests/registry.ollama.ai/library/a/.DS_Store").touch()
    dead, resumable, abandoned = (store.blobs.staging / name for name in ("scratch-1", "pull-1", "pull-2"))
    for folder in (dead, resumable, abandoned):
        folder.mkdir()
        (folder / "data").touch()
    for path in (old, foreign, model.weights, abandoned):
        os.utime(path, (0, time.time() - 8 * 24 * 3600))

    with store.blobs.scratch() as in_use:
        store.tidy()
        assert in_use.exists()

    assert [path for path in (dead, abandoned) if path.exists()] == []
    assert all(path.exists() for path in (old, young, foreign, model.weights, resumable))


@pytest.mark.parametrize("digest", ["sha256:../../etc/passwd", "sha256:" + "0" * 64 + "\n", "md5:" + "0" * 64, ""])
def test_only_a_digest_becomes_a_blob_path(store, digest):
    with pytest.raises(InvalidRequestError):
        store.blobs.path(digest)


def test_damaged_layer_is_reported_without_a_path(store, weights):
    model = make(store, "a", weights, system="Be brief.")
    model.paths("system")[0].write_text("Be rude!!")
    model.weights.write_bytes(model.weights.read_bytes()[:900])

    for read in (lambda: model.system, lambda: model.header):
        with pytest.raises(DamagedError, match="pull or create it again") as caught:
            read()
        assert str(store.root) not in str(caught.value)


def test_disk_that_fills_at_any_flush_leaves_a_whole_model(store, weights, monkeypatch):
    make(store, "a", weights, system="old")
    other, fsync = small(weights.with_name("b.gguf"), seed=1), os.fsync

    for allowed in range(100):
        calls = iter(range(allowed))

        def failing(descriptor, calls=calls):
            if next(calls, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device", str(store.root))
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", failing)
        try:
            make(store, "a", other, system="new")
            break
        except DiskError as error:
            assert "No space left on device; free some space" in str(error)
            assert str(store.root) not in str(error)
        assert_sound(store)
        assert list(store.blobs.staging.iterdir()) == []

    assert allowed > 5
    assert store.get("a").system == "new"


# Replaces and deletes a model in forked children, killing the nth of them at its nth operation on a file.
KILLED_EVERYWHERE = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from pannier.store.store import Store
from tests.support.ggufs import assert_sound, make

template, weights = Path(sys.argv[1]), Path(sys.argv[2])
for moment in itertools.count():
    store = Store(shutil.copytree(template, template.with_name(f"copy{moment}")), template.with_name("cache"))
    if not (child := os.fork()):
        events = itertools.count()
        def hook(event, _):
            if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(events) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        make(store, "a", weights, system="new")
        store.delete("b")
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    assert_sound(store)
    assert store.get("a").system in ("old", "new")
    store.tidy()
    assert not list(store.blobs.staging.iterdir())
    if status == 0:
        print(moment)
        break
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_kill_at_any_moment_leaves_nothing_damaged(store, weights, pytestconfig):
    make(store, "a", weights, system="old")
    store.copy("a", "b")
    command = [sys.executable, "-c", KILLED_EVERYWHERE, store.root, small(weights.with_name("b.gguf"), seed=1)]

    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)

    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 30


def test_blob_that_one_writer_removes_is_never_named_by_another(store, weights):
    def churn(name):
        own, made = Store(store.root, store.cache_dir), 0
        for _ in range(25):
            with suppress(PannierError, FileNotFoundError):  # losing the race is fine; a model without its blob is not
                model = make(own, name, weights)
                assert all(own.blobs.has(layer) for layer in model.manifest.blobs)
                made += 1
                own.delete(name)
        return made

    with ThreadPoolExecutor() as pool:
        assert sum(pool.map(churn, "abc"))

    assert_sound(store)
