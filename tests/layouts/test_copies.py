import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest

from pannier.store import layouts
from pannier.store.disk import DiskError
from pannier.store.header import read_header
from pannier.store.layouts import writing
from pannier.store.store import Store
from tests.layouts.models import old_gptoss, stored

KILLED_AFTER_THE_FIRST_TENSOR = """
import os, pathlib, sys
from pannier.store import layouts
from pannier.store.store import Store

copy = layouts.writing._copy
layouts.writing._copy = lambda *arguments: (copy(*arguments), os.kill(os.getpid(), 9))
store = Store(*map(pathlib.Path, sys.argv[1:]))
layouts.runnable(store.get("m"), store.cache_dir)
"""


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "models", tmp_path / "cache")
    stored(store, "m", model=old_gptoss(tmp_path))
    return store


def adapt(store):
    return Path(layouts.runnable(store.get("m"), store.cache_dir).weights)


def cached(store):
    return [*store.cache_dir.glob("layouts/*/*"), *store.cache_dir.glob("layouts/partial")]


def contents(path):
    return [tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors]


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number), "/some/path")

    return fail


def test_many_writers_make_one_copy(store, monkeypatch):
    writes, write = [], writing.write
    monkeypatch.setattr(writing, "write", lambda *arguments: writes.append(write(*arguments)))

    with ThreadPoolExecutor(6) as pool:
        paths = set(pool.map(adapt, [store] * 6))

    assert len(writes) == 1
    assert cached(store) == list(paths)
    assert contents(*paths) == contents(store.get("m").weights)


def test_data_keeps_its_place_within_a_block_so_that_blocks_can_be_shared(store):
    old, new = store.get("m").header, read_header(adapt(store))

    shift = (new.data_offset + new.tensors[1].offset) - (old.data_offset + old.tensors[1].offset)

    assert shift % writing.BLOCK_BYTES == 0


def test_copy_is_whole_when_the_kernel_will_not_copy_between_the_two_disks(store, monkeypatch):
    monkeypatch.setattr(os, "copy_file_range", failing(errno.EXDEV), raising=False)

    assert contents(adapt(store)) == contents(store.get("m").weights)


def test_disk_is_counted_before_anything_is_written(store, monkeypatch):
    usage = shutil.disk_usage(store.root)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    with pytest.raises(DiskError, match=r"copy of 19\d.* KiB, but the cache folder has 1.* KiB free.*PANNIER_CACHE"):
        adapt(store)
    assert cached(store) == []


def test_disk_that_fills_midway_leaves_nothing_and_names_no_path(store, monkeypatch):
    monkeypatch.setattr(writing, "_copy", failing(errno.ENOSPC))

    with pytest.raises(DiskError, match=r"^[^/]*No space left[^/]*$"):
        adapt(store)
    assert cached(store) == []


@pytest.mark.parametrize("swept", [False, True])
def test_killed_writer_leaves_nothing_that_is_trusted(store, swept):
    writer = subprocess.run([sys.executable, "-c", KILLED_AFTER_THE_FIRST_TENSOR, store.root, store.cache_dir])
    assert writer.returncode == -signal.SIGKILL
    assert [path.name for path in cached(store)] == ["partial"]

    if swept:
        store.tidy()
        assert cached(store) == []
    path = adapt(store)

    assert cached(store) == [path]
    assert contents(path) == contents(store.get("m").weights)


def test_copy_of_a_blob_that_was_since_repaired_is_replaced(store, tmp_path):
    blob, _ = store.get("m").weights, adapt(store)
    shutil.copyfile(old_gptoss(tmp_path, seed=1), blob)
    os.utime(blob, (1, 1))

    path = adapt(store)

    assert cached(store) == [path]
    assert contents(path) == contents(blob)


def test_copy_goes_with_the_last_model_that_uses_its_blob(store):
    path = adapt(store)
    store.copy("m", "other")

    store.delete("m")
    assert cached(store) == [path]
    store.delete("other")
    assert cached(store) == []
