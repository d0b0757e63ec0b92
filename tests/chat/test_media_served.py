"""Images at full detail and audio, through the server, beside llama.cpp's own helper."""

import base64
import json

import numpy as np
import openai
import PIL.Image
import psutil
import pytest

from pannier.store.header import read_header
from tests.chat.test_images import file_of
from tests.support import projectors, scripted, tiny
from tests.support.logits import Direct
from tests.support.projectors import audio_file, sweep


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    weights = tiny.write("llama", folder, layers=2)
    return {kind: (weights, getattr(projectors, kind)(folder)) for kind in ("gemma4", "whisper")}


@pytest.fixture(scope="module")
def models(server, files):
    yield {kind: server.add(f"media-{kind}", *each) for kind, each in files.items()}
    for kind in files:
        server.http.post("/api/generate", json={"model": f"media-{kind}", "keep_alive": 0})


def body(model, file, num_predict=1, **fields):
    options = {"num_predict": num_predict, "temperature": 0}
    images = [base64.b64encode(file).decode()]
    asked = {"model": model, "prompt": "Take [img] in", "raw": True, "images": images, "stream": False}
    return asked | {"options": options, **fields}


def ask(server, model, file, **fields):
    return server.http.post("/api/generate", json=body(model, file, **fields)).json()


def assert_as_the_helper(server, model, file, logits):
    reply = ask(server, model, file, logprobs=True, top_logprobs=5)
    top = reply["logprobs"][0]["top_logprobs"]
    expected = logits - np.logaddexp.reduce(logits)
    assert [each["logprob"] for each in top] == pytest.approx([expected[ord(each["token"])] for each in top], abs=0.05)
    return reply


def transcribe(server, model, file=None, **fields):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    return client.audio.transcriptions.create(model=model, file=("a.wav", file or audio_file(sweep(1))), **fields)


@pytest.mark.parametrize(("kind", "seconds"), [("gemma4", 31), ("whisper", 2)])
def test_audio_gives_the_logits_of_llama_cpps_helper(server, files, models, kind, seconds):
    weights, projector = files[kind]
    with Direct(weights) as direct:
        heard, other = (direct.listen(projector, sweep(seconds, hz), "Take ", " in") for hz in (200, 900))

    assert np.abs(heard - other).max() > 0.5
    assert_as_the_helper(server, models[kind], audio_file(sweep(seconds)), heard)


def test_large_image_gets_all_of_the_models_tokens(server, files, models):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 35, 3), np.uint8).repeat(48, 0).repeat(48, 1)
    with Direct(files["gemma4"][0], context_tokens=1280) as direct:
        seen = direct.look(files["gemma4"][1], pixels, "Take ", " in")

    reply = assert_as_the_helper(server, models["gemma4"], file_of(PIL.Image.fromarray(pixels)), seen)

    assert reply["prompt_eval_count"] > 1120


def test_image_whose_one_row_would_overrun_the_batch_is_refused(server, models):
    assert "too narrow" in ask(server, models["gemma4"], file_of(PIL.Image.new("L", (8000, 1))))["error"]


def test_clip_of_one_sample_is_answered(server, models):
    assert ask(server, models["whisper"], audio_file(np.ones(1)))["eval_count"] == 1


def test_input_audio_is_cached_by_its_samples(server, models):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

    def cached(hz, question):
        clip = {"data": base64.b64encode(audio_file(sweep(8, hz))).decode(), "format": "wav"}
        content = [{"type": "input_audio", "input_audio": clip}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        reply = client.chat.completions.create(model=models["gemma4"], messages=messages, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert cached(300, "Who?") < 50 and cached(300, "When?") > 200 and cached(301, "Who?") < 50


def test_answer_about_audio_goes_on_when_its_runner_is_killed(server, models):
    asked = body(models["gemma4"], audio_file(sweep(2, 500)), num_predict=400, stream=True)
    server.http.post("/api/generate", json={"model": models["gemma4"]})
    (loaded,) = (each for each in server.http.get("/api/ps").json()["models"] if "media-gemma4" in each["name"])
    runner, chunks = psutil.Process(loaded["pid"]), []
    with server.http.stream("POST", "/api/generate", json=asked) as reply:
        for line in reply.iter_lines():
            if not chunks:
                runner.kill()
            chunks.append(json.loads(line))

    assert chunks[-1]["eval_count"] == 400 and server.log().count("Loaded media-gemma4") > 1


def test_a_model_is_given_only_what_it_can_take(server, models):
    def capabilities(model):
        return set(server.http.post("/api/show", json={"model": model}).json()["capabilities"]) & {"vision", "audio"}

    assert (capabilities(models["gemma4"]), capabilities(models["whisper"])) == ({"vision", "audio"}, {"audio"})
    assert "does not support images" in ask(server, models["whisper"], file_of(PIL.Image.new("L", (9, 9))))["error"]
    assert "does not support audio" in ask(server, server.model("tiny-gemma3"), audio_file(sweep(1)))["error"]


def test_transcription_in_each_format(server, tmp_path):
    weights = scripted.write(tmp_path, ["Good", " morning"], cues={"French": ["Bon", "jour"]})
    silent = projectors.gemma4(tmp_path, read_header(weights).of_architecture("embedding_length"), gain=0)
    model = server.add("media-scribe", weights, silent)

    whole, streamed = transcribe(server, model), list(transcribe(server, model, stream=True))

    assert whole.text == "Good morning" == streamed[-1].text == "".join(each.delta for each in streamed[:-1])
    assert whole.usage.input_tokens > 25
    assert transcribe(server, model, response_format="text", language="French") == "Bonjour"


def test_transcription_is_refused_rather_than_cut_or_made_up(server, models):
    server.http.post("/api/create", json={"model": "brief", "from": models["gemma4"], "parameters": {"num_predict": 2}})

    for fields, cause in ({}, "cut off after 2"), ({"response_format": "srt"}, "times"), ({"file": b"x"}, "not audio"):
        with pytest.raises(openai.BadRequestError, match=cause):
            transcribe(server, "brief", **fields)
    for kind in "application/json", "multipart/form-data", "multipart/form-data; boundary=b":
        reply = server.http.post("/v1/audio/transcriptions", content=b"{}", headers={"content-type": kind})
        assert reply.status_code == 400, reply.text
