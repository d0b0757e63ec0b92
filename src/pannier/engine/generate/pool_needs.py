"""Tells the server when the pool becomes too small or ceases to be, and now and then that it still is."""

import time

from pannier.engine.ipc.pipe import Pipe
from pannier.engine.ipc.protocol import PoolShort

_ASK_AGAIN_S = 5.0
_NO_NEED = PoolShort(0, 0)


class PoolNeeds:
    def __init__(self, pipe: Pipe) -> None:
        self._pipe = pipe
        self._asked, self._asked_at = _NO_NEED, 0.0

    def note(self, wanted_tokens: int, required_tokens: int) -> None:
        asked = self._asked
        if not (wanted_tokens or asked.wanted_tokens):
            return
        changed = required_tokens != asked.required_tokens or bool(wanted_tokens) != bool(asked.wanted_tokens)
        if changed or time.monotonic() - self._asked_at > _ASK_AGAIN_S:
            self._asked, self._asked_at = PoolShort(wanted_tokens, required_tokens), time.monotonic()
            self._pipe.send(self._asked)

    def answered(self) -> None:
        self._asked = _NO_NEED
