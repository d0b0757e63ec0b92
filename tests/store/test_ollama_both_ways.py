"""One store and one registry, with the real `ollama` program on the other side."""

import pytest

from pannier.store.remote import pulling, pushing
from pannier.store.remote.web import Policy
from pannier.store.store import Store
from tests.support import ollama, scripted, stores
from tests.support.ggufs import assert_sound, make, small
from tests.support.registry import Registry, Storage
from tests.support.server import Server

# The model answers "Aye" only if the system text reached it, and the stop string cuts the rest.
MODELFILE = '''FROM {}
TEMPLATE """{{{{ .System }}}}
{{{{ .Prompt }}}}"""
SYSTEM Be a pirate.
PARAMETER temperature 0
PARAMETER stop ", mate"
LICENSE Mine
'''
FIELDS = {
    "template": "{{ .System }}\n{{ .Prompt }}",
    "system": "Be a pirate.",
    "parameters": {"temperature": 0, "stop": [", mate"]},
    "license": "Mine",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("both")


@pytest.fixture(scope="module")
def real(folder):
    with ollama.serving(folder) as run:
        yield run


@pytest.fixture(scope="module")
def weights(folder):
    return scripted.write(folder, ["No"], cues={"pirate": ["Aye", ", mate"]})


@pytest.fixture
def shared(folder, store):
    return Store(folder / "models", store.cache_dir)


def state_of(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*") if path.is_file()}


def test_pannier_serves_what_ollama_wrote_and_changes_none_of_it(real, shared, weights, tmp_path):
    (tmp_path / "Modelfile").write_text(MODELFILE.format(weights))
    real("create", "Theirs:v1", cwd=tmp_path)
    before = state_of(shared.root)

    with Server(tmp_path, OLLAMA_MODELS=shared.root) as server:
        listed = {model["name"]: model for model in server.http.get("/api/tags").json()["models"]}
        shown = server.http.post("/api/show", json={"model": "theirs:v1"}).json()
        reply = server.http.post("/api/generate", json={"model": "theirs:v1", "prompt": "Hi", "stream": False})

    assert reply.json()["response"] == "Aye"
    assert listed["Theirs:v1"]["digest"][:12] in real("list")
    assert shown["license"] == "Mine"
    assert sorted(shown["parameters"].splitlines()) == sorted(real("show", "--parameters", "theirs:v1").splitlines())
    assert state_of(shared.root) == before


def test_ollama_serves_and_removes_what_pannier_wrote(real, shared, weights):
    make(shared, "base", weights)
    shared.copy("base", "OURS")  # Ollama will look for this spelling
    model = make(shared, "me/ours", parent="base", **FIELDS)
    shared.delete("base")

    assert model.digest[:12] in real("list")
    assert real("run", "me/ours", "Hi").strip() == "Aye"
    assert model.details()["parameter_size"] in real("show", "me/ours")
    real("rm", "me/ours")
    assert model.name not in [model.name for model in shared.models()]
    assert_sound(shared)


def test_each_pulls_what_the_other_pushed(real, shared, store, tmp_path):
    """This also holds the test registry, with its signatures and upload tags, to the real protocol."""
    policy = Policy(insecure=True)
    with Storage() as storage, Registry(storage=storage, keys="any") as registry:
        storage.url = storage.url.replace("127.0.0.1", "localhost")  # Ollama insists on another host name
        ours = make(store, f"{registry.address}/me/sent", small(tmp_path / "a.gguf"), **FIELDS)
        pushing.push(store, ours.name, policy, lambda progress: None)
        real("pull", "--insecure", ours.name)

        theirs = make(shared, f"{registry.address}/me/received", small(tmp_path / "b.gguf", seed=1))
        real("push", "--insecure", theirs.name)
        pulling.pull(store, theirs.name, policy, lambda progress: None)

    assert shared.get(ours.name).manifest == ours.manifest
    assert store.get(theirs.name).manifest == theirs.manifest
    assert_sound(store)
    assert_sound(shared)


def test_older_ollama_serves_keeps_replaces_and_removes_a_list_that_pannier_pulled(store, weights, tmp_path):
    texts = {"template": FIELDS["template"].encode(), "system": b"Be a pirate.", "params": b'{"temperature":0}'}
    with Registry() as registry:
        name = registry.add_list("me/a:v1", mlx={"tensor": b"1"}, llamacpp={"model": weights.read_bytes(), **texts})
        pulling.pull(store, name, Policy(insecure=True), lambda progress: None)
    for other in ("b", "c"):
        store.copy(name, other)
    store.delete(name)
    blobs = stores.blob_names(store)
    stores.blob(store, b"orphan")
    stores.age_blobs(store)

    with ollama.serving(tmp_path) as real:
        assert stores.blob_names(store) == blobs  # it has pruned the orphan and nothing else
        assert real("run", "b", "Hi").startswith("Aye")
        store.delete("c")
        (tmp_path / "Modelfile").write_text(f"FROM {weights}\nSYSTEM Replaced.")
        real("create", "b", cwd=tmp_path)
        assert store.get("b").system == "Replaced."
        real("rm", "b")

    assert store.models() == []
