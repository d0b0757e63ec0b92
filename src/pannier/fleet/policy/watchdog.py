"""Tells a runner that has stalled from one that is slow, and from a server that was itself paused."""

_SLOW_FACTOR = 10  # how much longer than usual a step may take


class Watchdog:
    """It counts its ticks, not the clock: a tick that comes late says nothing about the runner."""

    def __init__(self) -> None:
        self._silent_s = 0.0
        self._slowest_s = 0.0
        self._warned = False

    def restart(self) -> None:
        self._silent_s = 0.0

    def progressed(self, *, slow_next: bool = False) -> None:
        self._slowest_s = max(self._silent_s, 0.99 * self._slowest_s)
        self._silent_s, self._warned = 0.0, slow_next

    def tick(self, interval_s: float, patience_s: float) -> bool:
        """Count an interval in which the runner had work, and say whether it has stalled."""
        self._silent_s += interval_s
        return self._silent_s > max(patience_s * (_SLOW_FACTOR if self._warned else 1), _SLOW_FACTOR * self._slowest_s)
