from hypothesis import given
from hypothesis import strategies as st

from pannier.chat.answer import Answer
from pannier.chat.output.formats import PLAIN, choose
from pannier.chat.output.parser import Parser
from pannier.chat.stops import Stops
from pannier.engine.ipc.work import Token
from tests.support.conversations import WEATHER


def play(answer, pieces, logprob=None):
    deltas = []
    for piece in pieces:
        if answer.stop_string is None:
            deltas += answer.add(Token(0, piece if isinstance(piece, bytes) else piece.encode(), logprob))
    return deltas + answer.finish()


def contents(deltas):
    return [delta.content for delta in deltas if delta.content]


@given(st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=4), st.lists(st.text("abcd", max_size=5)))
def test_text_ends_before_the_first_complete_stop_however_it_is_split(strings, pieces):
    whole, stops = "".join(pieces), Stops(strings)
    ends = [(end, end - len(s)) for end in range(len(whole) + 1) for s in strings if whole[:end].endswith(s)]

    assert "".join(map(stops.feed, pieces)) + stops.flush() == (whole[: min(ends)[1]] if ends else whole)


def test_only_what_may_be_a_stop_is_held_back():
    stops = Stops(["END"])

    assert [stops.feed(piece) for piece in ("an E", "N", "VELOPE.", " E")] == ["an ", "", "ENVELOPE.", " "]


def test_character_split_over_tokens_arrives_whole():
    assert contents(play(Answer(Parser(PLAIN)), [b"a\xf0\x9f", b"\x90", b"\x8eb", b"\xe2\x82"])) == ["a", "🐎b"]


def test_clients_stop_passes_over_thinking_and_calls():
    call = '<tool_call>{"name": "get_weather", "arguments": {"city": "STOP"}}</tool_call>'
    answer = Answer(Parser(choose("", "qwen3-thinking"), [WEATHER]), client_stops=["STOP"])

    deltas = play(answer, ["<think>", "STOP?", "</think>", call, "Fine ST", "OP", " more"])

    assert "".join(delta.thinking for delta in deltas) == "STOP?"
    assert [call.arguments for delta in deltas for call in delta.tool_calls] == [{"city": "STOP"}]
    assert (contents(deltas), answer.stop_string, answer.thinking_tokens) == (["Fine "], "STOP", 2)


def test_models_stop_ends_thinking_too():
    answer = Answer(Parser(choose("", "qwen3-thinking")), model_stops=["<|user|>"])

    deltas = play(answer, ["<think>", "Hm", "<|us", "er|>", "never"])

    assert [(delta.thinking, delta.content) for delta in deltas] == [("Hm", "")]
    assert answer.text() == "<think>Hm"


def test_logprobs_cover_the_text_but_not_the_stop_string():
    deltas = play(Answer(Parser(PLAIN), client_stops=["END"]), ["E", "N", "V", " so E", "N", "D"], logprob=-1.0)

    assert [logprob.piece for delta in deltas for logprob in delta.logprobs] == [b"E", b"N", b"V", b" so E"]
