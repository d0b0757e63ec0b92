"""Chatting in the page."""

import json

import pytest
from PIL import Image

from tests.api.conftest import TEMPLATE
from tests.support import scripted, tiny
from tests.support.browser import PUBLIC_HOST
from tests.support.proxy import proxy
from tests.support.server import Server, wait_until

MARKUP = "<img src=x onerror='window.ran=1'><script>window.ran=1</script>"
CONVERSATIONS = "import('./ui/page/conversations.js')"
ANSWER = ["**Bold** start\n\n", "```py\nx = 1\n```\n", MARKUP, " ![p](http://elsewhere.test/p.png)"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    cues = {"Ponder": ["<think>", "Let me", " see.", "</think>", "Forty", "-two."]}
    folder = tmp_path_factory.mktemp("writer")
    return scripted.write(folder, ANSWER, cues=cues, special=["<think>", "</think>"], template=TEMPLATE)


@pytest.fixture(scope="module")
def writer(server, weights):
    return server.add("page/writer:latest", weights)


def say(page, text):
    page.fill("#message", text)
    page.press("Enter")


def sent(page):
    """The messages of each chat request, as (role, content)."""
    requests = [each["request"] for each in page.heard("Network.requestWillBeSent")]
    bodies = [json.loads(each["postData"]) for each in requests if each["url"].endswith("/api/chat")]
    return [[(message["role"], message["content"]) for message in body["messages"]] for body in bodies]


def wait_for_answers(page, count):
    wait_until(lambda: len(sent(page)) == count, f"request {count}")
    wait_until(lambda: page.evaluate(f"{CONVERSATIONS}.then(({{answering}}) => !answering.size)"), f"answer {count}")
    settle(page)


def settle(page):
    """Wait until all is saved and drawn."""
    page.evaluate(f"{CONVERSATIONS}.then(({{refreshTitles}}) => refreshTitles())")
    page.evaluate("import('./ui/page/screen.js').then(({redraw}) => new Promise(redraw))")


def test_answer_is_drawn_as_markdown_stays_text_and_outlives_a_reload(page, server, writer):
    page.open(f"{server.url}/ui#chat?model={writer}")
    page.click("System prompt")
    page.fill("#system", "Be brief.")
    say(page, MARKUP)
    wait_for_answers(page, 1)
    page.reload()
    page.wait_for(".usage", "prompt tokens cached")

    assert sent(page) == [[("system", "Be brief."), ("user", MARKUP)]]
    assert (page.text(".prose strong"), page.text(".prose pre"), page.text(".bubble")) == ("Bold", "x = 1", MARKUP)
    assert MARKUP in page.text(".prose") and page.text(".prose a") == "Image: p"
    assert page.evaluate("[window.ran, document.querySelector('main img, main script')]") == [None, None]
    assert "tokens a second" in page.text(".usage") and page.text("#show-settings .tag") == "Set"


def test_thinking_is_folded_and_a_turn_is_retried_or_edited_without_losing_later_ones(page, server, writer):
    page.open(f"{server.url}/ui#chat?model={writer}")
    say(page, "Ponder")
    wait_for_answers(page, 1)
    assert page.each(".thinking .prose", "each.checkVisibility()") == [False]
    page.click("Thinking")
    assert page.each(".thinking .prose", "[each.checkVisibility(), each.textContent]") == [[True, "Let me see."]]

    page.click("Retry")
    wait_for_answers(page, 2)
    assert sent(page)[1] == [("user", "Ponder")] and "19 of 20 prompt tokens cached" in page.text(".usage")
    say(page, "And then?")
    wait_for_answers(page, 3)
    page.evaluate("document.querySelector('article [aria-label=Edit]').focus()")
    page.press("Enter")
    page.fill("#edited", "Hello")
    page.press("Enter")
    wait_for_answers(page, 4)

    assert sent(page)[2:] == [
        [("user", "Ponder"), ("assistant", "Forty-two."), ("user", "And then?")],
        [("user", "Hello")],
    ]
    page.click("Ponder")
    page.wait_for("#transcript", "And then?")
    page.click("Delete: Ponder")
    page.click("Delete")
    wait_until(lambda: page.each("#conversations a") == ["Hello"], "the conversation to go")


def test_two_tabs_on_one_conversation_lose_neither_turn(page, server, writer):
    page.open(f"{server.url}/ui#chat?model={writer}")
    say(page, "Hello")
    wait_for_answers(page, 1)
    other = page.another_tab()
    other.open(page.evaluate("location.href"))
    say(page, "From the first")
    wait_for_answers(page, 2)
    say(other, "From the second")
    wait_for_answers(other, 1)

    for tab, words in ((page, "From the first"), (other, "From the second")):
        tab.reload()
        tab.wait_for("#transcript", words)


def test_picture_reaches_a_model_that_sees_and_stop_ends_the_request(page, server, writer, tmp_path):
    Image.new("RGB", (40, 30), "red").save(picture := tmp_path / "red.PNG", "PNG")
    (broken := tmp_path / "broken.png").write_text("no picture")
    seer = server.add(
        "page/seer:latest", tiny.write("gemma3", tmp_path, context=2**16), tiny.projector("gemma3", tmp_path)
    )
    page.open(f"{server.url}/ui#chat?model={writer}")
    page.click("Attach a picture")
    page.wait_for(".composer", "cannot see pictures")

    page.open(f"{server.url}/ui#chat?model={seer}")
    page.wait_for(".welcome", seer)
    page.choose_files("#files", picture, broken)
    page.wait_for(".composer", "“broken.png” cannot be read")
    say(page, "Look")
    wait_until(lambda: page.text(".prose"), "the answer to begin")
    [request] = server.http.get("/ui/state").json()["requests"]
    page.click("Stop")

    page.wait_for(".remark", "Stopped")
    wait_until(lambda: not server.http.get("/ui/state").json()["open"], "the request to end")
    settle(page)
    page.reload()
    page.wait_for(".remark", "Stopped")
    assert page.each(".pictures img", "each.naturalWidth") == [40] and page.text(".prose")
    alone = {"model": seer, "messages": [{"role": "user", "content": "Look"}], "options": {"num_predict": 1}}
    assert request["prompt"] > server.http.post("/api/chat", json=alone | {"stream": False}).json()["prompt_eval_count"]


def test_colleague_signs_in_and_chats_by_keyboard_behind_a_proxy_with_a_prefix(page, weights, tmp_path):
    with (
        Server(tmp_path, PANNIER_API_KEYS="ann,bob", PANNIER_ADMIN_KEYS="root") as server,
        proxy(server.port, "/team/llm", tmp_path) as port,
    ):
        server.add("writer", weights, info={"model_family": MARKUP})
        page.open(f"https://{PUBLIC_HOST}:{port}/team/llm/ui/")
        assert page.focused() == "key" and page.each("nav, #memory") == []
        for key, shown, focus in (("wrong", "does not accept this key", "key"), (" ann ", "Start a chat", "Ready")):
            page.fill("#key", key)
            page.press("Enter")
            page.wait_for("main", shown)
            assert focus in page.focused()
        page.press("Tab")
        assert page.focused() == "Start a chat"
        page.press("Enter")
        wait_until(lambda: page.focused() == "Message", "the focus to move")
        page.call("Input.insertText", text="Ponder")
        page.press("Enter")
        wait_for_answers(page, 1)
        assert page.text("#announcer") == "writer:latest answered: Forty-two."

        page.click("Models")
        page.wait_for("main", "need an admin key")
        assert MARKUP in page.text(".model") and page.each("main button") == []
        page.click("Sign out")
        page.fill("#key", "bob")
        page.press("Enter")
        page.click("Chat")
        page.wait_for(".welcome", "writer")
        settle(page)
        assert "Ponder" not in page.text("main")


def test_refusal_shows_in_the_conversation(page, server, writer):
    page.open(f"{server.url}/ui#chat?model={writer}")
    say(page, "x" * 9000)

    page.wait_for("article [role=alert]", "8192")
    assert page.each("article [aria-label=Retry]", "each.disabled") == [False]
