"""What is worth drafting and verifying. Time is priced in tokens: those that it would have brought otherwise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

_BATCH_SIZES = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64)  # few sizes are soon measured
_LEAST_GAIN = 0.1  # tokens for each answer; a batch of another size has llama.cpp build a graph, and so has the next
_BATCH_MARGIN = 0.1  # of a step. Where a batch seems to save less, the saving comes and goes with the timings' noise
_DEPTHS = (1, 3)  # a run of passes may pay where its first alone does not


@dataclass(frozen=True, slots=True)
class Prices:
    """The terms of one step."""

    answers: int
    most_tokens: int  # in its batch
    step_s: Callable[[int], float]  # by the size of the batch
    speed_up: float = 1.0  # over plain steps, of late

    @property
    def tokens_per_s(self) -> float:
        return self.speed_up * self.answers / self.step_s(self.answers)

    def lengths(self, chances: Sequence[list[float]]) -> list[int]:
        """How much of each draft to verify, given the chance of each token and all before it. Often nothing."""
        ranked = sorted([(-chance, index) for index, row in enumerate(chances) for chance in row])
        gains = list(accumulate([-chance for chance, _ in ranked], initial=0.0))
        plain_s, rate = self.step_s(self.answers), self.tokens_per_s
        most = min(len(ranked), self.most_tokens - self.answers)
        best_gain, best_count = _LEAST_GAIN * self.answers, 0
        for count in [*(size - self.answers for size in _BATCH_SIZES if 0 < size - self.answers < most), most]:
            if (gain := gains[count] - rate * (self.step_s(self.answers + count) - plain_s)) > best_gain:
                best_gain, best_count = gain, count
        lengths = [0] * len(chances)
        for _, index in ranked[:best_count]:
            lengths[index] += 1
        return lengths

    def best_pass(
        self, chances: list[float], hit_rate: float, drafted: int, pass_s: Callable[[int], float], *, is_first: bool
    ) -> tuple[int, float]:
        """For how many answers a draft model should add a token, and the seconds that this saves. Often none.

        `chances` are those of each answer's next token, best first. The batch already has `drafted` draft tokens.
        A step's first pass is for all or none: an answer that is left out only waits, and then ends in a thin batch.
        """
        size, rate = self.answers + drafted, self.tokens_per_s
        if (most := min(len(chances), self.most_tokens - size)) <= 0:
            return 0, 0.0
        best, present_s = (0, 0.0), self.step_s(size)
        margin_s = _BATCH_MARGIN * present_s if is_first and self.answers > 1 else 0.0
        for count in [most] if is_first else [most >> halvings for halvings in range(most.bit_length())]:
            for depth in _DEPTHS:
                if size + depth * count <= self.most_tokens:
                    gain = sum(chances[:count]) * sum(hit_rate**later for later in range(depth))
                    cost_s = depth * pass_s(count) + self.step_s(size + depth * count) - present_s + margin_s
                    if gain / rate - cost_s > best[1] and gain > _LEAST_GAIN * (self.answers - drafted):
                        best = count, gain / rate - cost_s
        return best
