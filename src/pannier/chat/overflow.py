"""What to leave out of a chat that is longer than its context."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import pairwise

from pannier.chat import conversation
from pannier.chat.request import Message

_AMPLE_CHARS_PER_TOKEN = 16


def room_for_answer(context_tokens: int, num_predict: int) -> int:
    return max(1, min(num_predict, context_tokens // 2) if num_predict >= 0 else context_tokens // 4)


def is_crowded(prompt_tokens: int, context_tokens: int, num_predict: int) -> bool:
    """A chat that fits is left whole, unless next to nothing could be answered."""
    return context_tokens - prompt_tokens < min(room_for_answer(context_tokens, num_predict), context_tokens // 16 + 1)


def cuts(messages: Sequence[Message]) -> list[int]:
    """The indexes from which a chat may be kept: each later turn, then each later round of tools in the last turn."""
    spoken = [(index, message.role) for index, message in enumerate(messages) if message.role != "system"]
    turns = [index for index, role in spoken[1:] if role == "user"]
    rounds = [index for (_, before), (index, role) in pairwise(spoken) if (before, role) == ("tool", "assistant")]
    last_turn = max(turns, default=0)
    return turns + [index for index in rounds if index > last_turn]


def kept(messages: Sequence[Message], cut: int) -> tuple[Message, ...]:
    """System messages and the last of the user's always stay."""
    question = max((index for index, message in enumerate(messages) if message.role == "user"), default=cut)
    return tuple(m for index, m in enumerate(messages) if index >= cut or index == question or m.role == "system")


def probably_too_long(messages: Sequence[Message], cuts: Sequence[int], context_tokens: int) -> int | None:
    """The position of a late cut that still keeps far more text than contexts hold. Trying it spares the rest."""
    left = _AMPLE_CHARS_PER_TOKEN * context_tokens
    for position, (cut, end) in reversed(list(enumerate(pairwise([*cuts, len(messages)])))):
        if (left := left - conversation.size(messages[cut:end])) < 0:
            return position
    return None


async def choose_cut(cuts: Sequence[int], fits: Callable[[int], Awaitable[bool]], low: int = 0) -> int:
    """A cut that fits, or else the last one, found by halving the positions from `low` on."""
    high = len(cuts) - 1
    while low < high:
        middle = (low + high) // 2
        if await fits(cuts[middle]):
            high = middle
        else:
            low = middle + 1
    return cuts[steady(low, len(cuts))]


def steady(first: int, count: int) -> int:
    """Of the cuts from `first` on, the roundest in number that drops at most a third more.

    The least cut would move with every turn, and each move makes the model prefill the whole chat again. A round one
    stays the choice for several turns, with nothing remembered between them.
    """
    candidates = range(first + 1, first + 2 + (count - 1 - first) // 3)
    return max(candidates, key=lambda number: number & -number) - 1
