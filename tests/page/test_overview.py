"""The overview at the moments when an operator would open it."""

import json
import re
import socket
from contextlib import ExitStack

import psutil
import pytest

from tests.support import tiny
from tests.support.server import Server, free_port, wait_until
from tests.support.streams import Stream, generate, loaded
from tests.support.workers import Worker

ENDLESS = 100_000
LONG = "hf.co/a-publisher-with-a-long-name/A-Model-With-A-Very-Long-Name-8B-Instruct-2507-GGUF:"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One slot, so that requests queue."""
    folder = tmp_path_factory.mktemp("overview")
    with Server(folder, OLLAMA_NUM_PARALLEL=1, PANNIER_THREADS=1) as server:
        server.add("m", tiny.write("llama", folder, context=2**17))
        yield server


def asking(server, route, body):
    """A request that stays open, and unread, until its connection is closed."""
    client, data = socket.create_connection(("127.0.0.1", server.port)), json.dumps(body).encode()
    client.sendall(f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
    return client


def stages(server):
    return [each["stage"] for each in server.http.get("/ui/state").json()["requests"]]


def states(page):
    return page.each("#requests .tag")


def test_fresh_server_shows_every_device_and_what_to_do_and_then_why_requests_fail(page, tmp_path):
    absent = f"127.0.0.1:{free_port()}"
    with (
        Worker("64MiB") as worker,
        Server(tmp_path, PANNIER_WORKERS=f"{worker.address},{absent}", PANNIER_RAM="32MiB") as server,
    ):
        page.open(f"{server.url}/ui")
        page.wait_for("#memory", "32 MiB free of 32 MiB")
        page.wait_for("#next", "Get a model")
        present, unreachable, _ = page.each(".device")
        assert worker.address in present and "free of 64 MiB" in present
        assert absent in unreachable and "cannot be reached" in unreachable

        for seed, name in enumerate(["large", "damaged"]):
            server.add(name, weights := tiny.write("llama", tmp_path, seed=seed))
        (tmp_path / "models/blobs" / server.upload(weights).replace(":", "-")).unlink()
        statuses = [generate(server, name).status_code for name in ("large", "damaged", "damaged", "secret words")]

        assert statuses == [507, 500, 500, 400]
        page.wait_for("#events", "2 times")
        damaged, large = page.each("#events li")
        assert "is damaged" in damaged and "failed with 507" in large and "32 MiB" in large
        assert re.match(r"\d+ \w+ \d{4}, \d\d:\d\d:\d\d", large) and "`" not in large + damaged
        assert str(tmp_path) not in page.text("body")


def test_queued_requests_are_told_from_the_one_that_runs_and_none_vanishes(page, host):
    page.open(f"{host.url}/ui")
    with ExitStack() as stack:
        first = Stream(host, "m", "private words", ENDLESS)
        stack.callback(first.leave)
        first.wait_for(1)
        for _ in range(62):
            stack.enter_context(asking(host, "/api/generate", {"model": "m", "prompt": "x"}))

        page.wait_for("#requests", "13 more")
        wait_until(lambda: states(page) == ["Answering"] + ["Queued"] * 49, "true states")
        wait_until(lambda: page.text("#rate") not in ("–", "0"), "throughput to show")
        assert "private words" not in page.text("body")


def test_long_prompt_and_long_embedding_show_as_running(host):
    texts = ["word " * 200] * 2000
    for route, body, stage in [
        ("/api/generate", {"model": "m", "prompt": "x" * 8000, "raw": True}, "prefill"),
        ("/api/embed", {"model": host.model("minilm"), "input": texts, "keep_alive": 0}, "embedding"),
    ]:
        wait_until(lambda: not stages(host), "the server to be idle")
        with asking(host, route, body):
            wait_until(lambda stage=stage: stages(host) == [stage], stage)


def test_answer_that_goes_on_is_told_from_one_that_fails(page, host):
    def kill():
        runner = psutil.Process(loaded(host)["m"]["pid"])
        runner.kill()
        wait_until(lambda: not runner.is_running(), "the runner to be reaped")

    page.open(f"{host.url}/ui")
    survivor = Stream(host, "m", "Hello", ENDLESS)
    survivor.wait_for(1)
    kill()
    survivor.wait_for(len(survivor.text) + 200)
    survivor.leave()
    page.wait_for("#interrupted", "1 went on 0 failed")

    victim = Stream(host, "m", "y" * 16_000, 1)
    for _ in range(4):
        wait_until(lambda: "m" in loaded(host) and stages(host) == ["prefill"], "the next runner to take the request")
        kill()
    assert "error" in victim.last()

    page.wait_for("#interrupted", "1 went on 1 failed")
    assert "went on with a new runner" in page.text("#events") and "4 times on this request" in page.text("#events")
    counted = re.findall(r'interrupted_requests_total\{outcome="(\w+)"\} (\d)', host.http.get("/metrics").text)
    assert dict(counted) == {"resumed": "1", "failed": "1"}


def test_stopped_server_is_reported_and_leaves_a_gap_while_a_selection_survives(page, host):
    generate(host, "m")
    page.open(f"{host.url}/ui")
    wait_until(lambda: page.each("#throughput polyline"), "the graph")
    selected = page.evaluate(
        "getSelection().selectAllChildren(document.querySelector('#events li p')), `${getSelection()}`"
    )
    process = psutil.Process(host.process.pid)
    process.suspend()
    try:
        page.wait_for("#link", "No answer", timeout_s=15)
        assert float(page.each("main", "getComputedStyle(each).opacity")[0]) < 1
    finally:
        process.resume()
    generate(host, "m", keep_alive=0)

    wait_until(lambda: len(page.each("#throughput polyline")) == 2, "a second stretch of the graph")
    page.wait_for("#events li:first-child", "Unloaded")
    assert page.text("#link") == "Live"
    assert page.evaluate("`${getSelection()}`") == selected != ""
    assert page.text("[aria-live], [role=status], [role=alert]") == ""


def test_each_node_of_a_cluster_shows_its_own_devices_or_its_problem(page, host):
    [node] = host.http.get("/ui/state").json()["nodes"]
    nodes = [node | {"name": "first"}, {"name": "second", "devices": [], "models": [], "problem": "it is lost"}]
    page.open(f"{host.url}/ui")

    first, second = page.evaluate(
        f"""Promise.all([import("./ui/page/dom.js"), import("./ui/page/memory.js")]).then(([dom, view]) => {{
            const box = document.createElement("div");
            dom.render(box, view.memory({json.dumps(nodes)}));
            return [...box.querySelectorAll(".node")].map((each) => each.textContent);
        }})"""
    )

    assert first.startswith("firstCPU") and "free of" in first and second == "secondIt is lost."


def test_long_names_and_every_figure_are_on_a_phones_screen(page, host):
    for seed, tag in enumerate(["Q4_K_M", "Q8_0"], 1):
        generate(host, host.add(LONG + tag, tiny.write("llama", host.folder, seed=seed)), keep_alive="24h")
    page.resize(390, 844)
    page.open(f"{host.url}/ui")
    page.wait_for("#memory", "Unloads in 1 day")
    colours = page.each("#memory td .swatch", "getComputedStyle(each).backgroundColor")
    assert len(set(colours)) == len(colours) >= 2

    for view in ("Overview", "Chat", "Models"):
        page.click(view)
        page.wait_for(f"main.{view.lower()}-view", LONG + "Q4_K_M")
        assert set(page.each("#app *", "each.getBoundingClientRect().right <= 390")) == {True}
        assert set(page.each(".name, td, select", "each.scrollWidth <= each.clientWidth")) == {True}
