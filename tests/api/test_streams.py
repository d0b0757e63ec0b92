"""The HTTP side under waits, errors and bad clients. Real sockets and routes; the answers are staged."""

import asyncio
import json
import logging
import socket
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import anthropic
import httpx
import ollama
import openai
import pytest
import uvicorn

from pannier.api import allowance, body, connection, http
from pannier.api.app import assemble
from pannier.api.server import configuration
from pannier.chat.request import Delta, Done, Started
from pannier.errors import BusyError, RunnerError
from pannier.settings import Settings
from tests.support.server import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's completions

HELLO = [{"role": "user", "content": "hello"}]
BODY = {"messages": HELLO, "prompt": "hello", "input": "hello", "max_tokens": 9}
EVENT_STREAMS = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
PATHS = ["/api/generate", "/api/chat", *EVENT_STREAMS]
WAIT = object()


class Stage:
    """Stands in for the service. It yields its steps, raises the errors among them, and holds at WAIT."""

    def __init__(self):
        self.steps = []
        self.go_on = threading.Event()
        self.begun = self.ended = self.played = 0

    async def generate(self, request, shared=None):
        self.begun += 1
        try:
            for step in self.steps:
                self.played += 1
                while step is WAIT and not self.go_on.is_set():  # noqa: ASYNC110 (it is set by another thread)
                    await asyncio.sleep(0.005)
                if isinstance(step, Exception):
                    raise step
                if step is not WAIT:
                    yield step
        finally:
            self.ended += 1


@pytest.fixture(scope="module")
def staged(server, agent):
    backend = replace(assemble(Settings.from_env(server.env)), service=SimpleNamespace())
    listener, runner = socket.create_server(("127.0.0.1", 0)), uvicorn.Server(configuration(backend))
    thread = threading.Thread(target=runner.run, args=([listener],))
    thread.start()
    address = listener.getsockname()
    with httpx.Client(base_url=f"http://127.0.0.1:{address[1]}", trust_env=False, timeout=60) as client:
        parts = {"backend": backend, "connections": runner.server_state.connections}
        yield SimpleNamespace(**parts, address=address, url=str(client.base_url), http=client, model=agent)
    runner.should_exit = runner.force_exit = True
    thread.join()


@pytest.fixture
def stage(staged):
    stage = Stage()
    staged.backend.service.generate = stage.generate
    return stage


def request_for(staged, path, **fields):
    extra = {"prompt": None} if path == "/v1/responses" else {}
    return BODY | {"model": staged.model} | extra | fields


def send_raw(staged, path, **fields):
    text = json.dumps(request_for(staged, path, **fields)).encode()
    client = socket.create_connection(staged.address, timeout=60)
    client.sendall(
        b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (path.encode(), len(text), text)
    )
    return client


def official_streams(staged):
    """Each client's way to stream, and what it raises on an error event."""
    chat = {"model": staged.model, "messages": HELLO, "stream": True}
    oa = openai.OpenAI(base_url=f"{staged.url}/v1", api_key="unused", max_retries=0)
    an = anthropic.Anthropic(base_url=staged.url, api_key="unused", max_retries=0)
    return [
        (lambda: ollama.Client(staged.url).chat(**chat), ollama.ResponseError),
        (lambda: oa.chat.completions.create(**chat), openai.APIError),
        (lambda: oa.completions.create(model=staged.model, prompt="hello", n=2, stream=True), openai.APIError),
        (lambda: oa.responses.create(model=staged.model, input="hello", stream=True), openai.APIError),
        (lambda: an.messages.create(**chat, max_tokens=9), anthropic.APIStatusError),
    ]


def test_error_in_mid_answer_is_raised_by_every_official_client(staged, stage):
    stage.steps = [Started(1), Delta(content="So far"), RunnerError("the runner died three times")]
    for start, error in official_streams(staged):
        seen = []
        with pytest.raises(error, match="died three times"):
            seen.extend(start())
        assert "So far" in str(seen)


def test_failed_response_stream_closes_with_response_failed(staged, stage):
    stage.steps = [Started(1), RunnerError("gone")]

    reply = staged.http.post("/v1/responses", json=request_for(staged, "/v1/responses", stream=True))

    last = json.loads(reply.text.rpartition("data: ")[2])
    assert (last["type"], last["sequence_number"], last["response"]["error"]["message"]) == (
        "response.failed",
        3,
        "gone",
    )


@pytest.mark.parametrize("path", PATHS)
def test_error_before_the_first_chunk_has_a_true_status(staged, stage, path):
    stage.steps = [BusyError("server busy, please try again.")]

    reply = staged.http.post(path, json=request_for(staged, path, stream=True))

    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    error = reply.json()["error"]
    assert (error if path.startswith("/api") else error["message"]) == "server busy, please try again."


@pytest.mark.parametrize("path", EVENT_STREAMS)
def test_event_stream_has_heartbeats_while_a_model_loads(staged, stage, path, monkeypatch):
    monkeypatch.setattr(http, "HEARTBEAT_S", 0.01)
    stage.steps = [WAIT, Started(1), Delta(content="Awake"), Done("stop")]

    with staged.http.stream("POST", path, json=request_for(staged, path, stream=True)) as reply:
        lines = reply.iter_lines()
        first = next(lines)
        stage.go_on.set()
        rest = "".join(lines)

    assert first == {"/v1/messages": "event: ping", "/v1/responses": "event: response.created"}.get(path, ": waiting")
    assert "Awake" in rest


def test_official_clients_pass_over_heartbeats(staged, stage, monkeypatch):
    monkeypatch.setattr(http, "HEARTBEAT_S", 0.01)
    stage.steps = [WAIT, Started(1), Delta(content="Awake"), Done("stop")]
    for start, _ in official_streams(staged)[1:]:
        stage.go_on.clear()
        stream = start()  # returns once a heartbeat has brought the headers
        stage.go_on.set()
        assert "Awake" in str(list(stream))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("before", [[], [Started(1)], [Started(1), Delta(content="a")]], ids=len)
def test_client_that_leaves_cancels_its_work(staged, stage, path, stream, before):
    stage.steps = [*before, WAIT]
    with send_raw(staged, path, stream=stream):
        wait_until(lambda: stage.played == len(stage.steps), "the request to wait")

    wait_until(lambda: stage.ended == 1 and not staged.backend.monitor.open, "the work to be cancelled", 10)


def test_client_that_leaves_cancels_all_its_choices(staged, stage):
    stage.steps = [Started(1), WAIT]
    with send_raw(staged, "/v1/chat/completions", n=5, stream=True):
        wait_until(lambda: stage.begun == 5, "every choice to begin")

    wait_until(lambda: stage.ended == 5, "every choice to be cancelled", 10)


def test_client_that_reads_a_large_reply_slowly_but_steadily_gets_all_of_it(staged, stage, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 1)
    stage.steps, received = [Started(1), Delta(content="x" * 18_000_000), Done("stop")], 0

    with send_raw(staged, "/api/chat", stream=False) as client:
        while received < 18_000_000 and (data := client.recv(100_000)):
            received += len(data)
            time.sleep(len(data) / 6e6)

    assert received >= 18_000_000


def test_client_that_stops_reading_holds_back_its_own_answer_only_and_is_dropped(staged, stage, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE_S", 0.5)
    stage.steps = [Started(1), *[Delta(content="x" * 2**16)] * 4096, Done("stop")]

    with send_raw(staged, "/api/chat"):
        wait_until(lambda: stage.begun, "the answer to begin")
        assert staged.http.get("/").status_code == 200
        wait_until(lambda: stage.ended, "the client to be dropped", 10)

    assert stage.played < 512  # no more than the sockets' buffers hold, of 256 MiB


def test_headers_that_never_end_are_dropped_by_time_or_size(staged, monkeypatch):
    with socket.create_connection(staged.address, timeout=10) as client:
        client.sendall(b"GET / HTTP/1.1\r\nx: " + b"y" * connection.MAX_HEAD_BYTES)
        assert b"headers are over the limit" in client.recv(1000)
    monkeypatch.setattr(connection, "PATIENCE_S", 0.05)
    with socket.create_connection(staged.address, timeout=10) as client:
        client.sendall(b"GET / HTTP/1.1\r\n")
        assert client.recv(1000) == b""


def test_body_over_the_limit_is_refused_unread_or_as_it_arrives(staged, monkeypatch):
    with socket.create_connection(staged.address, timeout=10) as client:
        client.sendall(
            b"POST /api/chat HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (body.MAX_BYTES + 1)
        )
        assert client.recv(1000).startswith(b"HTTP/1.1 413")
    monkeypatch.setattr(body, "MAX_BYTES", 1024)
    reply = staged.http.post("/api/chat", content=iter([b" " * 1000] * 2))
    assert (reply.status_code, "1 KiB" in reply.text) == (413, True)


def test_large_bodies_share_one_allowance_until_they_end_or_stall(staged, monkeypatch):
    monkeypatch.setattr(allowance, "LARGE_BYTES", 100)
    monkeypatch.setattr(allowance, "TOTAL_BYTES", 3000)
    monkeypatch.setattr(connection, "PATIENCE_S", 2)

    def status(size):
        return staged.http.post("/api/chat", content=b" " * size).status_code

    with socket.create_connection(staged.address, timeout=10) as client:
        client.sendall(b"POST /api/chat HTTP/1.1\r\nhost: localhost\r\ncontent-length: 5000\r\n\r\n" + b" " * 2990)
        status(50)  # a round trip, so that the stalled body is counted before the next large one
        wait_until(lambda: status(2000) == 503, "the allowance to fill")
        assert status(50) == 400
        assert client.recv(1000).startswith(b"HTTP/1.1 408")
        wait_until(lambda: status(2000) == 400, "the allowance to be given back")
    assert status(2000) == 400


def test_bug_tells_neither_the_client_nor_the_log_what_was_in_the_prompt(staged, stage, caplog):
    stage.steps = [KeyError("my " + "secret")]

    with caplog.at_level(logging.INFO, "pannier"):
        reply = staged.http.post("/api/chat", json=request_for(staged, "/api/chat"))

    assert reply.status_code == 500
    assert "KeyError" in caplog.text
    assert "my secret" not in caplog.text + reply.text


def test_error_that_quotes_a_file_hides_the_servers_folders(staged, stage):
    stage.steps = [RunnerError(f"failed to open {staged.backend.settings.models_dir}/blobs/sha256-0")]

    reply = staged.http.post("/api/chat", json=request_for(staged, "/api/chat"))

    assert reply.json() == {"error": "failed to open <models>/blobs/sha256-0"}


def test_allowed_page_can_read_replies_and_errors_and_another_is_refused(staged):
    page = {"origin": "http://localhost:5173"}
    asking = page | {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}

    preflight = staged.http.options("/v1/messages", headers=asking)
    missing = staged.http.get("/api/nothing", headers=page)
    foreign = staged.http.get("/api/tags", headers={"origin": "https://example.com"})

    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (204, "x-api-key")
    assert (missing.status_code, missing.headers["access-control-allow-origin"]) == (404, page["origin"])
    assert (foreign.status_code, foreign.headers.get("access-control-allow-origin")) == (403, None)
    assert staged.http.get("/api/tags", headers={"host": "example.com"}).status_code == 403


def test_server_passes_for_ollama_and_signs_as_pannier(staged):
    assert staged.http.get("/").text == "Ollama is running"
    assert staged.http.head("/").headers["server"].startswith("pannier/")
    assert staged.http.get("/api/version").json()["version"] == "0.40.10"
    wrong = staged.http.get("/api/chat")
    assert (wrong.status_code, wrong.headers["allow"]) == (405, "POST")


def test_client_whose_stream_outlasts_a_handover_gets_one_more_answer_on_its_connection(staged, stage):
    stage.steps = [Started(1), Delta(content="a"), WAIT, Done("stop")]
    with httpx.Client(base_url=staged.url, trust_env=False) as client:
        with client.stream("POST", "/api/chat", json=request_for(staged, "/api/chat")) as reply:
            place = reply.extensions["network_stream"].get_extra_info("client_addr")
            (held,) = [each for each in list(staged.connections) if each.client == place]
            held.retire(within=30)
            held.shutdown()
            stage.go_on.set()
            reply.read()

        assert client.get("/").headers["connection"] == "close"
