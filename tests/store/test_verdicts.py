"""A model that cannot run is told from its header: by a pull before the download, and by the doctor."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from pannier.cli import doctor
from pannier.engine.programs import knowing
from pannier.errors import InvalidRequestError
from pannier.store import engine_support
from pannier.store.header import read_header
from pannier.store.remote import pulling
from pannier.store.remote.web import Policy
from tests.layouts.models import marked, old_gptoss, stored
from tests.store.importers import roberta
from tests.support import tiny
from tests.support.registry import Hub, Registry

POLICY = Policy(insecure=True, first_pause_s=0)
LARGE = np.zeros((2 << 20,), np.float32)


def pull(store, name):
    pulling.pull(store, name, POLICY, lambda progress: None)


@pytest.fixture
def hub(monkeypatch):
    with Hub() as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        yield running


@pytest.mark.parametrize(
    ("architecture", "words"),
    [
        ("mllama", "only Ollama reads; get an ordinary GGUF"),
        ("gemma3n-next", "does not know the architecture 'gemma3n-next'; update it with `pannier engine install"),
        ("qwen25vl", "only Ollama reads"),  # it lacks what its rule needs
        ("eagle3", "is a draft"),
    ],
)
def test_pull_refuses_before_the_download(store, hub, tmp_path, architecture, words):
    tensors = {"v.weight" if architecture == "qwen25vl" else "weight": LARGE}
    weights = tiny.save(tmp_path / "m.gguf", architecture, {}, tensors).read_bytes()
    with Registry() as registry:
        names = {registry: registry.add("me/m:v1", model=weights), hub: hub.add("me/m", {"m.gguf": weights})}
        for host, name in names.items():
            with pytest.raises(InvalidRequestError, match=re.escape(words)):
                pull(store, name)

            assert host.sent_bytes < len(weights) / 3
    assert not store.models()


@pytest.mark.parametrize("has_engine", [True, False])
@pytest.mark.parametrize(
    ("words", "architecture", "keys", "projector"),
    [
        ("architecture 'new'", "new", {}, "gemma3"),
        ("tokenizer 'new'", "llama", {"tokenizer.ggml.model": "new"}, "gemma3"),
        ("pre-tokenizer 'new'", "llama", {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}, "gemma3"),
        ("projector 'new'", "llama", {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "unread"}, "new"),
    ],
)
def test_pull_refuses_a_name_that_the_engine_lacks_or_will_lack(
    store, tmp_path, monkeypatch, has_engine, words, architecture, keys, projector
):
    if not has_engine:
        monkeypatch.delenv("PANNIER_ENGINE")
        monkeypatch.setenv("PANNIER_DATA", str(tmp_path / "data"))
    weights = tiny.save(tmp_path / "m.gguf", architecture, keys, {"weight": LARGE}).read_bytes()
    eyes = tiny.save(tmp_path / "p.gguf", "clip", {"clip.vision.projector_type": projector}, {"weight": LARGE[:8]})

    with Registry() as registry, pytest.raises(InvalidRequestError, match=f"does not know the {words}"):
        pull(store, registry.add("me/m:v1", model=weights, projector=eyes.read_bytes()))

    assert registry.sent_bytes < len(weights) / 3


def test_listed_names_are_those_of_the_pinned_source():
    listed = runpy.run_path(str(Path(__file__).parents[2] / "packaging" / "list_names.py"))["names"]()

    assert engine_support.pinned_names() == {kind: frozenset(names) for kind, names in listed.items()}


@pytest.mark.parametrize(
    ("kind", "name"),
    [("architecture", "qwen3"), ("tokenizer", "t5"), ("pre-tokenizer", "tekken"), ("projector", "mlp")],
)
def test_engine_that_is_not_the_pinned_one_can_be_asked(kind, name):
    assert knowing.knows(kind, name) and name in engine_support.pinned_names()[kind]
    assert not knowing.knows(kind, "new")


def test_own_build_is_asked_in_a_child(monkeypatch, tmp_path):
    monkeypatch.setenv("PANNIER_DATA", str(tmp_path))  # so the engine is not an installed one
    monkeypatch.setattr(engine_support, "pinned_names", None)

    assert "architecture 'newer'" in engine_support.complaint(read_header(marked(tmp_path, "newer")), None, {})


def test_pull_takes_a_layout_whose_own_name_the_engine_does_not_know(store, tmp_path):
    with Registry() as registry:
        pull(store, name := registry.add("me/m:v1", model=old_gptoss(tmp_path).read_bytes()))

    assert store.get(name).header.architecture == "gptoss"


def test_checkpoint_whose_tokenizer_cannot_be_imported_is_refused_before_its_weights(store, hub, tmp_path):
    files = {path.name: path.read_bytes() for path in roberta.write(tmp_path / "checkpoint").iterdir()}
    files["tokenizer.json"] = files["tokenizer.json"].replace(b"WhitespaceSplit", b"Digits")

    with pytest.raises(InvalidRequestError, match="splits text in a way that cannot be imported"):
        pull(store, hub.add("me/m", files))

    assert hub.sent_bytes < len(files["model.safetensors"]) / 2 + len(files["tokenizer.json"])


def test_registrys_reason_for_withholding_a_model_is_passed_on(store):
    with Registry() as registry:
        registry.answer = lambda request: (412, {}, b"\nThis model needs a newer\x1b version.\n\n\tSorry\n")

        with pytest.raises(
            InvalidRequestError, match=r"412: This model needs a newer version\. Sorry; .*update Pannier"
        ):
            pull(store, f"{registry.address}/me/m")


def test_doctor_gives_each_model_a_verdict(store, tmp_path, monkeypatch):
    stored(store, "plain", model=tiny.write("llama", tmp_path))
    stored(store, "adapted", model=old_gptoss(tmp_path))
    stored(store, "new", model=marked(tmp_path, "gemma3n-next"))
    stored(store, "cut", model=marked(tmp_path, "llama")).weights.write_bytes(b"GGUF")
    stored(store, "hosted")
    for check in ("_engine", "_devices", "_port"):
        monkeypatch.setattr(doctor, check, lambda settings: ())

    result = CliRunner().invoke(doctor.doctor, env={"OLLAMA_MODELS": str(store.root)}, catch_exceptions=False)

    assert re.findall(r"^Model +(.*?) *$", result.output, re.MULTILINE) == [
        "adapted:latest: can run, from an adapted copy of 192 KiB",
        *(f"{name}:latest: cannot run" for name in ("cut", "hosted", "new")),
        "plain:latest: can run",
    ]
    assert "is damaged" in result.output and "has no GGUF weights" in result.output
    assert "pannier engine install" in result.output and result.exit_code == 0
