"""From logits to a token. The draw depends on the seed and the token's place in the answer, and on nothing else.

Each candidate gets Gumbel noise from the seed, the place and its own id, and the highest score wins. That draws from
the exact distribution, and a draft model that is given the same noise mostly picks the same token.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pannier.engine.generate.ranking import LOWEST, Ids, Logits, Shortlists, ranked_order, sorted_from, top
from pannier.engine.ipc.work import Sampling
from pannier.errors import RunnerError

_WORD = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_LONGEST_SHORTLIST = 256  # a batch is ranked to its longest, so a huge top_k would slow every stream
_SPARE_CANDIDATES = 32  # take the places of those that a penalty lowers
_GUESS_CANDIDATES = 64

type Floats = NDArray[np.floating[Any]]
type Draw = tuple[Sampler, list[int], int]  # of one token: by whom, after what history, and at which place


class Guess(NamedTuple):
    """A draft model's pick."""

    token: int
    margin: float  # by which it won the draw
    probability: float


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


class Sampler:
    """Applies bias, penalties, top-k, typical-p, top-p, min-p and temperature, in that order."""

    def __init__(self, options: Sampling) -> None:
        self._options = options
        self._seed: int = _mix(options.seed & _WORD)
        self._bias_ids = np.array(list(options.logit_bias), np.intp)
        self._bias = np.array(list(options.logit_bias.values()), np.float32)
        penalties = (options.repeat_penalty, options.presence_penalty, options.frequency_penalty)
        self._penalises = options.repeat_last_n != 0 and penalties != (1, 0, 0)
        self.adjusts = self._penalises or bool(options.logit_bias)
        self.is_greedy = options.temperature == 0
        top_k = 1 if self.is_greedy else options.top_k
        self.filters = top_k, options.top_p, options.min_p, options.temperature or 1.0
        raises = (self._bias > 0).any() or (self._penalises and (penalties[0] < 1 or min(penalties[1:]) < 0))
        is_local = 0 < top_k <= _LONGEST_SHORTLIST and not raises and (self.is_greedy or options.typical_p == 1)
        # How many of the largest logits it needs, if the others can play no part. Otherwise 0.
        self.shortlist = top_k + 1 + _SPARE_CANDIDATES * self.adjusts if is_local else 0

    def sample(self, logits: Logits, history: list[int], place: int) -> int:
        """Changes the logits in place."""
        self._adjust(logits, history)
        if self.is_greedy:
            best = int(logits.argmax())
            _check(logits[best])
            return best
        ids = self._candidates(logits)
        scores = logits[ids]
        return int(ids[_race(ids, scores - scores.max(), self._options.temperature, self.key(place)).argmax()])

    def guess(self, logits: Logits, history: list[int], place: int) -> Guess | None:
        """What it would likely draw, going by a draft model's logits. Changes them in place."""
        self._adjust(logits, history)
        options = self._options
        ids = top(logits, min(options.top_k or _GUESS_CANDIDATES, _GUESS_CANDIDATES))
        if not len(ids) or not math.isfinite(logits[ids[0]]):
            return None
        scores: Floats = logits[ids]
        weights = np.exp(shifted := scores - scores[0])
        winner = 0
        if not self.is_greedy:
            scores = _race(ids, shifted, options.temperature, self.key(place))
            winner = int(scores[: _kept(weights, options.top_p, options.min_p).sum()].argmax())
        won, scores[winner] = float(scores[winner]), -math.inf
        return Guess(int(ids[winner]), won - float(scores.max()), float(weights[winner] / weights.sum()))

    def key(self, place: int) -> int:
        """What the noise of all tokens at one place is made from."""
        return int(_mix(self._seed + (place + 1) * _GOLDEN & _WORD))

    def remembered(self, history: list[int], tokens: list[int]) -> list[int]:
        """The history to sample with after these tokens."""
        return self._recent(history) + tokens if tokens and self._penalises else history

    def adjust_shortlist(self, ids: Ids, scores: Logits, history: list[int]) -> None:
        if bias := self._options.logit_bias:
            scores += np.array([bias.get(token, 0.0) for token in ids.tolist()], np.float32)
        if self._penalises:
            recent = np.sort(np.array(self._recent(history), np.intp))
            counts = recent.searchsorted(ids, "right") - recent.searchsorted(ids)
            np.copyto(scores, self._penalised(scores, counts), where=counts > 0)

    def _adjust(self, logits: Logits, history: list[int]) -> None:
        if len(self._bias):
            logits[self._bias_ids] += self._bias
        if self._penalises:
            tokens = np.array(self._recent(history), np.intp)
            ids, counts = np.unique(tokens[tokens >= 0], return_counts=True)
            logits[ids] = self._penalised(logits[ids], counts)

    def _recent(self, history: list[int]) -> list[int]:
        return history[-self._options.repeat_last_n :] if self._options.repeat_last_n > 0 else history

    def _penalised(self, seen: Logits, counts: Ids) -> Floats:
        options = self._options
        seen = np.where(seen > 0, seen / options.repeat_penalty, seen * options.repeat_penalty)
        return seen - counts * options.frequency_penalty - options.presence_penalty

    def _candidates(self, logits: Logits) -> Ids:
        options = self._options
        if options.top_k > 0:
            ids = top(logits, options.top_k)
            scores = logits[ids]
            weights = np.exp(scores - _check(scores[0] if len(ids) else math.nan))
            total = None
        else:
            best = _check(logits.max())
            if options.top_p == options.typical_p == 1:
                return (logits >= (best + math.log(options.min_p) if options.min_p else LOWEST)).nonzero()[0]
            # Sorting everything is slow. What lies below this floor weighs less, together, than the filters drop.
            dropped = 1 - options.top_p if options.typical_p == 1 else 1e-6
            ids = sorted_from(logits, best + math.log(dropped / len(logits)))
            weights = np.exp(logits[ids] - best)
            total = float(np.exp(logits - best).sum())
        if options.typical_p < 1:
            kept = _typical(weights / weights.sum(), options.typical_p)
            ids, weights, total = ids[kept], weights[kept], None
        return ids[_kept(weights, options.top_p, options.min_p, total)]


class Draws:
    """Those of one batch. What needs no logits is worked out beforehand, which may be while a card computes them."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        self._adjusted = [(row, sampler, history) for row, (sampler, history, _) in enumerate(draws) if sampler.adjusts]
        filters = np.array([sampler.filters for sampler, _, _ in draws]).T[:, :, None]
        top_k, self._top_p, self._min_p, self._temperature = filters
        self._rows, self._counts = np.arange(len(draws)), top_k[:, 0].astype(np.intp)
        self._within = np.arange(self._counts.max()) < top_k
        self._keys = np.array([sampler.key(place) for sampler, _, place in draws], np.uint64)[:, None]

    def tokens(self, shortlists: Shortlists) -> list[int | None]:
        """What `Sampler.sample` gives for each, from the largest logits alone. None where the others might matter."""
        ids, scores = shortlists
        floors = scores.min(axis=1)
        for row, sampler, history in self._adjusted:
            sampler.adjust_shortlist(ids[row], scores[row], history)
        rows, length = self._rows, ids.shape[1]
        within = self._within[:, :length]
        order = ranked_order(shortlists)[:, : within.shape[1]] + (rows * length)[:, None]
        ids, scores = ids.take(order), scores.take(order)
        sure = (scores[rows, np.minimum(self._counts, length) - 1] > floors) & np.isfinite(scores[:, 0])
        with np.errstate(invalid="ignore"):  # such rows are not sure
            shifted = scores - scores[:, :1]
            kept = _kept(np.exp(shifted) * within, self._top_p, self._min_p) & within
            winners = np.where(kept, _race(ids, shifted, self._temperature, self._keys), -np.inf).argmax(axis=1)
        tokens = zip(ids[rows, winners].tolist(), sure.tolist(), strict=True)
        return [token if is_sure else None for token, is_sure in tokens]


def _kept(
    weights: Floats, top_p: float | Floats, min_p: float | Floats, total: float | None = None
) -> NDArray[np.bool_]:
    """Which candidates, largest first in each row, pass top-p and min-p. The first always does."""
    weights = weights.astype(np.float64)
    cumulative = weights.cumsum(axis=-1)
    in_nucleus = cumulative - weights < top_p * (total or cumulative[..., -1:])
    kept: NDArray[np.bool_] = in_nucleus & (weights >= min_p * weights[..., :1])
    kept[..., 0] = True
    return kept


def _race(ids: Ids, shifted: Floats, temperature: float | Floats, key: int | NDArray[np.uint64]) -> Floats:
    """The logits are shifted so that the largest of each row is 0."""
    uniform = ((_mix(ids.astype(np.uint64) * _GOLDEN + key) >> 12) + 0.5) / (1 << 52)
    scores: Floats = shifted.astype(np.float64) / temperature - np.log(-np.log(uniform))
    return scores


def _mix(value: Any) -> Any:
    """SplitMix64's mixer, for a number or an array."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31


def _typical(probabilities: Logits, mass: float) -> Ids:
    """The indexes, ascending, of the tokens whose surprise is nearest the expected one."""
    surprise = -np.log(np.maximum(probabilities, 1e-30))
    order: Ids = np.abs(surprise - probabilities @ surprise).argsort()
    return np.sort(order[: probabilities[order].cumsum().searchsorted(mass, "right") + 1])


def _check(best: float | np.float32) -> float:
    if not math.isfinite(best):
        raise RunnerError("the model gave no token a finite score; its file may be damaged, so pull or create it again")
    return float(best)
