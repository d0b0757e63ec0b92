"""Loading, sharing and evicting, through the real server."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import tiny
from tests.support.server import Server, wait_until
from tests.support.streams import Stream, generate, loaded, runners

DOCUMENT = "".join(f"Line {n} of the document. " for n in range(20))
ENDLESS = {"length": 50_000, "shift": True, "options": {"num_ctx": 8192}}


@pytest.fixture(scope="module")
def two_places(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with Server(
        folder, OLLAMA_MAX_LOADED_MODELS=2, OLLAMA_NUM_PARALLEL=2, OLLAMA_MAX_QUEUE=3, PANNIER_RAM="400MiB"
    ) as server:
        for seed, name in enumerate("abc"):
            server.add(name, tiny.write("llama", folder, seed=seed))
        yield server


@pytest.fixture
def fleet(two_places):
    for name in loaded(two_places):
        unload(two_places, name)
    return two_places


def unload(server, name):
    server.http.post("/api/generate", json={"model": name, "keep_alive": 0}).raise_for_status()
    wait_until(lambda: name not in loaded(server), "the model to unload")


@pytest.mark.parametrize("arch", tiny.ARCHITECTURES)
def test_requests_that_arrive_together_share_a_prefix_that_outlives_the_runner(server, arch):
    model, document = server.model(f"tiny-{arch}"), f"Together. {DOCUMENT}"
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda n: generate(server, model, f"{document}{n} is asked.", 30).json(), range(4)))
    shared = [reply.get("prompt_cached_count", 0) >= len(document) for reply in replies]
    unload(server, model)

    # A model that cannot rewind learns where prompts part from the second one, if the first was already past it.
    assert sum(shared) >= (2 if arch in ("gemma3", "qwen35") else 3)
    assert generate(server, model, f"{document}Later.").json()["prompt_cached_count"] == len(document)


@pytest.mark.parametrize("arch", ["llama", "gemma3", "qwen35"])
def test_each_turn_of_a_long_conversation_reads_only_what_is_new(server, arch):
    model, messages, before = server.model(f"tiny-{arch}"), [{"role": "system", "content": DOCUMENT}], 0
    for turn in range(20):
        messages.append({"role": "user", "content": f"Result {turn}: " + "data " * 10})
        body = {"model": model, "messages": messages, "stream": False, "options": {"num_predict": 12}}
        reply = server.http.post("/api/chat", json=body).json()
        messages.append({"role": "assistant", "content": f"Rewritten {turn}"})

        assert reply.get("prompt_cached_count", 0) >= before - len("<assistant\n")
        before = reply["prompt_eval_count"]


def test_long_prompt_grows_the_pool_without_a_reload_or_a_break_in_other_answers(fleet):
    stream = Stream(fleet, "a", "Meanwhile", **ENDLESS)
    stream.wait_for(1)
    before = runners(fleet)
    reply = generate(fleet, "a", "word " * 1200).json()
    generate(fleet, "a", options={"num_ctx": 512})
    stream.wait_for(len(stream.text) + 1)
    stream.leave()

    assert reply["prompt_eval_count"] == 6000
    assert runners(fleet) == before


@pytest.mark.parametrize(("shift", "length"), [(False, 90), (True, 400)])
def test_multi_axis_model_generates_into_its_context_limit(server, shift, length):
    reply = generate(server, server.model("tiny-qwen2vl"), "0123456789", 400, {"num_ctx": 100}, shift=shift).json()

    assert (reply["done_reason"], reply["eval_count"]) == ("length", length)


def test_same_seed_gives_the_same_answer_and_another_seed_another(fleet):
    first, again, other = (
        generate(fleet, "a", options={"seed": seed}, length=30).json()["response"] for seed in (1, 1, 2)
    )

    assert first == again != other


def test_least_recently_used_idle_model_is_the_one_evicted(fleet):
    for name in "abac":
        generate(fleet, name).raise_for_status()

    assert set(loaded(fleet)) == {"a", "c"}
    assert len(runners(fleet)) == 2


def test_model_that_can_never_fit_is_refused_before_anything_is_evicted(fleet, tmp_path):
    fleet.add("wide", tiny.write("llama", tmp_path, layers=12, width=1024, feed_forward=2048))
    for name in "ab":
        generate(fleet, name)

    assert "does not fit" in generate(fleet, "wide").json()["error"]
    assert set(loaded(fleet)) == {"a", "b"}


def test_busy_models_drain_for_a_third_while_their_answers_flow(fleet):
    older = Stream(fleet, "a", "One", **ENDLESS)
    older.wait_for(1)
    other = Stream(fleet, "b", "Two", **ENDLESS)
    other.wait_for(1)
    third = Stream(fleet, "c", "Three", 5)
    wait_until(lambda: "to make room for c" in fleet.log().rpartition("Loaded b")[2], "the drain to begin")
    late = Stream(fleet, "a", "Four", 5)
    for stream in older, other:
        stream.wait_for(len(stream.text) + 200)

    assert third.chunks == late.chunks == []
    older.leave()
    assert third.last()["done"] and late.last()["done"]
    other.leave()


def test_queue_is_bounded_and_clients_that_leave_free_their_places(fleet):
    holders = [Stream(fleet, "a", f"Holder {n}", **ENDLESS) for n in range(2)]
    for holder in holders:
        holder.wait_for(1)
    queued = [Stream(fleet, "a", f"Queued {n}", 5) for n in range(3)]
    wait_until(lambda: 'requests{model="a:latest"} 5' in fleet.http.get("/metrics").text, "the queue to fill")

    assert generate(fleet, "a").status_code == 503
    for holder in holders:
        holder.leave()
    assert all(stream.last()["done"] for stream in queued)


def test_model_unloads_when_its_keep_alive_is_over(fleet):
    generate(fleet, "a", keep_alive=-1)
    generate(fleet, "b", keep_alive=0.3)
    wait_until(lambda: len(runners(fleet)) == 1, "the unload")

    assert set(loaded(fleet)) == {"a"}


def test_request_straight_after_a_keep_alive_of_zero_gets_the_default_again(fleet):
    generate(fleet, "a", DOCUMENT, keep_alive=0)
    generate(fleet, "a")

    assert set(loaded(fleet)) == {"a"}


def test_disk_tier_outlives_a_restart_and_is_off_by_default(tmp_path):
    def cached(**env):
        with Server(tmp_path, **env) as server:
            reply = generate(server, server.model("tiny-qwen35"), DOCUMENT).json()
            unload(server, "tiny-qwen35")
            return reply.get("prompt_cached_count", 0)

    assert cached() == 0 and not list(tmp_path.rglob("*.snapshot"))
    assert [cached(PANNIER_SNAPSHOT_DISK="50MiB") for _ in range(2)] == [0, len(DOCUMENT) - 1]


def test_server_process_stays_small_and_free_of_native_inference_code(fleet):
    generate(fleet, "a")
    process = psutil.Process(fleet.process.pid)

    assert process.memory_info().rss < 120 << 20
    assert not [region.path for region in process.memory_maps() if "libllama" in region.path or "ggml" in region.path]
