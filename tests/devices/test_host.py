import pytest

from pannier.devices import host, linux
from pannier.devices.readings import Cores

V2 = {"proc/self/cgroup": "0::/pod/box\n", "proc/self/mountinfo": "9 1 0:2 / /cg rw shared:4 - cgroup2 cgroup2 rw\n"}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "proc/self/mountinfo": (
        "9 1 0:2 /docker/abc /cg/memory rw - cgroup cgroup rw,memory\n"
        "8 1 0:3 /docker/abc /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    ),
}


@pytest.fixture
def machine(tmp_path):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


def test_cgroup_v2_limit_of_a_parent_binds_and_unmapped_page_cache_is_free(machine):
    root = machine(
        V2
        | {"cg/pod/box/memory.max": "max\n", "cg/pod/memory.max": "1000\n", "cg/pod/memory.current": "900\n"}
        | {"cg/pod/memory.stat": "anon 400\nactive_file 200\ninactive_file 300\nfile_mapped 150\n"}
        | {"cg/pod/box/cpu.max": "max 100000\n", "cg/pod/cpu.max": "250000 100000\n"}
    )

    assert (linux.memory(root), linux.cpu_quota(root)) == ((450, 1000), 2.5)


def test_cgroup_v1_is_found_where_a_container_mounts_it(machine):
    root = machine(
        V1
        | {"cg/memory/memory.limit_in_bytes": "1000\n", "cg/memory/memory.usage_in_bytes": "900\n"}
        | {"cg/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300\ntotal_mapped_file 100\n"}
        | {"cg/cpu/cpu.cfs_quota_us": "50000\n", "cg/cpu/cpu.cfs_period_us": "100000\n"}
    )

    assert (linux.memory(root), linux.cpu_quota(root)) == ((300, 1000), 0.5)


def test_snapshots_in_shared_memory_do_not_hide_mapped_weights(machine):
    root = machine({"proc/meminfo": "Mapped: 5000 kB\nShmem: 4100 kB\n"})

    assert linux.mapped_bytes(root, snapshot_bytes=4000 * 1024) == 4900 * 1024


def test_unlimited_groups_and_other_systems_have_no_limit(machine, tmp_path):
    assert (linux.memory(tmp_path), linux.cpu_quota(tmp_path), linux.mapped_bytes(tmp_path)) == (None, None, 0)

    root = machine(
        V1
        | {"cg/memory/memory.limit_in_bytes": "9223372036854771712\n"}
        | {"cg/cpu/cpu.cfs_quota_us": "-1\n", "cg/cpu/cpu.cfs_period_us": "100000\n"}
    )
    assert (linux.memory(root), linux.cpu_quota(root)) == (None, None)


@pytest.mark.parametrize(("allowed", "expected"), [(range(12), (2, 8)), ({0, 1, 4}, (1, 1)), ({5, 11}, (0, 2))])
def test_threads_of_one_core_count_once_and_efficiency_cores_apart(machine, monkeypatch, allowed, expected):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    lists = ["0-1", "0-1", "2-3", "2-3", *map(str, range(4, 12))]
    root = machine(
        {siblings.format(cpu): f"{text}\n" for cpu, text in enumerate(lists)}
        | {"sys/devices/cpu_atom/cpus": "4-10,11\n"}
    )
    monkeypatch.setattr(linux.os, "sched_getaffinity", lambda _: set(allowed), raising=False)

    assert linux.cores(root) == Cores(*expected)


def test_video_memory_is_read_by_pci_address(machine):
    root = machine({"sys/bus/pci/devices/0000:c5:00.0/mem_info_vram_total": "536870912\n"})

    assert [linux.dedicated_bytes(address, root) for address in ("0000:c5:00.0", "0000:00:02.0", "")] == [1 << 29, 0, 0]


def test_host_offers_no_more_than_its_cgroup_or_the_budget(monkeypatch):
    monkeypatch.setattr(linux, "memory", lambda: (300, 1000))

    assert [(each.free_bytes, each.total_bytes) for each in map(host.probe, (None, 200))] == [(300, 1000), (200, 200)]
