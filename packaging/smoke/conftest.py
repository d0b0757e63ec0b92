"""The main jobs, on whichever system this is. Nothing here needs a signal, a terminal or the network."""

import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.registry import Registry
from tests.support.server import Server


def pytest_addoption(parser):
    parser.addoption("--service", action="store_true", help="also install this user's real service, and remove it")


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    return tiny.write("llama", tmp_path_factory.mktemp("model"), width=256, feed_forward=1024, context=4096)


@pytest.fixture
def folder(tmp_path):
    """With a name that a legacy code page cannot spell."""
    return tmp_path / "caf\xe9 \u6a21\u578b"


@pytest.fixture
def server(folder, weights):
    with Server(folder, PANNIER_STALL_TIMEOUT=10) as running:
        running.add("m", weights)
        yield running
        assert "Traceback" not in running.log(), running.log()


@pytest.fixture
def registry():
    with Registry() as running:
        yield running


@pytest.fixture
def pannier():
    def run(env, *arguments, status=0, stdin="", cwd=None):
        command = [sys.executable, "-P", "-m", "pannier", *map(str, arguments)]
        done = subprocess.run(command, env=env, input=stdin, cwd=cwd, capture_output=True, encoding="utf-8")
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout + done.stderr if status else done.stdout

    return run
