"""A draft, what may add to it, and the proposers that cost nothing."""

from dataclasses import dataclass, field
from typing import Protocol

from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.speculation.prices import Prices

_HOPELESS = 0.1
_FORCED = 0.99


@dataclass(eq=False, slots=True)
class Draft:
    """The tokens that are proposed for one answer in one step."""

    decoding: Decoding
    limit: int
    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each token and all before it are right
    chance: float = 1.0  # of the whole

    @property
    def is_open(self) -> bool:
        return len(self.tokens) < self.limit

    def add(self, token: int, chance: float) -> bool:
        """Add a token, given its chance if all before it are right, unless it is hopeless or cannot follow them."""
        chance *= self.chance
        if not (self.is_open and chance >= _HOPELESS and self.decoding.allows(self.tokens, token)):
            return False
        self.tokens.append(token)
        self.chances.append(chance)
        self.chance = chance
        return True

    def close(self) -> None:
        self.limit = len(self.tokens)


class Proposer(Protocol):
    def extend(self, drafts: list[Draft], prices: Prices) -> bool:
        """Add to those drafts of a batch for which it is worth the time, and say whether any grew."""
        ...


class ForcedTokens:
    """What a grammar leaves no choice about."""

    def extend(self, drafts: list[Draft], prices: Prices) -> bool:
        grew = False
        for draft in drafts:
            if (grammar := draft.decoding.binding_grammar) and draft.is_open:
                for token in grammar.forced_after(draft.tokens):
                    if not draft.add(token, _FORCED):
                        draft.close()
                        break
                    grew = True
        return grew


@dataclass(frozen=True, slots=True)
class RepeatedText:
    """What an answer's n-grams guess, for as long as each token has this chance."""

    least_chance: float

    def extend(self, drafts: list[Draft], prices: Prices) -> bool:
        grew = False
        for draft in drafts:
            for token, chance in draft.decoding.ngrams.guesses(draft.tokens[:], draft.limit):
                if chance < self.least_chance or not draft.add(token, chance):
                    break
                grew = True
        return grew
