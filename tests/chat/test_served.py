"""Prompts and answers through the real server."""

import base64
import io
import json
import re

import PIL.Image
import PIL.ImageDraw
import pytest

from tests.support import scripted, tiny

INFILL = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
RECITAL = ["Pack", " the ", b"\xf0\x9f", b"\x90", b"\x8e, then", " GO", " ON", " home."]


@pytest.fixture(scope="module")
def llama(server):
    return server.model("tiny-llama")


@pytest.fixture(scope="module")
def reciter(server):
    return server.add("reciter", scripted.write(server.folder, RECITAL, control=INFILL))


def post(server, route, model, options=None, status=200, **fields):
    body = {"model": model, "stream": False, "options": {"temperature": 0, "num_predict": 16, **(options or {})}}
    reply = server.http.post(f"/api/{route}", json=body | fields)
    assert reply.status_code == status, reply.text
    return reply.json()


def refusal(server, route, model, options=None, **fields):
    return post(server, route, model, options, status=400, **fields)["error"]


def rendered(server, route, model, options=None, **fields):
    return post(server, route, model, options, _debug_render_only=True, **fields)["_debug_info"]["rendered_template"]


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def long_chat(turns):
    messages = [{"role": "system", "content": "Be brief. " * 5}]
    for turn in range(turns):
        messages += [user(f"Question {turn:03}"), {"role": "assistant", "content": f"Answer {turn:03}"}]
    return [*messages, user(f"Question {turns:03}")]


def encoded(picture, format="PNG"):
    file = io.BytesIO()
    picture.save(file, format)
    return base64.b64encode(file.getvalue()).decode()


def test_prompt_over_the_context_is_refused_with_both_numbers(server, llama):
    error = refusal(server, "generate", llama, {"num_ctx": 100}, prompt="x" * 300, raw=True)

    assert re.search("prompt is too long.*300 tokens.*holds 100.*num_ctx", error)


def test_answer_that_reaches_the_context_ends_with_length(server, llama):
    reply = post(server, "generate", llama, {"num_ctx": 100, "num_predict": -1}, prompt="x" * 90, raw=True)

    assert (reply["done_reason"], reply["prompt_eval_count"], reply["eval_count"]) == ("length", 90, 10)


def test_long_chat_loses_its_oldest_turns_and_says_so(server, llama):
    options, messages = {"num_ctx": 600, "num_predict": 100}, long_chat(40)

    reply = post(server, "chat", llama, options, messages=messages)

    kept = [messages[0], *messages[1 + reply["truncated_messages"] :]]
    assert kept[1]["role"] == "user"
    assert rendered(server, "chat", llama, options, messages=messages) == rendered(server, "chat", llama, messages=kept)
    assert 300 < reply["prompt_eval_count"] <= 500
    assert reply["eval_count"] == 100
    assert "holds 600" in refusal(server, "chat", llama, options, messages=messages, truncate=False)


def test_chat_whose_last_turn_is_too_long_is_refused(server, llama):
    assert "holds 200" in refusal(server, "chat", llama, {"num_ctx": 200}, messages=[*long_chat(3), user("x" * 300)])


def test_enormous_prompt_is_refused_unread(server, llama):
    assert "characters but the context holds 8192" in refusal(server, "generate", llama, prompt="x" * 5_000_000)


@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma3"])
def test_most_turns_of_a_chat_past_its_context_are_read_from_the_cache(server, architecture):
    model, options = server.model(f"tiny-{architecture}"), {"num_ctx": 1400, "num_predict": 2}

    replies = [post(server, "chat", model, options, messages=long_chat(turns)) for turns in range(40, 52)]

    assert all(reply["truncated_messages"] for reply in replies)
    assert sum(reply["prompt_eval_count"] - reply.get("prompt_cached_count", 0) < 60 for reply in replies) >= 8


def test_model_that_cannot_rewind_reuses_a_system_prompt(server):
    model, system = server.model("tiny-qwen35"), "Mind the horses. " * 20
    post(server, "generate", model, system=system, prompt="One")

    assert post(server, "generate", model, system=system, prompt="Two")["prompt_cached_count"] > len(system)


def test_stream_has_whole_characters_and_ends_before_a_stop_that_spans_tokens(server, reciter):
    body = {"model": reciter, "prompt": "Well?", "options": {"stop": ["GO O"]}}

    chunks = [json.loads(line) for line in server.http.post("/api/generate", json=body).iter_lines()]

    assert "".join(chunk["response"] for chunk in chunks) == "Pack the 🐎, then "
    assert (chunks[-1]["done_reason"], chunks[-1]["eval_count"]) == ("stop", 7)


def test_requests_stop_list_adds_to_the_models_and_an_empty_one_clears_it(server, reciter):
    post(server, "create", "stopper", **{"from": reciter}, parameters={"stop": [" the"]})

    assert post(server, "generate", "stopper", prompt="Well?")["response"] == "Pack"
    for stop, expected in (([","], "Pack"), (["ck"], "Pa"), ([], "Pack the 🐎, then GO ON home.")):
        assert post(server, "generate", "stopper", {"stop": stop}, prompt="Well?")["response"] == expected


def test_raw_prompt_skips_the_template_and_has_no_context(server, llama):
    templated = post(server, "generate", llama, prompt="Hi")

    raw = post(server, "generate", llama, prompt=rendered(server, "generate", llama, prompt="Hi"), raw=True)

    assert raw["response"] == templated["response"]
    assert "context" not in raw
    assert "raw mode" in refusal(server, "generate", llama, prompt="Hi", raw=True, system="Be brief.")


def test_context_carries_the_text_so_far_into_the_next_prompt(server, reciter):
    first = post(server, "generate", reciter, {"stop": ["he "]}, prompt="One")

    text = rendered(server, "generate", reciter, prompt="Two", context=first["context"])

    one, two = (rendered(server, "generate", reciter, prompt=prompt) for prompt in ("One", "Two"))
    assert text == f"{one}Pack t{two}"
    assert "99999" in refusal(server, "generate", reciter, prompt="Two", context=[99999])


def test_suffix_goes_through_the_go_template_or_the_infill_tokens(server, llama, reciter):
    code = {"prompt": "def f(", "suffix": "):"}
    post(server, "create", "coder", **{"from": llama}, template="<PRE>{{ .Prompt }}<SUF>{{ .Suffix }}<MID>")

    assert rendered(server, "generate", "coder", **code) == "<PRE>def f(<SUF>):<MID>"
    assert rendered(server, "generate", reciter, **code) == "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"
    assert "does not support insert" in refusal(server, "generate", llama, **code)


def test_system_text_and_stored_messages_come_first_unless_replaced(server, llama):
    stored = {"system": "S", "messages": [user("U"), {"role": "assistant", "content": "A"}]}
    post(
        server,
        "create",
        "primed",
        **{"from": llama},
        template="{{ range .Messages }}{{ .Content }} {{ end }}",
        **stored,
    )

    assert rendered(server, "chat", "primed", messages=[user("Q")]) == "S U A Q "
    assert rendered(server, "generate", "primed", prompt="Q", system="T") == "T U A Q "
    assert rendered(server, "generate", "primed", prompt="Q", template="{{ .Prompt }}!") == "U!AQ!"


def test_final_assistant_message_is_continued(server, llama):
    whole = post(server, "chat", llama, messages=[user("Hi")])["message"]["content"]

    rest = post(server, "chat", llama, messages=[user("Hi"), {"role": "assistant", "content": whole[:6]}])

    assert rest["message"]["content"][:10] == whole[6:]


def test_format_after_an_assistant_message_gets_a_whole_new_answer(server, llama):
    messages = [user("Hi"), {"role": "assistant", "content": "A pear."}]

    assert rendered(server, "chat", llama, messages=messages, format="json").endswith("<|im_start|>assistant\n")
    assert post(server, "chat", llama, messages=messages, format={"const": 7})["message"]["content"] == "7"


def test_adapter_changes_the_answer_and_leaves_the_base_alone(server, llama):
    before = post(server, "generate", llama, prompt="Hi")["response"]
    adapters = {"lora.gguf": server.upload(tiny.lora("llama", server.folder))}
    post(server, "create", "adapted", **{"from": llama}, adapters=adapters)

    adapted = post(server, "generate", "adapted", prompt="Hi")

    assert adapted["response"] != before == post(server, "generate", llama, prompt="Hi")["response"]
    assert not adapted.get("prompt_cached_count")


def test_logit_bias_is_checked_against_the_vocabulary(server, llama):
    body = {"model": llama, "messages": [user("Hi")], "logit_bias": {"288": 5}}

    reply = server.http.post("/v1/chat/completions", json=body)

    assert reply.status_code == 400
    assert "token 288, but the ids end at 287" in reply.text


@pytest.mark.parametrize("architecture", ["gemma3", "qwen2vl"])
def test_answer_follows_the_pixels_whatever_the_file(server, architecture):
    model = server.model(f"tiny-{architecture}")

    def ask(picture, format):
        reply = post(server, "chat", model, messages=[user("What?", images=[encoded(picture, format)])], logprobs=True)
        return reply["logprobs"][0]["logprob"], reply["prompt_eval_count"] - reply.get("prompt_cached_count", 0)

    white, read_first = ask(PIL.Image.new("RGB", (112, 112), "white"), "PNG")
    clear, read_again = ask(PIL.Image.new("RGBA", (112, 112)), "WEBP")
    black, _ = ask(PIL.Image.new("L", (112, 112)), "JPEG")

    assert abs(clear - white) < abs(black - white) / 5
    assert read_again < 16 < read_first


def test_images_are_refused_where_they_cannot_be_seen(server, llama):
    picture = encoded(PIL.Image.new("RGB", (8, 8)))

    assert "does not support images" in refusal(server, "generate", llama, prompt="What?", images=[picture])
    assert "image 1 is not" in refusal(server, "generate", server.model("tiny-gemma3"), prompt="?", images=["AAAA"])


def test_smolvlm_tells_what_was_drawn_on_a_transparent_ground(server):
    picture = PIL.Image.new("RGBA", (256, 256))
    PIL.ImageDraw.Draw(picture).ellipse((48, 48, 208, 208), "blue")
    messages = [user("What color is the circle?", images=[encoded(picture, "WEBP")])]

    reply = post(server, "chat", server.model("smolvlm"), messages=messages, keep_alive=0)

    assert "blue" in reply["message"]["content"].lower()
