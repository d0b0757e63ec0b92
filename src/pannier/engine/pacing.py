"""What steps have cost on this machine, and the sizes that follow from it."""

_STREAM_GAP_S = 0.4  # the longest that a prompt should hold up running answers
_STEP_S = 3.0  # and the longest step, which bounds how soon a new or cancelled request is noticed
_FIRST_PROMPT_TOKENS = 256
_MIN_PROMPT_TOKENS = 64  # below this the CPU's attention is not tiled, and several times slower
_UNMEASURED_TOKEN_COST = 0.1  # of a whole step; low, so that larger batches get tried
_FORGET_AFTER_STEPS = 1000  # costs drift with the depth of the cache, and one bad reading must not stay


class Pace:
    def __init__(self) -> None:
        self._prompt_token_s = 0.0
        self._answer_s: dict[int, tuple[float, int]] = {}  # by batch size: seconds, and the step that measured them
        self._steps = 0

    @property
    def untimed(self) -> bool:
        return not self._prompt_token_s

    def record_prompt(self, tokens: int, seconds: float) -> None:
        if tokens >= _MIN_PROMPT_TOKENS:
            self._prompt_token_s = seconds / tokens

    def record_answers(self, tokens: int, seconds: float) -> None:
        self._steps += 1
        known, _ = self._answer_s.get(tokens, (seconds, 0))
        self._answer_s[tokens] = known + (0.5 if seconds < known else 0.1) * (seconds - known), self._steps
        if self._steps % 64 == 0:
            oldest = self._steps - _FORGET_AFTER_STEPS
            self._answer_s = {size: entry for size, entry in self._answer_s.items() if entry[1] > oldest}

    def prompt_budget(self, streams_waiting: bool) -> int:
        if self.untimed:
            return _FIRST_PROMPT_TOKENS
        tokens = int((_STREAM_GAP_S if streams_waiting else _STEP_S) / self._prompt_token_s)
        return max(1, tokens // _MIN_PROMPT_TOKENS) * _MIN_PROMPT_TOKENS

    def answer_seconds(self, tokens: int) -> float:
        """The time of a step that has logits for this many tokens: measured, or else judged by its neighbours."""
        known = self._answer_s
        if tokens in known:
            return known[tokens][0]
        below = max((size for size in known if size < tokens), default=0)
        above = min((size for size in known if size > tokens), default=0)
        if below and above:
            return known[below][0] + (known[above][0] - known[below][0]) * (tokens - below) / (above - below)
        nearest = below or above
        scale = known[nearest][0] / (1 + _UNMEASURED_TOKEN_COST * nearest) if nearest else 1.0
        return scale * (1 + _UNMEASURED_TOKEN_COST * tokens)
