"""The routes that manage models, on the real server."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import ollama
import psutil
import pytest

from pannier.store.header import read_header
from pannier.store.store import Store
from tests.support import scripted, stores, tiny
from tests.support.command import pannier
from tests.support.ggufs import assert_sound, small, split
from tests.support.registry import Hub, Registry, digest_of
from tests.support.server import Server, wait_until

WEIGHTS = random.Random(0).randbytes(400_000)


@pytest.fixture(scope="module")
def hub():
    with Hub() as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, hub):
    with Server(tmp_path_factory.mktemp("models"), HF_ENDPOINT=hub.url) as running:
        yield running


@pytest.fixture
def client(server):
    return ollama.Client(server.url)


def store_of(server):
    return Store(server.folder / "models", server.folder / "cache")


def test_official_client_creates_shows_copies_lists_and_deletes(server, client, tmp_path):
    files = {"a.gguf": client.create_blob(tiny.write("llama", tmp_path))}
    steps = client.create("Mine", files=files, system="Be brief.", parameters={"stop": ["x"]}, stream=True)
    statuses = [step.status for step in steps]
    client.copy("mine", "me/copy:v2")

    shown, listed = client.show("me/copy:v2"), {model.model: model for model in client.list().models}

    assert (statuses[0], *statuses[-2:]) == ("parsing GGUF", "writing manifest", "success")
    assert shown.parameters == 'stop                           "x"'
    assert shown.template == tiny.CHATML
    assert shown.modelinfo["llama.context_length"] == 8192 and shown.modelinfo["tokenizer.ggml.tokens"] is None
    assert "completion" in shown.capabilities
    assert listed["Mine:latest"].digest == listed["me/copy:v2"].digest == store_of(server).get("mine").digest
    assert listed["Mine:latest"].details == shown.details
    client.delete("mine")
    assert {model.model for model in client.list().models} == set(listed) - {"Mine:latest"}


def test_show_gives_paths_only_to_a_local_client_and_arrays_only_if_verbose(server):
    asked = {"name": server.model("tiny-gemma3"), "model": "", "verbose": True}

    local = server.http.post("/api/show", json=asked)
    proxied = server.http.post("/api/show", json=asked, headers={"x-forwarded-for": "192.0.2.1"})

    assert local.json()["modelfile"].count(f"FROM {server.folder}") == 2
    assert str(server.folder) not in proxied.text
    assert len(proxied.json()["model_info"]["tokenizer.ggml.tokens"]) == 288
    assert proxied.json()["projector_info"]["general.architecture"] == "clip"


def test_show_of_all_manifests_describes_the_one_that_runs(server):
    asked = {"model": server.model("tiny-llama")}

    plain, listed = (server.http.post("/api/show", json=asked | {"all_manifests": all}).json() for all in (False, True))

    assert listed == {"manifests": [{"runner": "ggml", **plain}], "license": ""}


def test_upload_is_stored_only_under_its_true_digest(server):
    data = random.Random(1).randbytes(9 << 20)
    url = f"/api/blobs/{digest_of(data)}"

    wrong = server.http.post(url, content=data[:-1])
    assert (wrong.status_code, server.http.head(url).status_code) == (400, 404)
    assert wrong.json()["error"].startswith("digest mismatch")
    assert [server.http.post(url, content=data).status_code for _ in range(2)] == [201, 200]
    assert server.http.head("/api/blobs/sha256:abc").status_code == 400
    assert_sound(store_of(server))


@pytest.mark.parametrize(
    ("route", "body", "status", "text"),
    [
        ("show", {"model": "absent"}, 404, "model 'absent' not found"),
        ("show", {}, 400, "model is required"),
        ("copy", {"source": "absent", "destination": "b"}, 404, "not found"),
        ("push", {"model": "absent"}, 404, "not found"),
        ("pull", {"model": "../a"}, 400, "invalid model name"),
        ("create", {"model": "a"}, 400, "neither 'from' or 'files'"),
        ("create", {"model": "a", "from": "b", "template": "{{ if }}"}, 400, "template"),
        ("create", {"model": "a", "from": "b", "parameters": {"top_k": "x"}}, 400, "top_k"),
        ("create", {"model": "a", "from": "b", "quantize": "Q9"}, 400, "unsupported quantization"),
        ("create", {"model": "a", "files": {"a.gguf": "sha256:" + "0" * 64}}, 400, "was not uploaded"),
    ],
)
def test_refusals(server, route, body, status, text):
    reply = server.http.post(f"/api/{route}", json=body)

    assert reply.status_code == status
    assert text in reply.json()["error"]


def test_damaged_model_is_listed_so_that_it_can_be_removed(server, client, tmp_path):
    server.add("broken", small(tmp_path / "a.gguf", seed=7))
    store_of(server).get("broken").weights.unlink()

    assert "broken:latest" in [model.model for model in client.list().models]
    with pytest.raises(ollama.ResponseError, match="is damaged"):
        client.show("broken")
    assert client.delete("broken").status == "success"


def test_model_goes_to_a_registry_and_comes_back(server, client, tmp_path):
    with Registry(keys="any") as registry:
        name = server.add(f"{registry.address}/me/mine", small(tmp_path / "a.gguf", seed=8))
        digest = store_of(server).get(name).digest
        assert client.push(name, insecure=True).status == "success"
        client.delete(name)

        assert client.pull(name, insecure=True).status == "success"
        unknown = server.http.post("/api/pull", json={"model": f"{name}:absent", "insecure": True})

    assert store_of(server).get(name).digest == digest
    client.delete(name)
    assert [json.loads(line) for line in unknown.iter_lines()] == [
        {"status": "pulling manifest"},
        {"error": "pull model manifest: file does not exist"},
    ]


def test_create_pulls_a_parent_that_is_absent(server, client, hub, tmp_path):
    name = hub.add("me/base", {"m.gguf": small(tmp_path / "m.gguf", seed=9).read_bytes()})

    client.create("child", from_=name)

    assert client.show("child").details.parent_model == f"{name}:latest"


def test_split_model_of_a_new_ollama_is_shown_and_answers(server, client, tmp_path):
    store, whole = store_of(server), scripted.write(tmp_path, ["Split", " works"])
    stores.pulled(store, "split/latest", stores.manifest(store, *split(whole, 5)))

    shown = client.show("split").modelinfo

    assert shown["general.parameter_count"] == read_header(whole).parameter_count
    assert client.generate(store.get("split").digest[:12], "Hi").response == "Split works"
    client.delete("split")


def test_commands_say_why_blobs_were_kept_and_prune_removes_them_later(server, tmp_path):
    for seed, name in enumerate(("kept-a", "kept-b", "kept-c")):
        server.add(name, small(tmp_path / f"{name}.gguf", seed=20 + seed))
    store, future = store_of(server), server.folder / "models/manifests-v3"
    blobs = [store.get(name).weights for name in ("kept-a", "kept-b", "kept-c")]
    for blob in blobs:
        os.utime(blob, (0, 0))
    (tmp_path / "Modelfile").write_text(f"FROM {small(tmp_path / 'new.gguf', seed=23)}")
    future.mkdir()

    for command in (("create", "kept-a", "-f", f"{tmp_path}/Modelfile"), ("cp", "kept-a", "kept-b"), ("rm", "kept-c")):
        assert "because Pannier does not know what 'manifests-v3' is" in pannier(server.env, *command).stderr
    assert "kept: Pannier does not know" in pannier(server.env, "prune", "--yes").stdout
    future.rmdir()
    assert "can be removed with: pannier prune --yes" in pannier(server.env, "prune").stdout
    assert all(blob.exists() for blob in blobs)
    pannier(server.env, "prune", "--yes")
    assert not any(blob.exists() for blob in blobs)


def test_prune_leaves_the_blobs_of_a_pull_that_has_not_named_them_yet(server, client):
    first, store = random.Random(1).randbytes(2000), store_of(server)
    blob = store.blobs.path(stores.blob(store, first)["digest"])
    os.utime(blob, (0, 0))
    with Registry() as registry, ThreadPoolExecutor() as pool:
        name = registry.add("me/slow:v1", projector=first, model=WEIGHTS)
        registry.faults = ["stall"]
        pulled = pool.submit(client.pull, name, insecure=True)
        assert registry.stalled.wait(60)

        unused = server.http.post("/api/prune", json={"remove": True}).json()["unused"]
        registry.resume.set()

        assert "is running" in next(each["kept"] for each in unused if each["name"] == blob.name)
        assert pulled.result().status == "success"
    client.delete(name)


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
def test_server_without_a_free_descriptor_says_so(server, tmp_path):
    server.add("unread", small(tmp_path / "a.gguf", seed=30))  # its connection stays open
    process = psutil.Process(server.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    server.http.get("/api/tags")

    process.rlimit(psutil.RLIMIT_NOFILE, (3, limits[1]))
    try:
        replies = [server.http.get("/api/tags"), server.http.post("/api/show", json={"model": "UNREAD"})]
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, limits)

    assert [(reply.status_code, "Too many open files" in reply.text) for reply in replies] == [(503, True)] * 2


def job_of(server):
    return next(child for child in psutil.Process(server.process.pid).children() if "store.job" in child.cmdline()[-1])


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_pull_ends_with_its_client_or_its_server_and_is_resumed(tmp_path):
    def pull_until(server, completed, then):
        with server.http.stream("POST", "/api/pull", json=asked) as reply:
            steps = (json.loads(line) for line in reply.iter_lines())
            reached = (step for step in steps if step.get("completed") == completed)
            next(reached)
            wait_until(lambda: f"[{completed}," in next(tmp_path.glob("**/*.parts")).read_text(), "the note")
            job = job_of(server)
            then()
        wait_until(lambda: is_gone(job), "the job to end", timeout_s=20)

    with Registry() as registry:
        asked = {"model": registry.add("me/model:v1", model=WEIGHTS), "insecure": True, "stream": True}
        registry.faults = ["stall", "stall"]
        with Server(tmp_path) as server:
            pull_until(server, 200_000, then=lambda: None)
            pull_until(server, 300_000, then=server.process.kill)
        with Server(tmp_path) as server:
            assert httpx.post(f"{server.url}/api/pull", json=asked | {"stream": False}, timeout=60).is_success

    assert store_of(server).get(asked["model"]).weights.read_bytes() == WEIGHTS
    assert registry.sent_bytes < len(WEIGHTS) + 2000
