"""The chat prompt, typed at on a real pseudo-terminal."""

import threading
from pathlib import Path

import pytest

from tests.support.command import Terminal


@pytest.fixture
def chatty(stub):
    """Answers `reply 1.`, `reply 2.` and so on."""
    stub.replies["/api/chat"] = lambda _: [{"message": {"content": f"reply {len(chats(stub))}."}}, {"done": True}]
    return stub


def chats(stub):
    return [[(each["role"], each["content"]) for each in body["messages"]] for body in stub.sent("/api/chat")]


def test_settings_and_history_of_a_chat_reach_the_server(chatty):
    with Terminal(chatty.env, "run", "m") as terminal:
        terminal.enter("/set system Be long.", "Set system message.")
        terminal.enter("/set system Be brief.", "Set system message.")
        terminal.enter("/set parameter temperature hot", "must be of type")
        terminal.enter("/se\tpa\ttem\t0.5", "Set parameter")
        terminal.enter('/set parameter stop END "User says:"', "Set parameter")
        terminal.enter("/set think low", "mode.")
        terminal.enter("/set format json", "mode.")
        terminal.enter("/nonsense", "unknown command '/nonsense'")
        terminal.enter("one", "reply 1.")
        terminal.enter("/set noformat", "mode.")
        terminal.enter("/set nothink", "mode.")
        terminal.enter("\x1b[200~two\rlines\x1b[201~", "reply 2.")
        terminal.enter("/clear", "Cleared")
        terminal.enter('"""/bye', 'End with """')
        terminal.type('now"""\r')
        terminal.expect("reply 3.")
        terminal.enter("/bye", "/bye")
        assert terminal.process.wait(30) == 0

    system = ("system", "Be brief.")
    assert chats(chatty)[1:] == [
        [system, ("user", "one"), ("assistant", "reply 1."), ("user", "two\nlines")],
        [system, ("user", "/bye\nnow")],
    ]
    first, second, _ = chatty.sent("/api/chat")
    assert first["options"] == {"temperature": 0.5, "stop": ["END", "User says:"]}
    assert [(body["think"], body.get("format")) for body in (first, second)] == [("low", "json"), (False, None)]


def test_interrupted_or_failed_turn_is_dropped_and_the_chat_goes_on(chatty):
    answer, released = chatty.replies["/api/chat"], threading.Event()

    def endless(_):
        yield {"message": {"content": "Once upon "}}
        while not released.wait(0.1):  # Python misses a signal that comes just before a read, until the read ends
            yield {"message": {"content": ""}}

    with Terminal(chatty.env, "run", "m") as terminal:
        chatty.replies["/api/chat"] = endless
        terminal.enter("a story", "upon")
        terminal.type("\x03")
        terminal.expect("Stopped.")
        released.set()
        chatty.replies["/api/chat"] = [{"error": "too long"}]
        terminal.enter("a novel", "Error: too long")
        chatty.replies["/api/chat"] = answer
        terminal.enter("scrapped\x03a word", "reply 3.")
        terminal.expect("Send a message")
        terminal.type("\x04")
        assert terminal.process.wait(30) == 0

    assert chats(chatty)[-1] == [("user", "a word")]


def test_history_is_shared_with_ollama_and_can_be_switched_off(chatty):
    history = Path(chatty.env["HOME"]) / ".ollama/history"
    with Terminal(chatty.env, "run", "m") as terminal:
        terminal.enter("kept", "reply 1.")
        terminal.enter("/set nohistory", "mode.")
        terminal.enter("secret", "reply 2.")
    with Terminal(chatty.env | {"OLLAMA_NOHISTORY": "1"}, "run", "m") as terminal:
        terminal.enter("\x1b[A again", "reply 3.")

    assert chats(chatty)[-1] == [("user", "kept again")]
    assert history.read_text() == "kept\n" and history.stat().st_mode & 0o777 == 0o600


def test_editor_writes_the_message(chatty):
    with Terminal(chatty.env | {"OLLAMA_EDITOR": "sed -i s/draft/final/"}, "run", "m") as terminal:
        terminal.expect("Send a message")
        terminal.type("draft\x07")
        terminal.expect("final")
        terminal.type("\r")
        terminal.expect("reply 1.")

    assert chats(chatty) == [[("user", "final")]]
