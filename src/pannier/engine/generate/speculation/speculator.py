"""Makes the drafts of a step: proposers add to them in turn, and what is not worth verifying is cut off."""

from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.speculation.draft_model import DraftModel
from pannier.engine.generate.speculation.prices import Prices
from pannier.engine.generate.speculation.proposers import Draft, ForcedTokens, Proposer, RepeatedText
from pannier.engine.generate.speculation.slots import LONGEST_DRAFT
from pannier.engine.schedule.step_costs import StepCosts

_SURE: list[Proposer] = [ForcedTokens(), RepeatedText(0.75)]  # their tokens are not worth a pass of a model
_FREE: list[Proposer] = [ForcedTokens(), RepeatedText(0.0)]
_MOST_SPEED_UP = 2.0  # copying goes faster, but says nothing of the text that follows it
_LEARNING_RATE = 0.05


class Speculator:
    def __init__(self, costs: StepCosts, model: DraftModel | None = None) -> None:
        self.model = model
        self._costs = costs
        self._tokens = self._plain_steps = 1.0  # what a step has of late brought each answer, and what it has cost

    def drafts(self, decodings: list[Decoding], most_tokens: int, longest: int) -> list[list[int]]:
        """For a batch in which all these answers decode. Nothing is drafted until a plain step has been timed."""
        if not self._costs.knows(len(decodings)):
            return [[] for _ in decodings]
        speed_up = min(max(1.0, self._tokens / self._plain_steps), _MOST_SPEED_UP)
        prices = Prices(len(decodings), most_tokens, self._costs.decode_s, speed_up)
        longest = min(longest, LONGEST_DRAFT)
        drafts = [Draft(decoding, min(longest, decoding.request.room - 1)) for decoding in decodings]
        if self.model:
            self.model.begin_step(decodings)
            while _round([*_SURE, self.model], drafts, prices):
                pass
        _round(_FREE, drafts, prices)
        lengths = prices.lengths([draft.chances for draft in drafts])
        return [draft.tokens[:length] for draft, length in zip(drafts, lengths, strict=True)]

    def stepped(self, answers: int, tokens: int, seconds: float) -> None:
        """Take the yield of a step that only decoded. Its time includes the drafting."""
        if self._costs.knows(answers):
            self._tokens += _LEARNING_RATE * (tokens / answers - self._tokens)
            self._plain_steps += _LEARNING_RATE * (seconds / self._costs.decode_s(answers) - self._plain_steps)


def _round(proposers: list[Proposer], drafts: list[Draft], prices: Prices) -> bool:
    """Say whether the last of them added anything."""
    return [proposer.extend(drafts, prices) for proposer in proposers][-1]
