"""Faults in the middle of real answers, on real workers."""

import json
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support import tiny
from tests.support.logits import Direct
from tests.support.server import Server, wait_until
from tests.support.streams import Stream, generate, loaded, runners
from tests.support.workers import Worker

LENGTH = 300
GREEDY = {"temperature": 0, "num_ctx": 2048}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return tiny.write(
        "llama", tmp_path_factory.mktemp("recovery"), layers=4, width=256, feed_forward=1024, context=2048
    )


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack, tmp_path, weights):
    def serve(*workers, **env):
        addresses = ",".join(stack.enter_context(worker).address for worker in workers)
        server = stack.enter_context(Server(tmp_path, PANNIER_WORKERS=addresses, PANNIER_STALL_TIMEOUT=2, **env))
        server.add("m", weights)
        return server

    return serve


def running(server):
    streams = [Stream(server, "m", f"Stream {n}: ", LENGTH, GREEDY) for n in range(3)]
    for stream in streams:
        stream.wait_for(10)
    return streams


def devices(server):
    return [device["name"] for device in loaded(server)["m"]["plan"]["devices"] if device["layers"]]


def assert_whole(server, streams, weights):
    """Every character is the model's choice after those before it, so that none was lost or repeated at a seam."""
    assert [stream.last().get("done_reason") for stream in streams] == ["length"] * 3, server.log()
    for stream in streams:
        assert len(stream.text) == stream.last()["eval_count"] == LENGTH
    with Direct(weights) as direct:
        for stream in streams:
            direct.clear()
            logits = direct.read(list(stream.body["prompt"].encode()))
            for token in stream.text.encode():
                assert logits[token] > logits.max() - 0.1 * logits[32:127].std()
                logits = direct.read([token])


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_answers_go_on_when_the_runner_is_killed_or_stopped(serve, weights, fault):
    server = serve()
    streams = running(server)
    [runner] = runners(server)
    getattr(runner, fault)()
    wait_until(lambda: not runner.is_running(), "the runner to be reaped")

    assert "m" not in loaded(server) or runners(server)
    assert_whole(server, streams, weights)
    assert "m" in loaded(server)
    assert "pannier_recoveries_total{" in server.http.get("/metrics").text


def test_answers_move_to_another_worker_when_theirs_is_killed(serve, weights):
    workers = Worker("200MiB"), Worker("150MiB")
    server = serve(*workers)
    streams = running(server)
    [before] = devices(server)
    next(worker for worker in workers if worker.address in before).process.kill()

    assert_whole(server, streams, weights)
    [after] = devices(server)
    assert after not in (before, "CPU")


def test_answers_go_on_when_a_workers_memory_is_taken_away(serve, weights):
    worker = Worker("200MiB")
    server = serve(worker)
    streams = running(server)
    worker.limit(1)
    # What is allocated already stays, so the loss shows when the worker next needs memory: for a new, large batch.
    assert generate(server, "m", "x" * 1500).json()["done"]

    assert_whole(server, streams, weights)
    assert devices(server) == ["CPU"]


def test_with_nowhere_left_to_run_each_answer_ends_with_the_numbers(serve):
    worker = Worker("200MiB")
    server = serve(worker, PANNIER_RAM="144MiB")
    streams = running(server)
    worker.process.kill()

    for stream in streams:
        assert "does not fit" in stream.last()["error"] and "MiB" in stream.last()["error"]
    assert loaded(server) == {}


def test_device_with_less_than_it_reports_is_planned_again(serve):
    server = serve(Worker("200MiB", really="24MiB"))

    assert generate(server, "m").json()["eval_count"] == 8
    assert "which is charged to 127.0.0.1" in server.log()


def test_prompt_too_long_for_the_device_has_the_model_placed_again_under_a_running_answer(serve, tmp_path):
    server = serve(Worker("24MiB"))
    server.add("m", tiny.write("llama", tmp_path, context=32768))
    stream = Stream(server, "m", "Meanwhile", 30_000)
    stream.wait_for(1)
    length = loaded(server)["m"]["plan"]["context"] + 100

    assert generate(server, "m", "x" * length).json()["prompt_eval_count"] == length
    assert "Placing m:latest again" in server.log()
    stream.wait_for(len(stream.text) + 1)
    stream.leave()


def test_requests_that_outgrow_what_a_pinned_model_leaves_end_alone_and_with_the_numbers(serve, tmp_path, weights):
    (tmp_path / "models.toml").write_text("[m]\npinned = true\n")
    server = serve(PANNIER_RAM="324MiB", PANNIER_MODEL_SETTINGS=tmp_path / "models.toml")
    server.add("long", tiny.write("llama", tmp_path, context=32768))
    generate(server, "long").raise_for_status()
    generate(server, "m").raise_for_status()
    refused = generate(server, "long", "x" * 20_000)

    assert refused.status_code == 507 and "20000 tokens" in refused.json()["error"]
    assert generate(server, "long").json()["done"]
    assert set(loaded(server)) == {"m", "long"}


def test_embedding_model_is_rehearsed_and_runs_on_a_worker(serve):
    server = serve(Worker("200MiB"))
    reply = server.http.post("/api/embed", json={"model": server.model("minilm"), "input": ["One", "Two"]})

    assert len(reply.json()["embeddings"]) == 2
    assert loaded(server)["minilm"]["size_vram"]


def test_small_embedder_runs_on_the_host_beside_a_busy_model_on_the_only_worker(serve):
    server = serve(Worker("200MiB"))
    embedder, stream = server.model("minilm"), Stream(server, "m", "Meanwhile", 20_000, shift=True)
    stream.wait_for(1)
    server.http.post("/api/embed", json={"model": embedder, "input": "One"}).raise_for_status()

    assert {name: bool(row["size_vram"]) for name, row in loaded(server).items()} == {"m": True, "minilm": False}
    assert "Evicting" not in server.log()
    stream.leave()


def test_load_is_planned_again_without_a_worker_that_goes_silent_in_the_middle_of_it(serve):
    worker = Worker("200MiB")
    server, process = serve(worker), psutil.Process(worker.process.pid)
    stream = Stream(server, "m", "Hello", 8)
    wait_until(lambda: _runner_is_connected(server), "the load to reach the worker")
    process.suspend()

    assert stream.last()["eval_count"] == 8
    assert devices(server) == ["CPU"] and server.log().count("Loaded m") == 1
    assert f"made no progress and was killed, which is charged to {worker.address}" in server.log()


def test_request_that_gets_a_few_tokens_from_each_runner_before_it_dies_fails_alone(serve, tmp_path):
    server = serve(PANNIER_THREADS=1)
    server.add("slow", tiny.write("llama", tmp_path, width=768, feed_forward=4096))
    stream = Stream(server, "slow", "Poison", 5000)
    for _ in range(12):
        wait_until(lambda seen=len(stream.text): len(stream.text) > seen or not stream.is_alive(), "a token")  # noqa: B008
        if row := loaded(server).get("slow"):
            (runner := psutil.Process(row["pid"])).kill()
            wait_until(lambda runner=runner: not runner.is_running(), "the runner to be reaped")

    assert "also when it ran alone" in stream.last()["error"]
    assert generate(server, "slow").json()["done"]


def test_server_that_was_paused_keeps_its_healthy_runner(serve, weights):
    server = serve(PANNIER_THREADS=1)
    streams = running(server)
    [runner], own = runners(server), psutil.Process(server.process.pid)
    for process in runner, own:
        process.suspend()
    time.sleep(3)  # longer than the stall timeout
    own.resume()
    server.http.get("/api/ps")
    runner.resume()

    assert_whole(server, streams, weights)
    assert runners(server) == [runner]


def test_answer_fits_its_schema_across_a_crash(serve):
    server = serve()
    schema = {"type": "array", "items": {"enum": ["yes", "no"]}, "minItems": 80, "maxItems": 80}
    stream = Stream(server, "m", "List: ", 2000, format=schema)
    stream.wait_for(10)
    runners(server)[0].kill()

    assert stream.last()["done_reason"] == "stop"
    assert len(json.loads(stream.text)) == 80
    assert "died" in server.log()


def test_killing_the_server_leaves_no_runner(serve):
    server = serve()
    stream = Stream(server, "m", "x" * 100, 1900)
    stream.wait_for(1)
    children = psutil.Process(server.process.pid).children(recursive=True)
    stream.leaving = True
    server.process.kill()

    assert children
    wait_until(lambda: all(_gone(child) for child in children), "the runners to exit", 10)


def _runner_is_connected(server):
    with suppress(psutil.Error):  # a dry run may end at any moment
        children = psutil.Process(server.process.pid).children()
        return any("pannier.engine.programs.runner" in each.cmdline() and each.net_connections() for each in children)
    return False


def _gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
