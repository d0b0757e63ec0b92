"""Headless Chromium, driven through its DevTools pipe with real clicks and key presses."""

import base64
import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.support.server import wait_until

PUBLIC_HOST = "models.test"  # the browser finds it on loopback, and finds no other name

_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--no-proxy-server", "--remote-debugging-pipe"),
    "--ignore-certificate-errors",
    f"--host-resolver-rules=MAP {PUBLIC_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_KEYS = {"Enter": (13, "\r"), "Tab": (9, ""), "Escape": (27, "")}
_CONTROL = """[...(document.querySelector("dialog[open]") ?? document).querySelectorAll("a, button, summary, label")]
    .findLast((each) => (each.ariaLabel ?? each.textContent) === %s && each.checkVisibility() && !each.disabled)"""


class Browser:
    def __init__(self, process):
        self.events = []  # everything that it said unasked
        self._process = process
        self._pending = b""

    def call(self, method, session=None, **params):
        message = {"id": 1, "method": method, "params": params} | (session or {})
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while "id" not in (message := self._read()):
            self.events.append(message)
        if "navigated" in message.get("error", {}).get("message", ""):  # ask the new document
            return self.call(method, session, **params)
        assert "result" in message, message
        return message["result"]

    @contextmanager
    def page(self):
        """A tab in a profile of its own."""
        context = self.call("Target.createBrowserContext")
        try:
            yield Page(self, context)
        finally:
            self.call("Target.disposeBrowserContext", **context)

    def _read(self):
        while b"\0" not in self._pending:
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium ended"
            self._pending += chunk
        message, _, self._pending = self._pending.partition(b"\0")
        return json.loads(message)


class Page:
    def __init__(self, browser, context):
        self._browser, self._context = browser, context
        target = browser.call("Target.createTarget", url="about:blank", newWindow=True, **context)
        self._session = browser.call("Target.attachToTarget", flatten=True, **target)
        self.call = partial(browser.call, session=self._session)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1280, 800)

    def another_tab(self):
        return Page(self._browser, self._context)

    def open(self, url):
        self.call("Page.navigate", url=url)
        wait_until(lambda: self.evaluate("!!document.querySelector('main > *')"), "the page to be drawn")

    def reload(self):
        self.evaluate("window.old = true")
        self.call("Page.reload")
        wait_until(lambda: self.evaluate("!window.old && !!document.querySelector('main > *')"), "the reload")

    def resize(self, width, height, scale=1):
        metrics = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def use_scheme(self, scheme):
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply["exceptionDetails"]
        return reply["result"].get("value")

    def each(self, selector, expression="each.textContent"):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((each) => {expression})")

    def text(self, selector):
        return "\n".join(self.each(selector))

    def wait_for(self, selector, words, timeout_s=30):
        deadline = time.monotonic() + timeout_s
        while words not in self.text(selector):
            assert time.monotonic() < deadline, f"no {words!r} in {selector}:\n{self.text('body')}\n{self.faults()}"
            time.sleep(0.02)

    def click(self, name):
        """With the mouse, on the last control that a screen reader would call by this name."""
        find = f"""(() => {{
            const found = {_CONTROL % json.dumps(name)};
            found?.scrollIntoView({{block: "nearest"}});
            const box = found?.getBoundingClientRect();
            return box && {{x: box.x + box.width / 2, y: box.y + box.height / 2}};
        }})()"""
        place = wait_until(lambda: self.evaluate(find), f"a control named {name!r}")
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def fill(self, selector, text):
        wait_until(lambda: self.each(selector, "each.focus() ?? each.select()"), selector)
        self.call("Input.insertText", text=text)

    def press(self, key):
        code, text = _KEYS[key]
        self.call("Input.dispatchKeyEvent", type="keyDown", key=key, windowsVirtualKeyCode=code, text=text)
        self.call("Input.dispatchKeyEvent", type="keyUp", key=key, windowsVirtualKeyCode=code)

    def focused(self):
        return self.evaluate("((each) => each.ariaLabel || each.id || each.textContent)(document.activeElement)")

    def choose_files(self, selector, *paths):
        found = self.call("Runtime.evaluate", expression=f"document.querySelector({json.dumps(selector)})")["result"]
        self.call("DOM.setFileInputFiles", files=list(map(str, paths)), objectId=found["objectId"])

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def heard(self, method):
        self.call("Runtime.getIsolateId")  # events are read on the way to a reply
        mine = (event for event in self._browser.events if event.get("sessionId") == self._session["sessionId"])
        return [event["params"] for event in mine if event["method"] == method]

    def faults(self):
        """Exceptions, and breaches of the security policy."""
        entries = [each["entry"] for each in self.heard("Log.entryAdded")]
        logged = [entry for entry in entries if entry["level"] == "error" and entry["source"] != "network"]
        return self.heard("Runtime.exceptionThrown") + logged


@contextmanager
def chromium(folder):
    """Yield a browser, or skip the test where there is no Chromium."""
    program = shutil.which("chromium") or pytest.skip("no chromium on PATH")
    flags = [*_FLAGS, f"--user-data-dir={folder}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", program, *flags]  # it talks on 3 and 4
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
