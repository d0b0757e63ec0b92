"""From logits to a token. The draw depends on the seed and the token's place in the answer, and on nothing else."""

import math

import numpy as np

from pannier.engine.generate.ranking import LOWEST, Ids, Logits, sorted_from, top
from pannier.engine.ipc.work import Sampling
from pannier.errors import RunnerError

_WORD = (1 << 64) - 1
_LONGEST_SHORTLIST = 256  # a batch is ranked to its longest, so a huge top_k would slow every stream


def draw(seed: int, index: int) -> float:
    """A number in [0, 1), by the SplitMix64 mixer."""
    value = _mix(_mix(seed & _WORD) + (index + 1) * 0x9E3779B97F4A7C15 & _WORD)
    return (value >> 11) / (1 << 53)


def _mix(value: int) -> int:
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


class Sampler:
    """Applies bias, penalties, top-k, typical-p, top-p, min-p and temperature, in that order."""

    def __init__(self, options: Sampling) -> None:
        self._options = options
        self._bias_ids = np.array(list(options.logit_bias), np.intp)
        self._bias = np.array(list(options.logit_bias.values()), np.float32)
        penalties = (options.repeat_penalty, options.presence_penalty, options.frequency_penalty)
        self._penalises = options.repeat_last_n != 0 and penalties != (1, 0, 0)
        # How many of the largest logits it draws from, if those can be found before it is their turn. Otherwise 0.
        untouched = options.temperature and not self._penalises and not options.logit_bias
        self.shortlist = options.top_k if untouched and 0 < options.top_k <= _LONGEST_SHORTLIST else 0

    def sample(self, logits: Logits, history: list[int], index: int, ranked: Ids | None = None) -> int:
        """Changes the logits in place. `ranked` are the first ids by logit, at least `shortlist` of them."""
        options = self._options
        if len(self._bias):
            logits[self._bias_ids] += self._bias
        if self._penalises:
            self._penalise(logits, history[-options.repeat_last_n :] if options.repeat_last_n > 0 else history)
        if options.temperature == 0:
            best = int(logits.argmax())
            _check(logits[best])
            return best
        ids = self._candidates(logits, ranked)
        scores = logits[ids].astype(np.float64)
        cumulative = np.exp((scores - scores.max()) / options.temperature).cumsum()
        return int(ids[cumulative.searchsorted(draw(options.seed, index) * cumulative[-1], "right")])

    def remembered(self, history: list[int], token: int) -> list[int]:
        """The history to sample with after one more token."""
        return [*history, token] if self._penalises else history

    def _penalise(self, logits: Logits, recent: list[int]) -> None:
        options = self._options
        tokens = np.array(recent, np.intp)
        ids, counts = np.unique(tokens[tokens >= 0], return_counts=True)
        seen = logits[ids]
        seen = np.where(seen > 0, seen / options.repeat_penalty, seen * options.repeat_penalty)
        logits[ids] = seen - counts * options.frequency_penalty - options.presence_penalty

    def _candidates(self, logits: Logits, ranked: Ids | None) -> Ids:
        options = self._options
        if options.top_k > 0:
            ids = top(logits, options.top_k) if ranked is None else ranked[: options.top_k]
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
        cumulative = weights.cumsum()
        count = cumulative.searchsorted(options.top_p * (total or cumulative[-1])) + 1
        if options.min_p:
            count = min(count, (weights >= options.min_p * weights[0]).sum())
        return ids[:count]


def _typical(probabilities: Logits, mass: float) -> Ids:
    """The indexes, ascending, of the tokens whose surprise is nearest the expected one."""
    surprise = -np.log(np.maximum(probabilities, 1e-30))
    order: Ids = np.abs(surprise - probabilities @ surprise).argsort()
    return np.sort(order[: probabilities[order].cumsum().searchsorted(mass, "right") + 1])


def _check(best: float | np.float32) -> float:
    if not math.isfinite(best):
        raise RunnerError("the model gave no token a finite score; its file may be damaged, so pull or create it again")
    return float(best)
