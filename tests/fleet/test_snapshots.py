import asyncio

import pytest

from pannier.engine.ipc.protocol import Snapshot
from pannier.fleet.disk import DiskTier
from pannier.fleet.snapshots import Snapshots


def snapshot(name):
    return Snapshot(name, "", [1, 2, 3], 2, [])


def written(folder, names, limit=10_000):
    for name in names:
        disk = DiskTier(folder, limit)
        disk.write("kind", snapshot(name), b"x" * 1000)
        disk.close()
    return DiskTier(folder, limit)


def test_least_recently_used_snapshot_gives_way():
    snapshots = Snapshots(lambda: 25, None)
    for name in "ab":
        snapshots.put("kind", snapshot(name), bytes(10))
    asyncio.run(snapshots.get("kind", "a"))

    assert snapshots.put("kind", snapshot("c"), bytes(10)) == ["b"]
    assert asyncio.run(snapshots.catalogue("kind")) == [snapshot("a"), snapshot("c")]
    assert asyncio.run(snapshots.catalogue("another model")) == []


def test_disk_is_private_and_bounded(tmp_path):
    disk = written(tmp_path / "snapshots", "abc", limit=2500)
    files = list((tmp_path / "snapshots").iterdir())

    assert len(files) == 2
    assert disk.read("kind", "c").result() == b"x" * 1000
    assert all(path.stat().st_mode & 0o077 == 0 for path in [tmp_path / "snapshots", *files])


@pytest.mark.parametrize("place", [0, 21, 40, -1])
def test_damaged_file_is_ignored(tmp_path, place):
    disk = written(tmp_path, "a")
    [path] = tmp_path.iterdir()
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)

    assert disk.read("kind", "a").result() == b""
    assert disk.catalogue("kind").result() == []


def test_file_of_another_model_is_ignored(tmp_path):
    disk = written(tmp_path, "a")
    (tmp_path / "kind-a.snapshot").rename(tmp_path / "other-a.snapshot")

    assert disk.catalogue("other").result() == []
    assert disk.read("other", "a").result() == b""
