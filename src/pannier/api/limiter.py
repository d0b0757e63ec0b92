"""Holds each key to its parallel requests and its tokens a minute. Pure."""

import math

from pannier.api.exchange import Exchange
from pannier.api.failures import RateLimitError
from pannier.api.keys.rules import Key
from pannier.errors import InvalidRequestError


class Limiter:
    """Tokens are a leaky bucket. An answer is never cut by it: what overflows delays the key's next request."""

    def __init__(self) -> None:
        self._open: dict[str, set[Exchange]] = {}  # by the key's hash
        self._buckets: dict[str, tuple[float, float]] = {}  # the tokens in each, and when that was

    def admit(self, exchange: Exchange, now: float) -> None:
        """Count one more answer of a request, or refuse it."""
        if (key := exchange.key) and (key.parallel or key.tokens_per_minute):
            held = self._open.setdefault(key.sha256, set())
            if 0 < key.parallel <= exchange.unfinished:
                raise InvalidRequestError(
                    f'the key "{key.name}" may have {key.parallel} answer(s) at once; ask for fewer choices or prompts'
                )
            if 0 < key.parallel <= sum(each.unfinished for each in held):
                raise RateLimitError(
                    f'the key "{key.name}" may have {key.parallel} request(s) at once; wait for one to end', 1
                )
            self.check_tokens(exchange, now)
            held.add(exchange)
        exchange.unfinished += 1

    def check_tokens(self, exchange: Exchange, now: float) -> None:
        """What the key's other open requests have used so far counts too."""
        if (key := exchange.key) and (limit := key.tokens_per_minute):
            others = self._open[key.sha256] - {exchange}
            used = self._level(key, now) + sum(each.computed_tokens for each in others)
            if used >= limit:
                wait_s = math.floor((used - limit) * 60 / limit) + 1
                raise RateLimitError(
                    f'the key "{key.name}" has used its {limit} tokens a minute; try again in {wait_s} s', wait_s
                )

    def settle(self, exchange: Exchange, now: float) -> None:
        """Charge a request, however it ended."""
        if (key := exchange.key) and exchange in self._open.get(key.sha256, ()):
            self._open[key.sha256].remove(exchange)
            if key.tokens_per_minute:
                self._buckets[key.sha256] = self._level(key, now) + exchange.computed_tokens, now

    def _level(self, key: Key, now: float) -> float:
        tokens, then = self._buckets.get(key.sha256, (0.0, now))
        return max(0.0, tokens - (now - then) * key.tokens_per_minute / 60)
