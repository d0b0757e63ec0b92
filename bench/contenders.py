"""The servers under test, behind one client. Each is timed through its OpenAI routes."""

import json
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise

import httpx
import psutil

from tests.support.server import Server, free_port, scratch_environment, wait_until

SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
_NEW_CONNECTIONS = httpx.Limits(max_keepalive_connections=0)  # some servers close one after a stream, unannounced


@dataclass
class Timing:
    started: float
    arrivals: list = field(default_factory=list)
    text: str = ""
    usage: dict = field(default_factory=dict)
    seconds: float = 0

    @property
    def first_token_s(self):
        return (self.arrivals[0] - self.started) if self.arrivals else self.seconds

    @property
    def tokens(self):
        return self.usage["completion_tokens"]

    @property
    def longest_gap_s(self):
        return max(later - earlier for earlier, later in pairwise(self.arrivals))


class Contender(ExitStack):
    def __init__(self, name, folder, models):
        super().__init__()
        self.name, self.folder, self.models = name, folder, models
        self.http = self.enter_context(httpx.Client(timeout=1800, trust_env=False, limits=_NEW_CONNECTIONS))
        folder.mkdir(parents=True)

    def chat(self, messages, tokens, temperature=0.8, model="chat", **fields):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        body = {"model": model, "messages": [SYSTEM, *messages], "max_tokens": tokens, "stream": True, **fields}
        body |= {"temperature": temperature, "top_p": 0.9, "stream_options": {"include_usage": True}}
        timing = Timing(time.perf_counter())
        with self.http.stream("POST", f"{self.url(model)}/v1/chat/completions", json=body) as reply:
            assert reply.is_success, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line[6:])
                    assert "error" not in chunk, chunk
                    timing.usage = chunk.get("usage") or timing.usage
                    if chunk["choices"] and (content := chunk["choices"][0]["delta"].get("content")):
                        timing.arrivals.append(time.perf_counter())
                        timing.text += content
        timing.seconds = time.perf_counter() - timing.started
        return timing

    def rest(self):
        """After its turn, until it has finished what it does in the background."""
        time.sleep(0.5)

    def embed(self, passages):
        reply = self.http.post(f"{self.url('embed')}/v1/embeddings", json={"model": "embed", "input": passages})
        assert len(reply.raise_for_status().json()["data"]) == len(passages)

    def _launch(self, command, url, env=None):
        with (self.folder / "server.log").open("ab") as log:
            process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        self.callback(_end, process)
        while not self._answers(url):
            assert process.poll() is None, (self.folder / "server.log").read_text()[-2000:]
            time.sleep(0.005)
        return process

    def _answers(self, url):
        try:
            return self.http.get(url).is_success
        except httpx.TransportError:
            return False


class Pannier(Contender):
    def __init__(self, name, folder, models, **env):
        super().__init__(name, folder, models)
        self.server = self._serve(env)
        for model, files in models.items():
            self.server.add(model, *files)

    def _serve(self, env):
        return self.enter_context(Server(self.folder, **env))

    def url(self, model):
        return self.server.url

    def rest(self):
        """A runner that has been idle for two seconds saves its prefixes and packs its weights."""
        time.sleep(2.2)
        runners = psutil.Process(self.server.process.pid).children()
        before = None
        while before != (before := round(sum(sum(each.cpu_times()[:2]) for each in runners), 1)):
            time.sleep(0.4)

    def unload(self):
        self.server.http.post("/api/generate", json={"model": "chat", "keep_alive": 0}).raise_for_status()
        wait_until(lambda: "chat:latest" not in self.server.http.get("/api/ps").text, "the unload")


class Ollama(Pannier):
    rest = Contender.rest

    def __init__(self, name, folder, models, program):
        self._program = program
        super().__init__(name, folder, models)

    def _serve(self, env):
        server = Server(self.folder)  # only its client half is used
        server.env = scratch_environment(self.folder, OLLAMA_HOST=server.url.removeprefix("http://"), OLLAMA_NO_CLOUD=1)
        server.http = self.enter_context(httpx.Client(base_url=server.url, timeout=600, trust_env=False))
        self._launch([self._program, "serve"], server.url, server.env)
        return server


class LlamaServer(Contender):
    """A process per model, started when it is first asked for: so a load includes the start."""

    def __init__(self, name, folder, models, program, flags=()):
        super().__init__(name, folder, models)
        self._command, self._running = [program, *flags], {}

    def url(self, model):
        if model not in self._running:
            port = free_port()
            url, (weights, *projector) = f"http://127.0.0.1:{port}", self.models[model]
            command = [*self._command, "--embeddings"] if model == "embed" else self._command
            command = [*command, "-m", weights, "--port", str(port), *(["--mmproj", *projector] if projector else [])]
            self._running[model] = url, self._launch(command, f"{url}/health")
        return self._running[model][0]

    def unload(self):
        _end(self._running.pop("chat")[1])


def _end(process):
    process.terminate()
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
