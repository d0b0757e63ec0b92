"""What one client does, to the store or to the server, does not fail another."""

import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.support import tiny
from tests.support.server import Server, wait_until
from tests.support.streams import Stream, generate, loaded, runners


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neighbours")
    (folder / "models.toml").write_text('[pinned]\npinned = true\nparallel = 3\ncache_type = "f32"\n')
    with Server(folder, PANNIER_MODEL_SETTINGS=folder / "models.toml", PANNIER_THREADS=1) as server:
        server.add("m", tiny.write("llama", folder))
        yield server


def unload(server, name):
    return server.http.post("/api/generate", json={"model": name, "keep_alive": 0})


@pytest.mark.parametrize("act", ["delete", "create"])
def test_answer_outlives_its_models_removal_through_growth_and_a_crash(shared, tmp_path, act):
    weights = tiny.write("llama", tmp_path, seed=len(act) + ord(act[0]), context=4096, width=256)
    blob = shared.folder / "models" / "blobs" / shared.upload(weights).replace(":", "-")
    stream = Stream(shared, shared.add(act, weights), "Once", 1300)
    stream.wait_for(1)
    runner = psutil.Process(loaded(shared)[act]["pid"])
    runner.suspend()
    if act == "delete":
        shared.http.request("DELETE", "/api/delete", json={"model": act}).raise_for_status()
    else:
        shared.add(act, tiny.write("llama", tmp_path, seed=99))
    assert not blob.exists() and len(stream.text) < 1000
    runner.kill()

    assert stream.last().get("eval_count") == 1300, stream.last()
    assert "to 2048 tokens" in shared.log().rpartition(f"Loaded {act}")[2]


def test_requests_that_alternate_options_and_unloads_during_a_load_are_all_answered_with_few_loads(shared, tmp_path):
    shared.add("restless", tiny.write("llama", tmp_path, seed=3))

    def ask(number):
        if number % 5 == 4:
            return unload(shared, "restless").status_code
        options = [{"num_batch": 64}, {"num_batch": 128, "num_thread": 1}, {"num_thread": 2}][number % 3]
        return generate(shared, "restless", options=options).status_code

    with ThreadPoolExecutor(36) as pool:
        assert set(pool.map(ask, range(36))) == {200}
    assert shared.log().count("Loaded restless") <= 5


def test_pinned_models_settings_hold_whichever_of_its_names_is_loaded_first(shared, tmp_path):
    shared.add("pinned", tiny.write("llama", tmp_path, seed=4))
    shared.http.post("/api/copy", json={"source": "pinned", "destination": "copy"}).raise_for_status()
    found = []
    for names in ("copy",), ("copy", "pinned"), ("pinned", "copy"):
        for name in names:
            generate(shared, name).raise_for_status()
        row = loaded(shared)[name]
        found.append((row["expires_at"] > "2200", row["plan"]["devices"][0]["cache"]))
        unload(shared, name)
    cache = found[0][1]

    assert found == [(False, cache), (True, 2 * cache), (True, 2 * cache)]


def test_huge_prompts_are_refused_without_holding_up_others_or_killing_the_runner(shared):
    generate(shared, "m").raise_for_status()
    pid, text = loaded(shared)["m"]["pid"], "word " * 400_000
    before = psutil.Process(pid).cpu_times().user
    choices = shared.http.post("/v1/completions", json={"model": "m", "prompt": text, "n": 64})
    tokenized = shared.http.post("/api/tokenize", json={"model": "m", "content": text * 5})

    assert (choices.status_code, tokenized.status_code) == (400, 400)
    assert "more than" in choices.text and "limit is 2000000" in tokenized.text
    assert generate(shared, "m").json()["done"] and loaded(shared)["m"]["pid"] == pid
    assert psutil.Process(pid).cpu_times().user - before < 5


def test_other_clients_one_token_is_neither_refused_nor_kept_waiting_for_a_crowd(tmp_path):
    with Server(tmp_path, OLLAMA_NUM_PARALLEL=2, OLLAMA_MAX_QUEUE=10) as server:
        server.add("m", tiny.write("llama", tmp_path))
        generate(server, "m").raise_for_status()
        crowd = [Stream(server, "m", f"Crowd {n}", 50_000, shift=True) for n in range(12)]
        wait_until(lambda: "pannier_queued_requests 10" in server.http.get("/metrics").text, "a full queue")
        body = {"model": "m", "prompt": "Me", "stream": False, "options": {"num_predict": 1}}
        with httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.2"), timeout=60) as other:
            assert server.http.post("/api/generate", json=body).status_code == 503
            assert other.post(f"{server.url}/api/generate", json=body).json()["eval_count"] == 1
        assert not any(chunk.get("done") for stream in crowd for chunk in stream.chunks)
        server.process.kill()


def test_a_thousand_idle_connections_do_not_use_up_the_usual_limit_of_descriptors(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        server = stack.enter_context(Server(tmp_path))
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, hard))
        server.add("m", tiny.write("llama", tmp_path))
        for _ in range(1100):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        wait_until(lambda: psutil.Process(server.process.pid).num_fds() > 1100, "all to be accepted", 10)

        assert [model["name"] for model in server.http.get("/api/tags").json()["models"]] == ["m:latest"]
        assert generate(server, "m").json()["done"] and runners(server)
