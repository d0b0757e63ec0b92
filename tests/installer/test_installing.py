"""The ways to an engine, on a made-up machine. A library is a text file, and the self-test reads what it says."""

import json
import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner

from pannier import llama_build
from pannier.cli.main import pannier
from pannier.errors import PannierError
from pannier.installer import checking, engines, installing, releases, survey
from pannier.installer.choice import Host
from tests.support.mirror import pack

TAG = llama_build.pin().tag
PLAIN = Host("ubuntu", "x64", glibc=(2, 39))
NVIDIA = replace(PLAIN, gpu_backends=("cuda", "vulkan"), cuda_driver=(12, 8), cuda_cards=((8, 9),))
PROJECT = """
cmake_minimum_required(VERSION 3.14)
project(stand_in NONE)
foreach(name llama ggml ggml-base ggml-cpu)
    file(WRITE ${CMAKE_BINARY_DIR}/bin/lib${name}.so "works rpc=${GGML_RPC} cuda=${GGML_CUDA} own=${OWN}")
endforeach()
if(BREAK)
    message(SEND_ERROR "no toolkit")
    foreach(line RANGE 30)
        message(STATUS "more")
    endforeach()
endif()
"""
needs_cmake = pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("ninja")), reason="needs CMake and Ninja")


@pytest.fixture(autouse=True)
def machine(mirror, monkeypatch):
    def self_test(folder):
        if "works" not in llama_build.libraries_in(folder)["llama"].read_text():
            raise PannierError("it fails its self-test")
        return []

    monkeypatch.setattr(checking, "self_test", self_test)
    monkeypatch.setattr(checking, "finds_gpu", lambda folder: "gpu" in (folder / "libllama.so").read_text())
    monkeypatch.setattr(survey, "host", lambda: PLAIN)
    llama_build.source().mkdir(parents=True)
    (llama_build.source() / "CMakeLists.txt").write_text(PROJECT)


@pytest.fixture
def publish(mirror, tmp_path_factory):
    def packed(name, files, says):
        folder = tmp_path_factory.mktemp("libraries")
        for file in files:
            (folder / file).write_text(says)
        return pack(folder, tmp_path_factory.mktemp("archive") / name)

    def publish(tag, **says):
        """Each keyword is a backend, with what its library says."""
        files = {}
        for backend, text in says.items():
            kind = {"cpu": "", "cuda": "cuda-12.8-", "vulkan": "vulkan-"}[backend]
            name = f"llama-{tag}-bin-ubuntu-{kind}x64.tar.gz"
            files[name] = packed(
                name, [f"lib{each}.so" for each in ("llama", "ggml", "ggml-base", f"ggml-{backend}")], text
            )
            if backend == "cuda":
                files[f"cudart-{name}"] = packed(f"cudart-{name}", ["libcudart.so.12"], "")
        mirror.publish(tag, files)

    return publish


def first_use():
    steps = []
    return installing.ensure(steps.append), "\n".join(step.status for step in steps)


def engine(*words):
    return CliRunner().invoke(pannier, ["engine", *words], catch_exceptions=False).output


def test_cuda_comes_with_its_runtime_and_is_never_updated_unasked(mirror, publish, monkeypatch):
    monkeypatch.setattr(survey, "host", lambda: NVIDIA)
    publish(TAG, cuda="works gpu", cpu="works")

    folder, _ = first_use()
    mirror.asked.clear()
    newer = replace(llama_build.pin(), tag="b99999")
    monkeypatch.setattr(llama_build, "pin", lambda: newer)

    assert folder.name == f"{TAG}-cuda" and (folder / "libcudart.so.12").exists()
    assert first_use() == (folder, "") and not mirror.asked


def test_first_use_steps_down_to_what_works_and_says_why(publish, monkeypatch):
    monkeypatch.setattr(survey, "host", lambda: NVIDIA)
    publish(TAG, cuda="works", vulkan="crashes", cpu="works")

    folder, said = first_use()

    assert engines.names() == [folder.name] == [f"{TAG}-cpu"]
    assert "cuda engine: it finds no GPU" in said and "vulkan engine: it fails its self-test" in said


@needs_cmake
def test_with_no_release_to_be_had_the_source_is_built_for_the_gpu(mirror, monkeypatch):
    monkeypatch.setattr(survey, "host", lambda: replace(NVIDIA, toolkits={"cuda"}))
    monkeypatch.setattr(checking, "finds_gpu", lambda _: True)

    folder, said = first_use()

    assert folder.name == f"{TAG}-cuda-built" and "rpc=ON cuda=ON" in (folder / "libllama.so").read_text()
    assert f"answered 404 when asked for release {TAG}" in said and len(mirror.asked) == 1


@needs_cmake
def test_cmake_args_ask_for_a_build_and_a_failed_one_shows_its_first_error(mirror, publish, monkeypatch):
    publish(TAG, cpu="works")
    monkeypatch.setenv("CMAKE_ARGS", '-DGGML_RPC=OFF -DOWN="two words"')
    folder, _ = first_use()
    monkeypatch.setenv("CMAKE_ARGS", "-DBREAK=ON")

    with pytest.raises(PannierError, match=r"(?s)no toolkit.*build\.log"):
        engine("install")
    with pytest.raises(PannierError, match=f"only {TAG} can be built"):
        engine("install", "--version", "b99999")

    assert (folder / "libllama.so").read_text() == "works rpc=OFF cuda= own=two words"
    assert llama_build.folder() == folder and not mirror.asked


def test_update_that_fails_changes_nothing_and_does_not_step_down(publish, monkeypatch):
    monkeypatch.setattr(survey, "host", lambda: NVIDIA)
    publish(TAG, cuda="works gpu")
    publish("b99999", cuda="crashes", vulkan="works gpu", cpu="works")
    first_use()
    before = sorted(llama_build.data_folder().rglob("*"))

    with pytest.raises(PannierError, match="fails its self-test"):
        engine("install", "--version", "b99999")

    assert llama_build.selected() == f"{TAG}-cuda" and sorted(llama_build.data_folder().rglob("*")) == before


@pytest.mark.parametrize(("digest", "reason"), [("sha256:" + "0" * 64, "digest mismatch"), (None, "lists no SHA-256")])
def test_archive_that_cannot_be_verified_is_not_installed(mirror, publish, digest, reason):
    publish("b99999", cpu="works")
    listing = json.loads((mirror.folder / "b99999/release.json").read_text())
    listing["assets"][0]["digest"] = digest
    (mirror.folder / "b99999/release.json").write_text(json.dumps(listing))

    with pytest.raises(PannierError, match=reason):
        engine("install", "--version", "b99999")

    assert engines.names() == []


def test_latest_is_the_nightly_that_the_newest_version_names_and_use_goes_back(mirror, publish):
    publish(TAG, cpu="works")
    publish("b99999", cpu="works")
    for folder in ("latest", "v9.0.0"):
        mirror.publish("v9.0.0", {"nightly-tag.txt": b"b99999\n"}, as_version=folder)
    first_use()

    assert "'b99999-cpu' is selected" in engine("install", "--version", "latest")
    engine("use", f"{TAG}-cpu")
    assert [line.endswith("selected") for line in engine("list").splitlines()] == [False, True, False]
    engine("remove", "b99999-cpu")
    with pytest.raises(PannierError, match=f"choose one of {TAG}-cpu$"):
        engine("use", "b99999-cpu")


def test_without_a_mirror_the_listing_comes_from_githubs_api(mirror, publish, monkeypatch):
    publish(TAG, cpu="works")
    (mirror.folder / "api/tags").mkdir(parents=True)
    (mirror.folder / TAG / "release.json").rename(mirror.folder / "api/tags" / TAG)
    monkeypatch.setattr(releases, "GITHUB_API", f"{mirror.url}/api")
    monkeypatch.setattr(releases, "GITHUB_FILES", mirror.url)
    monkeypatch.delenv("GITHUB_TOKEN", raising=False)
    monkeypatch.delenv("PANNIER_ENGINE_MIRROR")

    assert first_use()[0].name == f"{TAG}-cpu"
    assert mirror.asked == [f"/api/tags/{TAG}", f"/{TAG}/llama-{TAG}-bin-ubuntu-x64.tar.gz"]


def test_damaged_engine_is_installed_again(publish):
    publish(TAG, cpu="works")
    (first_use()[0] / "libllama.so").unlink()

    with pytest.raises(PannierError, match="run `pannier engine install`"):
        llama_build.libraries()
    engine("install")

    assert llama_build.libraries()["llama"].read_text() == "works"


@pytest.mark.parametrize("words", [("install", "--version", "../b1"), ("remove", "../source"), ("use", ".")])
def test_names_are_not_paths(mirror, words):
    with pytest.raises(PannierError, match=r"is no release|no engine named"):
        engine(*words)

    assert llama_build.source().is_dir() and not mirror.asked
