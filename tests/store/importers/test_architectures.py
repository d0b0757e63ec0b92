"""Imported models compute what transformers computed from the same checkpoints."""

import base64
import io
from contextlib import closing

import numpy as np
import pytest
from PIL import Image, ImageDraw

from pannier.engine.ipc import work
from pannier.engine.llama import loading, tiles
from pannier.engine.llama.library import ffi, lib
from pannier.planner.plan import Files, Placement
from pannier.store.header import read_header
from tests.support import checkpoints, pretrained
from tests.support.logits import Direct
from tests.support.references import FEATURES, LOGITS, cosines, recorded


def last_logits(path):
    with Direct(path, context_tokens=256) as model:
        return model.read(checkpoints.TOKENS)[:LOGITS]


@pytest.mark.parametrize("name", checkpoints.CONFIGS)
def test_logits_match_transformers(name, tmp_path, imported):
    model, *_ = imported(checkpoints.write(name, tmp_path), "F32")

    assert last_logits(model) == pytest.approx(recorded(f"{name} logits"), abs=0.01)


@pytest.mark.parametrize(("asked", "stored"), [(None, "Q8_0"), ("f16", "F16"), ("BF16", "BF16")])
def test_smaller_types_stay_close(asked, stored, tmp_path, imported):
    (model,) = imported(checkpoints.write("llama", tmp_path), asked)

    assert read_header(model).file_type == stored
    assert cosines(last_logits(model), recorded("llama logits")) > 0.999


@pytest.mark.parametrize("name", ["gemma3-vision", "smolvlm"])
def test_projector_matches_transformers(name, tmp_path, imported):
    model, projector = imported(checkpoints.write(name, tmp_path))
    expected, size = recorded(f"{name} image"), checkpoints.IMAGE_SIZE
    files, placement = Files(str(model), str(projector)), Placement(image_max_tokens=len(expected))
    with (
        closing(loading.load_model(files, placement, dry=True)) as loaded,
        ffi.gc(loading.load_projector(files, loaded, placement, 1), lib.mtmd_free) as encoder,
        tiles.split(encoder, work.Image(b"", size, size, checkpoints.picture().tobytes()), with_data=True) as parts,
    ):
        assert lib.mtmd_encode_chunk(encoder, parts[1]) == 0
        data = ffi.buffer(lib.mtmd_get_output_embd(encoder), 4 * len(expected) * checkpoints.WIDTH)
        rows = np.frombuffer(data, np.float32).reshape(len(expected), checkpoints.WIDTH)

        assert rows[:, :FEATURES] == pytest.approx(expected, abs=0.02)


def test_context_stops_at_a_window_that_llama_cpp_would_ignore(tmp_path, imported):
    (model,) = imported(checkpoints.write("mistral", tmp_path))

    assert read_header(model).of_architecture("context_length") == checkpoints.CONFIGS["mistral"]["sliding_window"]


def test_smollm2_answers():
    with Direct(pretrained.smollm2(), context_tokens=256) as model:
        prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
        answer = b"".join(map(model.piece, model.greedy(model.tokenize(prompt), 10)))

    assert b"Paris" in answer


def test_smolvlm_sees_a_drawn_picture(server):
    picture, file = Image.new("RGB", (256, 256), "white"), io.BytesIO()
    ImageDraw.Draw(picture).ellipse((48, 48, 208, 208), fill="green")
    picture.save(file, "PNG")
    message = {
        "role": "user",
        "content": "Name the shape and its color.",
        "images": [base64.b64encode(file.getvalue()).decode()],
    }
    options = {"temperature": 0, "num_predict": 24}

    reply = server.http.post(
        "/api/chat",
        json={
            "model": server.model("smolvlm"),
            "messages": [message],
            "options": options,
            "stream": False,
            "keep_alive": 0,
        },
    )

    answer = reply.json()["message"]["content"].lower()
    assert "green" in answer
    assert "circle" in answer
    assert reply.json()["prompt_eval_count"] < 200, "a small picture was enlarged into many tiles"
