import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pannier import __version__
from tests.support.server import scratch_environment


class _Handler(BaseHTTPRequestHandler):
    def version_string(self):
        return self.server.program

    def log_message(self, *_):
        pass

    def answer(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        self.server.calls.append((self.path, body, self.headers))
        reply = self.server.replies.get(self.path, [{}])
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        if self.command != "HEAD" and not isinstance(reply, int):
            for line in reply(body) if callable(reply) else reply:
                self.wfile.write(json.dumps(line).encode() + b"\n")

    do_HEAD = do_GET = do_POST = answer


class Stub(ThreadingHTTPServer):
    """Shows what a command sends, and answers as no sound server would.

    `replies` maps a route to its JSON lines, to a function of the body that gives them, or to a status.
    """

    program = f"pannier/{__version__}"

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls = []
        self.replies = {"/api/show": [{"capabilities": ["completion", "thinking"]}]}
        self.env = scratch_environment(folder, OLLAMA_HOST=f"127.0.0.1:{self.server_port}")

    def sent(self, route):
        return [body for path, body, _ in self.calls if path == route]


@pytest.fixture
def stub(tmp_path):
    with Stub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
