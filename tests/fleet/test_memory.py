"""What the fleet does when memory is short, through the real server."""

import base64
import io
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import PIL.Image
import psutil
import pytest

from pannier.planner.plan import MIB
from tests.support import tiny
from tests.support.server import Server, wait_until
from tests.support.streams import Stream, generate, loaded, runners

WIDE = {"layers": 32, "width": 128, "feed_forward": 64, "context": 32768}  # 8 KiB of KV cache a token
SLOW = {"layers": 4, "width": 256, "feed_forward": 1024, "context": 8192}


class Peak(threading.Thread):
    """The most that `measure` gives while the block runs."""

    def __init__(self, measure):
        super().__init__(daemon=True)
        self.measure, self.bytes, self.over = measure, 0, threading.Event()

    def run(self):
        while not self.over.wait(0.002):
            with suppress(psutil.Error):
                self.bytes = max(self.bytes, self.measure())

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.over.set()
        self.join()


def metric(server, name):
    return float(re.search(rf"^pannier_{name} (.*)", server.http.get("/metrics").text, re.MULTILINE)[1])


@pytest.mark.parametrize("snapshots", ["1GiB", "0"], ids=["saved", "snapshots off"])
def test_models_with_prefills_longer_than_a_turn_both_finish(tmp_path, snapshots):
    env = {"OLLAMA_MAX_LOADED_MODELS": 1, "PANNIER_EVICTION_WAIT": "100ms", "PANNIER_SNAPSHOT_MEMORY": snapshots}
    with Server(tmp_path, PANNIER_THREADS=1, **env) as server, ThreadPoolExecutor(2) as pool:
        for seed, name in enumerate("ab"):
            server.add(name, tiny.write("llama", tmp_path, seed=seed, **SLOW))
        replies = list(pool.map(lambda name: generate(server, name, "word " * 800).json(), "ab"))

        assert [reply["eval_count"] for reply in replies] == [8, 8]
        assert server.log().count("once its requests have finished") >= 2
        assert any(reply.get("prompt_cached_count") for reply in replies) == (snapshots != "0")


def test_growing_answer_takes_the_memory_of_an_idle_model_and_past_all_memory_ends_with_the_numbers(tmp_path):
    with Server(tmp_path, PANNIER_THREADS=1, PANNIER_RAM="300MiB") as server:
        server.add("idle", tiny.write("llama", tmp_path))
        server.add("m", tiny.write("llama", tmp_path, **WIDE))
        for name in "idle", "m":
            generate(server, name).raise_for_status()
        assert set(loaded(server)) == {"idle", "m"}

        beside_it = loaded(server)["m"]["plan"]["context"]
        assert generate(server, "m", "x" * (beside_it + 500), 100).json()["eval_count"] == 100
        assert set(loaded(server)) == {"m"}

    with Server(tmp_path, PANNIER_THREADS=1, PANNIER_RAM="156MiB") as server:
        generate(server, "m").raise_for_status()
        context = loaded(server)["m"]["context_length"]
        stream = Stream(server, "m", "x" * (context - 20), 1000)

        assert re.search(
            rf"have {context + 1} tokens, but there is memory for {context} .* MiB", stream.last()["error"]
        )
        assert len(stream.text) == 21
        assert generate(server, "m", "x" * 20, 100, {"num_ctx": 50}).json()["done_reason"] == "length"


def test_pool_grows_in_place_only_if_the_copy_of_its_cache_fits_too(tmp_path):
    with Server(tmp_path, PANNIER_THREADS=1, PANNIER_RAM="1GiB") as server:
        server.add("m", tiny.write("llama", tmp_path, **WIDE))
        generate(server, "m", "x" * 1500).raise_for_status()
        [plan] = loaded(server)["m"]["plan"]["devices"]
        assert "Placing" not in server.log() and plan["cache"] == 16 * MIB
    # Enough for that plan, less its workspace, but not for the 4 MiB of the pool before it as well.
    needed = plan["weights"] + plan["cache"] + plan["compute"] + 129 * MIB
    with Server(tmp_path, PANNIER_THREADS=1, PANNIER_RAM=needed + 2 * MIB) as server:
        assert generate(server, "m", "x" * 1500).json()["done"]
        assert "Placing m:latest again" in server.log()


@pytest.mark.parametrize(
    "env", [{}, {"PANNIER_SNAPSHOT_MEMORY": 0, "PANNIER_SNAPSHOT_DISK": "1GiB"}], ids=["RAM", "disk"]
)
def test_evicted_prefixes_do_not_pass_through_the_servers_pipes_or_its_memory(tmp_path, env):
    with Server(tmp_path, PANNIER_THREADS=1, OLLAMA_NUM_PARALLEL=1, **env) as server:
        server.add("m", tiny.write("llama", tmp_path, **WIDE))
        generate(server, "m", "warm " * 90).raise_for_status()
        process = psutil.Process(server.process.pid)
        read, rss = process.io_counters().read_chars, process.memory_info().rss
        for letter in "abcdef":
            generate(server, "m", letter * 450).raise_for_status()

        assert generate(server, "m", "a" * 450).json()["prompt_cached_count"] == 449
        assert env or metric(server, "snapshot_bytes") > 20 * MIB
        assert process.io_counters().read_chars - read < (6 if env else 1) * MIB  # a file's checksum is checked
        wait_until(lambda: process.memory_info().rss - rss < 10 * MIB, "the server to hold no copy", 5)


def test_choices_share_one_decoding_of_their_images(tmp_path):
    def picture(shade):
        PIL.Image.new("L", (2000, 1500), shade).save(file := io.BytesIO(), "PNG")
        return {"type": "image_url", "image_url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}

    content = [*map(picture, range(10)), {"type": "text", "text": "Which?"}]
    body = {"model": "tiny-gemma3", "messages": [{"role": "user", "content": content}], "n": 16, "max_tokens": 1}
    with Server(tmp_path) as server:
        generate(server, server.model("tiny-gemma3")).raise_for_status()
        both = psutil.Process(server.process.pid), *runners(server)
        before = sum(process.memory_info().rss for process in both)
        with Peak(lambda: sum(process.memory_info().rss for process in both)) as peak:
            reply = server.http.post("/v1/chat/completions", json=body).json()

    assert len(reply["choices"]) == 16
    assert peak.bytes - before < 5 * (10 * 9_000_000)  # sixteen copies would be in each process
