"""The real command on a machine with no engine. The mirror's archive holds the libraries of this test run."""

import re
import subprocess
import threading

import pytest

from pannier import llama_build
from tests.store.importers import roberta
from tests.support import tiny
from tests.support.command import PANNIER, Terminal, pannier
from tests.support.mirror import archive_name, pack
from tests.support.registry import Hub
from tests.support.server import Server, scratch_environment, wait_until

TAG = llama_build.pin().tag


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return pack(llama_build.libraries()["llama"].parent, tmp_path_factory.mktemp("archive") / archive_name(TAG))


@pytest.fixture
def env(archive, mirror, tmp_path):
    mirror.publish(TAG, {archive_name(TAG): archive})
    return scratch_environment(tmp_path)


def test_only_a_command_that_runs_a_model_installs_the_engine(env, mirror, tmp_path):
    (tmp_path / "Modelfile").write_text(f"FROM {tiny.write('llama', tmp_path)}\nPARAMETER num_predict 3")

    pannier(env, "create", "tiny", cwd=tmp_path)
    assert "none yet" in pannier(env, "doctor").stdout and not mirror.asked

    with Terminal(env, "run", "tiny", "--verbose", "Hello") as terminal:
        assert re.search(rf"downloading {archive_name(TAG)}: 100%", terminal.expect("eval rate"))


def test_pull_that_must_quantize_installs_the_engine(env, mirror, tmp_path):
    files = {path.name: path.read_bytes() for path in roberta.write(tmp_path / "checkpoint").iterdir()}

    with Hub() as hub:
        said = pannier(env | {"HF_ENDPOINT": hub.url}, "pull", "--insecure", hub.add("me/m", files) + ":Q4_0").stderr

    assert re.search(r"installing llama.cpp.*quantizing F16 model to Q4_0.*success", said, re.DOTALL)


def test_killed_first_run_leaves_nothing_broken_and_two_at_once_download_once(env, mirror, tmp_path):
    may_answer = threading.Event()
    mirror.before_answer = lambda path: path.endswith(".json") or may_answer.wait(60)

    def start():
        return subprocess.Popen([*PANNIER, "engine", "install"], env=env, stderr=subprocess.PIPE, text=True)

    def downloads():
        return sum(archive_name(TAG) in path for path in mirror.asked)

    with start() as killed:
        wait_until(downloads, "the first download")
        killed.kill()
    with start() as first:
        wait_until(lambda: downloads() == 2, "the second download")
        with start() as second:
            assert "waiting for another" in second.stderr.readline()
            may_answer.set()
            assert (first.wait(), second.wait(), downloads()) == (0, 0, 2)

    assert [path.name.partition("-")[0] for path in (tmp_path / "data/engines").iterdir() if path.is_dir()] == [TAG]


def test_running_server_keeps_its_engine(env, archive, mirror, tmp_path):
    mirror.publish("b99999", {archive_name("b99999"): archive})

    with Server(tmp_path) as server:
        old = llama_build.selected()
        said = pannier(env, "engine", "install", "--version", "b99999").stderr
        refused = pannier(env, "engine", "remove", old, status=1).stderr
        for library in tmp_path.glob("data/engines/b99999-*/*llama*"):
            library.unlink()  # so a runner that took the new engine would fail
        request = {"model": server.model("tiny-llama"), "prompt": "Hi", "options": {"num_predict": 2}, "stream": False}
        server.http.post("/api/generate", json=request).raise_for_status()

    assert f"{server.process.pid} keeps {old}" in said and f"run by process {server.process.pid}" in refused
    pannier(env, "engine", "remove", old)


def test_archive_whose_libraries_do_not_load_is_refused_with_the_loaders_words(env, mirror, tmp_path):
    (broken := tmp_path / "broken").mkdir()
    for name in ("llama", "ggml", "ggml-base"):
        (broken / f"lib{name}.so").write_text("not a library")
    mirror.publish("b99999", {archive_name("b99999"): pack(broken, tmp_path / archive_name("b99999"))})

    said = pannier(env, "engine", "install", "--version", "b99999", status=1).stderr

    assert re.search(r"it failed its self-test: .*libggml-base", said) and "is made for" not in said
    assert llama_build.selected() is None
