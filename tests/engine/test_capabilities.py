"""The self-test, on this build and on copies of Pannier that misread it as they would misread another version."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pannier
from pannier import llama_build
from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability
from pannier.engine.llama import cpp, library
from pannier.engine.llama.library import address, ffi
from pannier.errors import RunnerError


@pytest.fixture
def build(tmp_path):
    """The same libraries in a folder that has no report."""
    (folder := tmp_path / "engine").mkdir()
    for parent in {path.parent for path in llama_build.libraries().values()}:
        for path in parent.iterdir():  # with the versioned names, by which they find each other
            if path.name != capabilities.REPORT_NAME:
                (folder / path.name).symlink_to(path)
    return folder


@pytest.fixture
def misreading(tmp_path, monkeypatch):
    """Give children a Pannier with one edit in `engine/llama`."""

    def edit(name, right, wrong):
        copy = shutil.copytree(Path(pannier.__file__).parent, tmp_path / "edited" / "pannier")
        text = (path := copy / "engine" / "llama" / name).read_text()
        assert right in text
        path.write_text(text.replace(right, wrong))
        monkeypatch.setenv("PYTHONPATH", str(copy.parent))

    return edit


@pytest.fixture
def current(build, tmp_path, monkeypatch):
    """What a new process finds for `build`."""
    monkeypatch.setenv("PANNIER_ENGINE", str(build))
    monkeypatch.setenv("PANNIER_CACHE", str(tmp_path / "cache"))

    def report():
        monkeypatch.setattr(capabilities, "_current", None)
        return capabilities.of_current_build()

    return report


@pytest.mark.parametrize("blocked", [False, True], ids=["beside the libraries", "in the cache"])
def test_this_build_has_everything_and_is_tested_once(build, current, monkeypatch, blocked):
    if blocked:
        (build / capabilities.REPORT_NAME).mkdir()
    first = current()
    monkeypatch.setattr(capabilities, "Child", lambda *_: 1 / 0)

    assert (first.missing, first.warnings()) == ({}, [])
    assert current() == first
    assert (build.parent / "cache").exists() == blocked
    assert not list(build.glob("pannier-self-test.[0-9]*"))


@pytest.mark.parametrize("stale", ['{"version": "1", "key": "other", "missing": {"graph hooks": ""}}', "{"])
def test_report_of_another_build_or_a_damaged_one_is_not_believed(build, current, stale):
    (build / capabilities.REPORT_NAME).write_text(stale)

    assert current().missing == {}


@pytest.mark.parametrize(
    ("name", "right", "wrong", "lost"),
    [
        ("ggml_private.h", "void *alloc_buffer_n, ", "void ", {Capability.STAND_INS}),
        ("ggml_private.h", "int32_t order;", "int64_t order, other;", {Capability.GRAPH_HOOKS}),
        ("ggml_private.h", "{ void (*free_buffer)", "{ void *first; void (*free_buffer)", {Capability.WORKER_LIMIT}),
        ("cpp.py", "MapLayout(6, 2, (2, 3))", "MapLayout(6, 5, (2, 3))", {"memory breakdown", "projector usage"}),
    ],
    ids=["buffer type", "graph", "buffer", "a map that crashes its reader"],
)
def test_private_layout_that_differs_costs_only_its_capability(build, misreading, name, right, wrong, lost):
    misreading(name, right, wrong)

    report = capabilities.self_test(build)

    assert set(report.missing) == lost
    assert all(each.loss in " ".join(report.warnings()) for each in report.missing)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "cause"),
    [
        ("llama_public.h", "int32_t n_threads, ", "int32_t old, n_threads, ", "other fields in llama_context_params"),
        ("llama_public.h", "size_t llama_max_devices(void);", "void llama_newer(void);", "has no llama_newer"),
        ("batch.py", "at[0] = position", "at[0] = 2 * position", "logits are wrong|failed to run"),
    ],
    ids=["struct", "function", "results"],
)
def test_build_whose_public_interface_differs_is_refused(build, misreading, name, right, wrong, cause):
    misreading(name, right, wrong)

    with pytest.raises(capabilities.UnfitBuildError, match=cause):
        capabilities.self_test(build)

    assert not (build / capabilities.REPORT_NAME).exists()


def test_full_disk_is_not_remembered_as_a_fault_of_the_build(build, misreading):
    misreading("self_test/toys.py", "        width = _VISION_WIDTH\n", "        raise OSError(28, 'no space')\n")

    with pytest.raises(RunnerError, match="temporary space"):
        capabilities.self_test(build)

    assert not (build / capabilities.REPORT_NAME).exists()


@pytest.mark.skipif(sys.platform != "linux", reason="a RUNPATH is Linux's")
def test_library_whose_runpath_names_the_current_folder_takes_nothing_from_it(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for output, *flags in ["libhere.so"], [build / "libneedy.so", "-L.", "-Wl,--no-as-needed,-rpath,/none:", "-lhere"]:
        subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", output, *flags], check=True)

    with pytest.raises(RunnerError, match=r"libneedy\.so cannot be loaded .*libhere"):
        library._handle(build / "libneedy.so")

    assert Path.cwd() == tmp_path
    assert ctypes.CDLL(str(build / "libneedy.so"))  # as any other program would load it


def test_build_without_a_cpu_backend_loads_none_from_the_current_folder(build, tmp_path):
    loadable = list(build.glob("*ggml-cpu-*"))
    if not loadable:
        pytest.skip("this build's backends are linked in")
    for path in loadable:
        path.rename(tmp_path / path.name)
    command, environment = [sys.executable, "-m", "pannier.engine.programs.probe"], {"PANNIER_ENGINE": str(build)}

    done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)

    assert "no CPU backend" in done.stderr


@pytest.mark.parametrize("layout", [cpp.LIBCXX, cpp.MSVC], ids=["libc++", "MSVC"])
def test_maps_of_other_cpp_libraries_are_walked(layout):
    head, root, left, right = (ffi.new("size_t[6]") for _ in range(4))
    nil = address(head) if layout is cpp.MSVC else 0

    def node(into, smaller, larger, key):
        links = [smaller, 0, larger] if layout is cpp.MSVC else [smaller, larger, 0]
        into[0:6] = [*links, 0, key, 10 * key]

    node(root, address(left), address(right), 2), node(left, nil, nil, 1), node(right, nil, nil, 3)
    head[1] = address(root)
    words = [address(head), 3] if layout is cpp.MSVC else [address(left), address(root), 3]

    assert sorted(layout.rows(words, 1)) == [[1, 10], [2, 20], [3, 30]]
    with pytest.raises(ValueError, match="2 nodes"):
        layout.rows([*words[:-1], 2], 1)
