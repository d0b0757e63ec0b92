import asyncio
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from pannier.chat import overflow
from pannier.chat.request import Message

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def shortenings(letters):
    messages = [Message(ROLES[letter], f"{letter}{index}") for index, letter in enumerate(letters)]
    return [" ".join(m.content for m in overflow.kept(messages, cut)) for cut in overflow.cuts(messages)]


def test_turns_go_whole_and_system_messages_stay():
    assert shortenings("suatasuau") == ["s0 s5 u6 a7 u8", "s0 s5 u8"]


def test_a_long_last_turn_loses_old_tool_rounds_but_keeps_its_question():
    assert shortenings("uauattatat") == ["u2 a3 t4 t5 a6 t7 a8 t9", "u2 a6 t7 a8 t9", "u2 a8 t9"]


def test_a_single_turn_cannot_be_cut():
    assert shortenings("suat") == []


@given(st.integers(1, 5000), st.integers(0, 5000))
def test_chosen_cut_fits_keeps_most_of_what_could_be_kept_and_takes_few_tries(count, first_fitting):
    tries = []

    async def fits(cut):
        tries.append(cut)
        return cut >= first_fitting

    cut = asyncio.run(overflow.choose_cut(range(count), fits))

    least = min(first_fitting, count - 1)
    assert least <= cut <= least + (count - least) // 3
    assert len(tries) <= count.bit_length()


def test_only_the_end_of_an_enormous_chat_needs_reading():
    messages = [Message("user", "x" * 936)] * 1000
    cuts = overflow.cuts(messages)

    assert cuts[overflow.probably_too_long(messages, cuts, context_tokens=1000)] == 1000 - 17
    assert overflow.probably_too_long(messages, cuts, context_tokens=100_000) is None


def test_cut_stays_put_for_most_turns_of_a_growing_chat():
    cuts = [overflow.steady(turns - 24, turns) for turns in range(24, 224)]

    assert sum(before != after for before, after in pairwise(cuts)) < 40


def test_chat_that_fits_is_cut_only_when_next_to_nothing_could_be_answered():
    assert [overflow.is_crowded(tokens, 1600, -1) for tokens in (1400, 1550, 1700)] == [False, True, True]
    assert not overflow.is_crowded(1550, 1600, num_predict=50)
