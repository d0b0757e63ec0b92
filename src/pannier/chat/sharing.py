"""Who uses each model, so that one key cannot take it away from the others. Pure."""

from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(slots=True)
class _Use:
    keep_alive_s: float
    open_requests: int = 0
    ended_at: float = 0.0

    def left_s(self, now: float) -> float:
        return self.keep_alive_s if self.open_requests else self.ended_at + self.keep_alive_s - now

    def lasts(self, now: float) -> bool:
        return bool(self.open_requests) or self.left_s(now) > 0


class Sharing:
    """A client uses a model while it has a request open, and then for the keep-alive that it asked for."""

    def __init__(self, keep_alive_s: float) -> None:
        self._default_s = keep_alive_s
        self._uses: dict[Hashable, dict[str, _Use]] = {}  # by weights, then by client

    def begin(self, model: Hashable, client: str, keep_alive_s: float | None) -> None:
        use = self._uses.setdefault(model, {}).setdefault(client, _Use(self._default_s))
        use.open_requests += 1
        if keep_alive_s is not None:
            use.keep_alive_s = keep_alive_s

    def end(self, model: Hashable, client: str, now: float) -> None:
        use = self._uses[model][client]
        use.open_requests, use.ended_at = use.open_requests - 1, now
        self._uses[model] = {name: each for name, each in self._uses[model].items() if each.lasts(now)}

    def unloaded(self, model: Hashable) -> None:
        """Only those that wait for it still use it."""
        self._uses[model] = {name: use for name, use in self._uses.get(model, {}).items() if use.open_requests}

    def wanted_s(self, model: Hashable, besides: str, now: float) -> float | None:
        """How long the other clients want a model to stay when idle, or None if none of them uses it."""
        others = [use for name, use in self._uses.get(model, {}).items() if name != besides and use.lasts(now)]
        return max((use.left_s(now) for use in others), default=None)
