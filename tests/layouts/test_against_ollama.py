"""Real Ollama converts each checkpoint; adapted, the file must compute what transformers did."""

import base64
import io
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pannier.engine.llama import tiles
from pannier.store import layouts
from pannier.store.blobs import hash_file
from pannier.store.header import read_header
from pannier.store.store import Store
from tests.layouts import checkpoints, early
from tests.layouts.configs import CONFIGS, IDS
from tests.layouts.models import contents, embedded, stored
from tests.support import tiny
from tests.support.logits import Direct
from tests.support.ollama import serving
from tests.support.server import Server

QUANTIZED = [f"{name}:q8_0" for name in ("gemma3", "mistral3", "qwen25vl", "qwen3vl", "qwen35", "gemma4")]
NAMES = [
    *(name for name in CONFIGS if name != "embeddinggemma"),
    *QUANTIZED,
    *(f"{name}:early" for name in early.CHANGES),
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    with serving(folder) as ollama:
        for name in CONFIGS:
            checkpoints.write(name, folder / name, checkpoints.recorded(name)["shapes"])
            (folder / name / "Modelfile").write_text("FROM .\n")
            ollama("create", name, cwd=folder / name)
        for name in QUANTIZED:
            ollama("create", name, "--quantize", "q8_0", cwd=folder / name.partition(":")[0])
    store = Store(folder / "models", folder / "cache")
    for name, change in early.CHANGES.items():
        keys, tensors = contents(store.get(name).weights)
        stored(store, f"{name}:early", model=tiny.save(folder / "early.gguf", change(keys, tensors), keys, tensors))
    return store


def errors(name, files):
    """The distance from each recorded row of logits, as a share of the row's length."""
    recorded = checkpoints.recorded(name)
    if "embedding" in recorded:
        logits = {"embedding": embedded(files, bytes(checkpoints.PROMPT).decode())}
    else:
        with Direct(Path(files.weights)) as model:
            logits = {"text": model.read(checkpoints.PROMPT)}
            around = checkpoints.BEFORE_IMAGE, checkpoints.AFTER_IMAGE
            if "image" in recorded:
                arrange = partial(tiles.in_trained_order, architecture=read_header(files.weights).architecture)
                logits["image"] = model.look(Path(files.projector), checkpoints.picture(name), *around, arrange)
            if "audio" in recorded:
                logits["audio"] = model.listen(Path(files.projector), checkpoints.sound(), *around)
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
    [
        *(("gptoss", "gpt-4o"), ("mistral3", "tekken"), ("qwen25vl", "qwen2"), ("qwen3vl", "qwen2")),
        *(("qwen35", "qwen35"), ("qwen3next", "qwen2"), ("llama4", "llama4"), ("olmo3", "dbrx")),
        *(("glm4moelite", "glm4"), ("lfm2:early", "lfm2")),
    ],
)
def test_adapted_model_names_its_own_pre_tokenizer(store, name, expected):
    files = layouts.runnable(store.get(name), store.cache_dir)

    assert read_header(files.weights).metadata["tokenizer.ggml.pre"] == expected


@pytest.mark.parametrize("name", ["gemma3", "gemma3n", "gemma3n:early"])
def test_gemma_text_falls_back_on_bytes_and_is_not_given_a_leading_space(store, name):
    with Direct(Path(layouts.runnable(store.get(name), store.cache_dir).weights)) as model:
        assert model.tokenize("hi") == list(b"hi")


def test_gemma4_merges_pairs_and_prints_bytes_as_bytes(store):
    with Direct(Path(layouts.runnable(store.get("gemma4"), store.cache_dir).weights)) as model:
        pieces = [model.piece(token) for token in model.tokenize("b aé")]

    assert pieces == [b"b", b" a", b"\xc3", b"\xa9"]


def test_every_listed_end_token_ends_an_answer(store):
    with Direct(Path(layouts.runnable(store.get("llama4"), store.cache_dir).weights)) as model:
        assert [model.is_ending(IDS[token]) for token in ("<eos>", "[IMG_END]", "[IMG_BREAK]")] == [True, True, False]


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
        for name in ("gemma3", "qwen3vl", "gemma4"):
            assert answer(server, name, "red") != pytest.approx(answer(server, name, "blue"), abs=0.05)


def test_server_gives_llama4_its_image_in_the_order_that_transformers_does(store, tmp_path):
    Image.fromarray(checkpoints.picture("llama4")).save(picture := io.BytesIO(), "PNG")
    body = {"model": "llama4", "prompt": f"{checkpoints.BEFORE_IMAGE}[img]{checkpoints.AFTER_IMAGE}", "raw": True}
    body |= {"images": [base64.b64encode(picture.getvalue()).decode()], "options": {"num_predict": 1}, "stream": False}
    expected = np.array(checkpoints.recorded("llama4")["image"])

    with Server(tmp_path, OLLAMA_MODELS=store.root) as server:
        reply = server.http.post("/api/generate", json=body | {"top_logprobs": 20}).json()

    tops = [top for top in reply["logprobs"][0]["top_logprobs"] if len(top["bytes"]) == 1]
    gaps = [top["logprob"] - expected[top["bytes"][0]] for top in tops if top["bytes"][0] < len(expected)]
    assert len(gaps) > 2 and np.ptp(gaps) < 0.05 * expected.std()
