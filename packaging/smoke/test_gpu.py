"""The first GPU that the engine finds, against the CPU. Run with `-s` to see the figures."""

import base64
import io

import psutil
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from pannier.fleet.placing import Placer
from pannier.planner.plan import MIB
from pannier.settings import Settings
from tests.support import tiny
from tests.support.server import Server
from tests.support.streams import Stream, generate, loaded

BUFFERS = ("weights", "cache", "compute")
PROMPT = "The quick brown fox jumps over the lazy dog. " * 3
LARGEST_DIFFERENCE = 0.05  # in a log-probability; the GPU rounds differently


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not any(device.kind == "gpu" and device.free_bytes for device in Placer(Settings.from_env()).probe()):
        pytest.skip("the engine finds no GPU to use")
    # With snapshots, the GPU would be handed the prompt that the CPU has computed.
    env = {"PANNIER_SNAPSHOT_MEMORY": 0, "OLLAMA_MAX_LOADED_MODELS": 1, "OLLAMA_NUM_PARALLEL": 4}
    with Server(tmp_path_factory.mktemp("gpu"), **env) as running:
        yield running


def next_token(server, model, num_gpu, **fields):
    """The log-probabilities of the twenty likeliest tokens."""
    options = {"num_gpu": num_gpu, "temperature": 0}
    reply = generate(server, model, PROMPT, 1, options, logprobs=True, top_logprobs=20, **fields)
    assert reply.is_success, reply.text + server.log()
    assert reply.json()["prompt_cached_count"] == 0
    return {each["token"]: each["logprob"] for each in reply.json()["logprobs"][0]["top_logprobs"]}


def difference(found, expected):
    common = found.keys() & expected.keys()
    assert len(common) > 15
    return max(abs(found[token] - expected[token]) for token in common)


def allocated(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    (used,) = (family for family in families if family.name == "pannier_memory_used_bytes")
    return {sample.labels["device"]: sample.value for sample in used.samples}


@pytest.mark.parametrize(("arch", "layers"), [*((arch, 5) for arch in tiny.ARCHITECTURES), ("llama", 3)])
def test_gpu_agrees_with_the_cpu_and_with_its_plan(server, arch, layers):
    model = server.add(arch, tiny.write(arch, server.folder, context=1024))
    on_cpu, on_gpu = next_token(server, model, 0), next_token(server, model, layers)

    shares, used = loaded(server)[model]["plan"]["devices"], allocated(server)
    errors = {share["name"]: used[share["name"]] - sum(share[buffer] for buffer in BUFFERS) for share in shares}
    print(f"\n{arch}: log-probabilities differ by {difference(on_gpu, on_cpu):.4f}; bytes beyond the plan: {errors}")
    assert shares[0]["layers"] == layers and len(shares) == 2
    assert difference(on_gpu, on_cpu) < LARGEST_DIFFERENCE and max(map(abs, errors.values())) < MIB


def test_image_on_the_gpu_agrees_with_the_cpu(server):
    Image.new("RGB", (64, 64), "red").save(picture := io.BytesIO(), "PNG")
    model, fields = (
        server.model("tiny-gemma3"),
        {"images": [base64.b64encode(picture.getvalue()).decode()], "raw": False},
    )

    on_cpu, on_gpu = (next_token(server, model, layers, **fields) for layers in (0, 5))

    assert loaded(server)[model]["plan"]["devices"][0]["projector"]
    assert difference(on_gpu, on_cpu) < LARGEST_DIFFERENCE


def test_batched_answers_on_the_gpu_go_on_when_the_runner_is_killed(server):
    model = server.add("batched", tiny.write("llama", server.folder, context=1024, seed=1))
    streams = [Stream(server, model, f"Stream {n}: ", 200) for n in range(3)]
    for stream in streams:
        stream.wait_for(5)

    psutil.Process(loaded(server)[model]["pid"]).kill()

    assert [stream.last().get("eval_count") for stream in streams] == [200] * 3
    assert loaded(server)[model]["plan"]["devices"][0]["layers"] == 5
    assert "pannier_recoveries_total{" in server.http.get("/metrics").text
