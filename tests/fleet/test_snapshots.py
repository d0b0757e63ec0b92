import os
from pathlib import Path

import pytest

from pannier.engine.ipc import shared_memory
from pannier.engine.ipc.protocol import Address, Snapshot
from pannier.fleet.disk import DiskTier
from pannier.fleet.policy.ledger import Ledger


def snapshot(name):
    return Snapshot(name, "", [1, 2, 3], 2, [])


def written(folder, names, limit=10_000):
    pruned = [DiskTier(folder, limit).write("kind", snapshot(name), b"x" * 1000) for name in names]
    return DiskTier(folder, limit), pruned[-1]


def test_least_recently_used_snapshot_gives_way_but_an_interrupted_models_go_last():
    def dropped(favoured):
        ledger = Ledger(25, host_bytes=1000)
        for name in "abc":
            ledger.add_snapshot(name, 10, f"model {name}")
        ledger.use_snapshot("a")
        return ledger.trim_snapshots(favoured)

    assert [dropped([]), dropped(["model b"])] == [["b"], ["c"]]


def test_segment_outlives_its_maker_and_a_reused_descriptor_is_not_taken_for_it():
    made = shared_memory.create(5)
    made.writable()[:] = b"state"
    made.publish()
    kept = shared_memory.attach(made.address, as_owner=True)
    made.close()
    other = shared_memory.create(5)
    try:
        assert bytes(kept.view()) == b"state"
        with pytest.raises(FileNotFoundError):
            shared_memory.attach(made.address)
    finally:
        kept.close()
        other.close()


def test_named_segment_of_other_systems_lasts_until_its_owner_closes_it():
    address = Address(f"pannier-test-{os.getpid()}", 5)
    made = shared_memory.Named(address, create=True)
    made.writable()[:] = b"state"
    made.publish()
    kept = shared_memory.Named(address, owned=True)
    made.close()

    assert bytes(kept.view()) == b"state"
    kept.close()
    with pytest.raises(FileNotFoundError):
        shared_memory.Named(address)


def test_disk_is_private_and_bounded_and_says_what_it_gave_up(tmp_path):
    disk, pruned = written(tmp_path / "snapshots", "abc", limit=2500)
    files, place = list((tmp_path / "snapshots").iterdir()), disk.locate("c")

    assert len(files) == 2 and len(pruned) == 1 and disk.locate(pruned[0]) is None
    assert Path(place.path).read_bytes()[place.offset :] == b"x" * 1000
    assert all(path.stat().st_mode & 0o077 == 0 for path in [tmp_path / "snapshots", *files])


@pytest.mark.parametrize("place", [0, 21, 40, -1])
def test_damaged_file_is_ignored(tmp_path, place):
    disk, _ = written(tmp_path, "a")
    [path] = tmp_path.iterdir()
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)

    assert disk.locate("a") is None
    assert disk.catalogue("kind") == []


def test_file_of_another_model_is_ignored(tmp_path):
    disk, _ = written(tmp_path, "a")
    (tmp_path / "kind-a.snapshot").rename(tmp_path / "other-a.snapshot")

    assert disk.catalogue("other") == []
    assert disk.locate("a") is None
