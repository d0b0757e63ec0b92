"""What steps have cost on this machine, and the sizes that follow from it."""

from typing import NamedTuple

_STREAM_GAP_S = 0.4  # the longest that a prompt should hold up running answers
_STEP_S = 3.0  # and the longest step, which bounds how soon a new or cancelled request is noticed
_FIRST_PREFILL_TOKENS = 256
_MIN_PREFILL_TOKENS = 64  # a smaller chunk runs other kernels, and says little about the speed of prefill
_UNMEASURED_TOKEN_COST = 0.1  # of a whole step; low, so that larger batches get tried
_FORGET_AFTER_STEPS = 1000  # one bad reading must not rule a size out for good
_STALE_AFTER_STEPS = 16  # other sizes have kept the level right meanwhile, so a change is this one's own
_OWN_SHARE = 0.5  # of a change in a drafted step's time. The rest is the level's, as there may be no plain steps
_DOUBT = 0.2  # a lone or an old reading may be this much too high, and a size that looks dear would get no other
_DOUBTED_AFTER_STEPS = 200


class _Cost(NamedTuple):
    levels: float
    readings: int
    last_step: int  # that measured it


class StepCosts:
    def __init__(self) -> None:
        self._prefill_token_s = 0.0
        self._cheapest_prefills: list[tuple[float, int]] = []  # the two with the least seconds a token, and their sizes
        # A step takes the level times its size's cost. The level follows the cache's depth, for all sizes at once.
        self._level_s = 1.0
        self._costs: dict[int, _Cost] = {}  # by batch size
        self._first_readings: dict[int, float] = {}  # a size is believed at its second: the first may be a warm-up
        self._steps = 0

    @property
    def untimed(self) -> bool:
        return not self._prefill_token_s

    @property
    def has_decoded(self) -> bool:
        return bool(self._costs)

    def knows(self, tokens: int) -> bool:
        return tokens in self._costs

    def record_prefill(self, tokens: int, seconds: float) -> None:
        self._cheapest_prefills = sorted([*self._cheapest_prefills, (seconds / tokens, tokens)])[:2]
        if tokens >= _MIN_PREFILL_TOKENS:
            self._prefill_token_s = seconds / tokens

    def record_decode(self, tokens: int, seconds: float, drafted: bool) -> None:
        self._steps += 1
        measured = seconds / self._level_s
        if tokens in self._costs:
            known, readings, last_step = self._costs[tokens]
            change = 1 + (0.5 if measured < known else 0.2) * (measured / known - 1)  # noise only ever adds time
            is_stale = self._steps - last_step > _STALE_AFTER_STEPS
            own_change = change if is_stale else change**_OWN_SHARE if drafted else 1.0
            self._level_s *= change / own_change
            self._costs[tokens] = _Cost(known * own_change, readings + 1, self._steps)
        elif tokens in self._first_readings:
            self._costs[tokens] = _Cost(min(self._first_readings.pop(tokens) / self._level_s, measured), 1, self._steps)
        else:
            self._first_readings[tokens] = seconds
        if self._steps % 64 == 0:
            oldest = self._steps - _FORGET_AFTER_STEPS
            self._costs = {size: cost for size, cost in self._costs.items() if cost.last_step > oldest}

    def forget_decodes(self) -> None:
        self._costs.clear()
        self._first_readings.clear()

    def prefill_budget(self, streams_waiting: bool) -> int:
        if self.untimed:
            return _FIRST_PREFILL_TOKENS
        tokens = int((_STREAM_GAP_S if streams_waiting else _STEP_S) / self._prefill_token_s)
        return max(1, tokens // _MIN_PREFILL_TOKENS) * _MIN_PREFILL_TOKENS

    def decode_s(self, tokens: int) -> float:
        """The time of a step with logits for this many tokens: measured or judged by its neighbours, and hopeful."""
        known = self._costs
        if tokens in known:
            levels, readings, last_step = known[tokens]
            doubt = _DOUBT * min(1, 1 / readings + (self._steps - last_step) / _DOUBTED_AFTER_STEPS)
            return self._level_s * levels * (1 - doubt)
        below = max((size for size in known if size < tokens), default=0)
        above = min((size for size in known if size > tokens), default=0)
        nearest = below or above
        cost = known[nearest].levels * (1 + _UNMEASURED_TOKEN_COST * tokens) / (1 + _UNMEASURED_TOKEN_COST * nearest)
        if below and above:
            cost = min(cost, self._on_line(below, above, tokens))
        elif below > (least := min(known)):  # but for no less than tokens have added so far
            cost = max(cost, self._on_line(least, below, tokens))
        return max(self._level_s * cost, self._least_s(tokens))

    def _least_s(self, tokens: int) -> float:
        """A token never costs less than in a larger batch. One prefill alone may have been a warm-up."""
        if len(self._cheapest_prefills) < 2:
            return 0.0
        token_s, size = self._cheapest_prefills[0]
        return token_s * min(tokens, size)

    def _on_line(self, first: int, second: int, tokens: int) -> float:
        start, end = self._costs[first].levels, self._costs[second].levels
        return start + (end - start) * (tokens - first) / (second - first)
