"""The front's guess at what each node has cached. It steers routing only: the runner compares the real tokens."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Sequence

BLOCK_TOKENS = 32
MOST_BLOCKS = 16_384  # for each node


def blocks(model: Hashable, owner: str, tokens: Sequence[int]) -> list[int]:
    """A hash for each whole block, which also stands for all before it. Two owners have none in common."""
    chain, latest = [], hash((model, owner))
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        chain.append(latest := hash((latest, *tokens[end - BLOCK_TOKENS : end])))
    return chain


class PrefixIndex:
    """The blocks of the prompts that one node was sent most recently."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, chain: Sequence[int]) -> None:
        for block in reversed(chain):  # a prompt's end is forgotten first, so what is known is always a prefix
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > MOST_BLOCKS:
            self._blocks.popitem(last=False)

    def cached_tokens(self, chain: Sequence[int]) -> int:
        return BLOCK_TOKENS * bisect_left(chain, True, key=lambda block: block not in self._blocks)
