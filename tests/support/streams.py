"""Answers that are read on threads, so that a test can do things to the server while they run."""

import json
import threading
from contextlib import suppress

import httpx
import psutil

from tests.support.server import wait_until


def generate(server, model, prompt="Hello", length=8, options=None, **fields):
    body = {"model": model, "prompt": prompt, "raw": True, "stream": False, **fields}
    return server.http.post("/api/generate", json=body | {"options": {"num_predict": length, **(options or {})}})


def loaded(server):
    return {model["name"].removesuffix(":latest"): model for model in server.http.get("/api/ps").json()["models"]}


def runners(server):
    """The runners that have a model, as opposed to the spare."""
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if _has_model(child)]


def _has_model(process):
    try:
        return "pannier.engine.programs.runner" in process.cmdline() and any(
            "sha256-" in m.path for m in process.memory_maps()
        )
    except psutil.NoSuchProcess:
        return False


class Stream(threading.Thread):
    def __init__(self, server, model, prompt, length, options=None, **fields):
        super().__init__(daemon=True)
        self.server, self.chunks, self.leaving = server, [], False
        options = {"num_predict": length, "seed": 1, **(options or {})}
        self.body = {"model": model, "prompt": prompt, "raw": True, "options": options, **fields}
        self.start()

    def run(self):
        with suppress(httpx.TransportError), self.server.http.stream("POST", "/api/generate", json=self.body) as reply:
            for line in reply.iter_lines():
                self.chunks.append(json.loads(line))
                if self.leaving:
                    return

    @property
    def text(self):
        return "".join(chunk.get("response", "") for chunk in list(self.chunks))

    def wait_for(self, characters):
        wait_until(lambda: len(self.text) >= characters or not self.is_alive(), "the answer to get going")
        assert "error" not in self.chunks[-1] and not self.chunks[-1]["done"], self.chunks[-1]

    def last(self):
        self.join(120)
        assert not self.is_alive()
        return self.chunks[-1]

    def leave(self):
        self.leaving = True
        self.join(120)
