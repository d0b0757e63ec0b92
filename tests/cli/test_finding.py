"""Finding a model: on the stand-in hub, among the stored ones, and on disk."""

import json
import re

import pytest

from pannier.cli import model_names
from tests.support import scripted, tiny
from tests.support.command import pannier
from tests.support.registry import Hub
from tests.support.server import scratch_environment

STORED = ["hf.co/HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", "qwen3:8b", "llama3.2:latest", "me/coder:latest"]


@pytest.fixture
def hub(tmp_path):
    with Hub() as running:
        running.env = scratch_environment(tmp_path, HF_ENDPOINT=running.url)
        yield running


def test_search_lists_the_hubs_answer_as_plain_text(hub):
    hub.found = [
        {"id": "a/Coder-GGUF", "downloads": 12345, "likes": 7, "lastModified": "2020-01-01T00:00:00.000Z"},
        {"id": "b/\x1b[2Jcoder", "gated": "manual"},
    ]

    _, first, second = pannier(hub.env, "search", "qwen", "c++").stdout.splitlines()

    asked = hub.seen[0].query
    assert (asked["search"], asked["filter"], asked["sort"]) == ("qwen c++", "gguf", "downloads")
    assert re.fullmatch(r"hf.co/a/Coder-GGUF +12,345 +7 +\d+ years ago", first)
    assert second.startswith(r"hf.co/b/\x1b[2Jcoder") and second.endswith("gated")


def test_search_asks_only_a_hub_that_is_allowed(hub):
    said = pannier(hub.env | {"PANNIER_ALLOWED_REGISTRIES": "example.com"}, "search", "a", status=1).stderr

    assert "may not contact hf.co" in said and not hub.seen


def test_every_quantization_is_planned_from_its_header_and_one_is_recommended(hub, tmp_path):
    sizes = {"layers": 4, "width": 512, "feed_forward": 1024}
    files = {f"m-{kind}.gguf": tiny.write("llama", tmp_path, tensor_type=kind, **sizes) for kind in ("Q8_0", "Q4_0")}
    name = hub.add("u/m", {name: path.read_bytes() for name, path in files.items()} | {"m-Q2_K.gguf": b"damaged"})

    done = pannier(hub.env, "plan", name, "--all", "--devices", "4GiB")

    rows = [re.split(" {4,}", line) for line in done.stdout.splitlines()[1:3]]
    assert [(tag, place, context) for tag, _, place, context in rows] == [
        ("Q4_0", "GPU0", "8,192"),
        ("Q8_0", "GPU0", "8,192"),
    ]
    assert float(rows[1][1].removesuffix(" MiB")) == pytest.approx(files["m-Q8_0.gguf"].stat().st_size / 2**20, abs=0.1)
    assert done.stdout.endswith("pannier pull hf.co/u/m:Q8_0\n") and "Q2_K is left out" in done.stderr
    assert hub.sent_bytes < sum(path.stat().st_size for path in files.values()) / 2


def test_comparison_as_json_when_nothing_fits(hub, tmp_path):
    name = hub.add("u/m", {"m-F32.gguf": tiny.write("llama", tmp_path).read_bytes()})

    shown = json.loads(pannier(hub.env, "plan", name, "--all", "--json", "--devices=", "--ram=1MiB").stdout)

    assert shown["recommended"] is None and [(each["tag"], each["fits"]) for each in shown["quantizations"]] == [
        ("F32", False)
    ]


@pytest.mark.parametrize(
    ("asked", "meant"),
    [("SmolLM2-135M-Instruct", 0), ("smollm2", 0), ("qwen3", 1), ("qwn3:8b", 1), ("lama-3.2", 2), ("coder", 3)],
)
def test_near_name_is_suggested(asked, meant):
    assert model_names.suggestion(asked, STORED) == f"; did you mean {STORED[meant]!r}?"


def test_nothing_is_suggested_for_a_far_name_or_a_stored_one():
    assert not any(model_names.suggestion(asked, STORED) for asked in ("mistral", "a", "llama3.2"))


@pytest.mark.parametrize("command", ["show", "run"])
def test_command_names_the_stored_model_that_was_probably_meant(stub, command):
    stub.replies = {"/api/show": 404, "/api/pull": 404, "/api/tags": [{"models": [{"name": STORED[0]}]}]}

    assert STORED[0] in pannier(stub.env, command, "SmolLM2-135M-Instruct", status=1).stderr


def test_gguf_runs_by_its_path_and_replaces_no_model(server, tmp_path):
    scripted.write(tmp_path, ["Hello", " there"]).rename(tmp_path / "tiny llama.GGUF")
    before = server.http.post("/api/show", json={"model": server.model("tiny-llama")}).json()

    done = pannier(server.env, "run", "./tiny llama.GGUF", "Hi", "--keepalive=0", cwd=tmp_path)

    assert done.stdout.strip() == "Hello there"
    assert server.http.post("/api/show", json={"model": "tiny-llama"}).json() == before
    stored = re.search(r"Stored as (tiny-llama:\w+)", done.stderr)[1]
    assert server.http.request("DELETE", "/api/delete", json={"model": stored}).is_success


def test_only_what_is_written_as_a_path_or_is_a_file_of_weights_is_taken_for_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qwen3").mkdir()
    (tmp_path / "m.gguf").touch()

    assert all(map(model_names.is_path, ["m.gguf", "./qwen3", ".", "../x", "~/x.gguf", r"C:\x.gguf", r".\x", "/x"]))
    assert not any(map(model_names.is_path, ["qwen3", "stored.gguf", "hf.co/u/r:m.gguf", "a:b"]))


@pytest.mark.parametrize(("command", "remedy"), [("run", "no file or folder"), ("pull", "`pannier run ./m.gguf`")])
def test_path_that_cannot_be_used_is_not_taken_for_a_namespace(stub, command, remedy):
    assert remedy in pannier(stub.env, command, "./m.gguf", status=1).stderr
