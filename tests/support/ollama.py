"""The real `ollama serve` on a free loopback port, with a store of its own."""

import shutil
import subprocess
from contextlib import contextmanager
from functools import partial

import pytest

from tests.support.server import scratch_environment, wait_until


@contextmanager
def serving(folder):
    """Yield a function that runs an `ollama` command against the server. The store is `folder / "models"`."""
    if not shutil.which("ollama"):
        pytest.skip("needs `ollama` on PATH")
    env = scratch_environment(folder, OLLAMA_NO_CLOUD=1)
    (folder / "home").mkdir(parents=True, exist_ok=True)
    with (folder / "ollama.log").open("ab") as log:
        process = subprocess.Popen(["ollama", "serve"], env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        wait_until(lambda: "Listening on" in (folder / "ollama.log").read_text(), "Ollama to start")
        yield partial(_run, env)
    finally:
        process.terminate()
        process.wait()


def _run(env, *arguments, cwd=None):
    result = subprocess.run(["ollama", *arguments], env=env, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-500:]
    return result.stdout
