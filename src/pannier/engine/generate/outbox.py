"""Decides when tokens are sent. Each message wakes the server and a client, which then compete with the next step."""

from pannier.engine.ipc.work import Output

_FRAME_S = 1 / 30  # no reader sees tokens arrive faster than a screen shows them


class Outbox:
    def __init__(self) -> None:
        self._outputs: list[tuple[int, Output]] = []
        self._held_s = 0.0
        self.is_due = False  # another step like the last would hold tokens for longer than a frame

    def add(self, outputs: list[tuple[int, Output]], step_s: float) -> None:
        self._outputs += outputs
        self._held_s += step_s
        self.is_due = self._held_s + step_s > _FRAME_S

    def take(self) -> list[tuple[int, Output]]:
        outputs, self._outputs, self._held_s, self.is_due = self._outputs, [], 0.0, False
        return outputs
