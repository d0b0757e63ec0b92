"""Real Ollama converts each checkpoint; adapted, the file must compute what transformers did."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pannier.store import layouts
from pannier.store.blobs import hash_file
from pannier.store.header import read_header
from pannier.store.store import Store
from tests.layouts import checkpoints
from tests.support.logits import Direct
from tests.support.ollama import serving
from tests.support.server import Server

QUANTIZED = [f"{name}:q8_0" for name in ("gemma3", "mistral3", "qwen25vl", "qwen3vl", "qwen35")]
NAMES = [*checkpoints.CONFIGS, *QUANTIZED]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    with serving(folder) as ollama:
        for name in checkpoints.CONFIGS:
            checkpoints.write(name, folder / name, checkpoints.recorded(name)["shapes"])
            (folder / name / "Modelfile").write_text("FROM .\n")
            ollama("create", name, cwd=folder / name)
        for name in QUANTIZED:
            ollama("create", name, "--quantize", "q8_0", cwd=folder / name.partition(":")[0])
    return Store(folder / "models", folder / "cache")


def errors(name, files):
    """The distance from each recorded row of logits, as a share of the row's length."""
    recorded = checkpoints.recorded(name)
    with Direct(Path(files.weights)) as model:
        logits = {"text": model.read(checkpoints.PROMPT)}
        if "image" in recorded:
            around = checkpoints.BEFORE_IMAGE, checkpoints.AFTER_IMAGE
            logits["image"] = model.look(Path(files.projector), checkpoints.picture(name), *around)
    return {
        kind: float(np.linalg.norm(row[: len(recorded[kind])] - recorded[kind]) / np.linalg.norm(recorded[kind]))
        for kind, row in logits.items()
    }


@pytest.mark.parametrize("name", NAMES)
def test_adapted_model_gives_the_logits_of_its_checkpoint(store, name):
    model = store.get(name)

    files = layouts.runnable(model, store.cache_dir)

    found = errors(name.partition(":")[0], files)
    print(f"{name}: {found}")
    assert max(found.values()) < (0.09 if name in QUANTIZED else 0.03)
    assert hash_file(model.weights)[7:] == model.weights.name[7:]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gptoss", "gpt-4o"), ("mistral3", "tekken"), ("qwen25vl", "qwen2"), ("qwen3vl", "qwen2"), ("qwen35", "qwen35")],
)
def test_adapted_model_names_its_own_pre_tokenizer(store, name, expected):
    files = layouts.runnable(store.get(name), store.cache_dir)

    assert read_header(files.weights).metadata["tokenizer.ggml.pre"] == expected


def test_gemma_text_is_not_given_a_leading_space(store):
    with Direct(Path(layouts.runnable(store.get("gemma3"), store.cache_dir).weights)) as model:
        assert model.tokenize("hi") == list(b"hi")


def test_server_sees_images_with_the_encoder_inside_ollamas_file(store, tmp_path):
    def answer(server, name, colour):
        picture = io.BytesIO()
        Image.new("RGB", (112, 112), colour).save(picture, "PNG")
        message = {"role": "user", "content": "hi", "images": [base64.b64encode(picture.getvalue()).decode()]}
        body = {"model": name, "messages": [message], "options": {"num_predict": 1}, "logprobs": True, "stream": False}
        reply = server.http.post("/api/chat", json=body | {"top_logprobs": 5})
        assert reply.status_code == 200, reply.text
        return [choice["logprob"] for choice in reply.json()["logprobs"][0]["top_logprobs"]]

    with Server(tmp_path, OLLAMA_MODELS=store.root) as server:
        for name in ("gemma3", "qwen3vl"):
            assert answer(server, name, "red") != pytest.approx(answer(server, name, "blue"), abs=0.05)
