"""Headless Chromium, driven through its DevTools pipe."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

_FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
_FLAGS += " --disable-component-update --disable-sync --remote-debugging-pipe"


class Page:
    def __init__(self, process):
        self.events = []  # everything that the browser said unasked
        self._process = process
        self._pending = b""
        self._session = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._process.stdin.write(json.dumps({"id": 1, "method": method, "params": params} | self._session).encode())
        self._process.stdin.write(b"\0")
        while "id" not in (message := self._read()):
            self.events.append(message)
        assert "result" in message, message
        return message["result"]

    def evaluate(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"].get("value")

    def text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r})?.textContent") or ""

    def heard(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def _read(self):
        while b"\0" not in self._pending:
            chunk = self._process.stdout.read(65536)
            assert chunk, "Chromium ended"
            self._pending += chunk
        message, _, self._pending = self._pending.partition(b"\0")
        return json.loads(message)


@contextmanager
def chromium(folder):
    """Yield a blank page, or skip the test where there is no Chromium."""
    program = shutil.which("chromium") or pytest.skip("no chromium on PATH")
    flags = [*_FLAGS.split(), f"--user-data-dir={folder}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *flags]  # it talks on 3 and 4
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Page(process)
        finally:
            process.terminate()
