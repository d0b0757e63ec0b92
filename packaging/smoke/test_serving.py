"""Batching, recovery, snapshots, and the end of the server's children."""

import base64
import io
import json
import socket
import struct
import sys
from contextlib import suppress

import httpx
import psutil
import pytest
from PIL import Image

from tests.support.server import Server, wait_until
from tests.support.streams import Stream, generate, loaded

WINDOWS = sys.platform == "win32"
LENGTH = 400
GREEDY = {"temperature": 0}
DOCUMENT = "The quick brown fox jumps over the lazy dog. " * 30


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def running(server, count=3):
    streams = [Stream(server, "m", f"Stream {n}: ", LENGTH, GREEDY) for n in range(count)]
    for stream in streams:
        stream.wait_for(10)
    assert not any(stream.chunks[-1]["done"] for stream in streams), "they did not run together"
    return streams


def assert_whole(server, streams):
    """Rounding in a batch may change a later choice, so only the start is compared with the answer given alone."""
    for stream in streams:
        assert stream.last().get("eval_count") == len(stream.text) == LENGTH, server.log()
        assert stream.text.startswith(generate(server, "m", stream.body["prompt"], 4, GREEDY).json()["response"])


def test_requests_share_a_batch(server):
    assert_whole(server, running(server, 4))


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_answers_go_on_when_the_runner_is_killed_or_stalls(server, fault):
    streams = running(server)
    runner = psutil.Process(loaded(server)["m"]["pid"])

    getattr(runner, fault)()

    assert_whole(server, streams)
    assert has_ended(runner) and "pannier_recoveries_total{" in server.http.get("/metrics").text


def unload(server):
    server.http.post("/api/generate", json={"model": "m", "keep_alive": 0}).raise_for_status()
    wait_until(lambda: not loaded(server), "the model to unload")


def read_document(server):
    """The answer, and how many of the prompt's tokens came from the cache."""
    body = {"model": "m", "prompt": DOCUMENT, "max_tokens": 8, "temperature": 0}
    reply = server.http.post("/v1/completions", json=body).raise_for_status().json()
    return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_prompt_is_not_read_again_after_an_unload(server):
    answer, cached_at_first = read_document(server)
    unload(server)

    again, cached = read_document(server)

    assert again == answer and cached_at_first == 0 and cached > 0.9 * len(DOCUMENT)


def test_snapshot_on_disk_outlives_the_server(folder, weights):
    with Server(folder, PANNIER_SNAPSHOT_DISK="100MiB") as server:
        server.add("m", weights)
        answer, _ = read_document(server)
        unload(server)
        snapshots = folder / "cache/snapshots"
        wait_until(lambda: any(path.stat().st_size > 1 << 20 for path in snapshots.glob("*")), "the snapshot's file")

    with Server(folder, PANNIER_SNAPSHOT_DISK="100MiB") as server:
        again, cached = read_document(server)

    assert again == answer and cached > 0.9 * len(DOCUMENT)


def test_answer_follows_a_schema(server):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}

    assert "ok" in json.loads(generate(server, "m", length=200, format=schema).json()["response"])


def test_image_reaches_the_model(server):
    Image.new("RGB", (64, 64), "red").save(picture := io.BytesIO(), "PNG")
    body = {"model": server.model("tiny-gemma3"), "prompt": "Hello", "stream": False, "options": {"num_predict": 2}}

    plain, seeing = (
        server.http.post("/api/generate", json=body | {"images": images}).raise_for_status().json()
        for images in ([], [base64.b64encode(picture.getvalue()).decode()])
    )

    assert seeing["prompt_eval_count"] > plain["prompt_eval_count"] + 4


def test_port_stays_open_after_clients_that_leave_at_once(server):
    for _ in range(200):
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("hh" if WINDOWS else "ii", 1, 0))

    httpx.get(server.url, trust_env=False).raise_for_status()


def test_no_child_outlives_a_killed_server(server, registry):
    registry.faults = ["stall"]
    pull = {"model": registry.add("library/slow:latest", model=bytes(10_000)), "insecure": True}
    pulling = server.http.send(server.http.build_request("POST", "/api/pull", json=pull), stream=True)
    assert registry.stalled.wait(60)
    running(server)
    everyone = [psutil.Process(server.process.pid), *psutil.Process(server.process.pid).children(recursive=True)]

    psutil.Process(loaded(server)["m"]["pid"]).parent().kill()

    wait_until(lambda: all(map(has_ended, everyone)), "the children to end", 10)
    pulling.close()
