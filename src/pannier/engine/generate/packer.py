"""When a model's weights are packed: while it is idle, or else with a small share of the time."""

from collections.abc import Callable

from pannier.engine.schedule.step_costs import StepCosts

_WORK_BETWEEN_TURNS_S = 2.0


class Packer:
    def __init__(self, pack_some: Callable[[], bool], costs: StepCosts) -> None:
        """`pack_some` takes a short turn, and says whether it found anything to do."""
        self._pack_some, self._costs = pack_some, costs
        self._worked_s = 0.0
        self._has_packed = False

    def turn(self) -> bool:
        """Say whether to go on. At the end, what steps have cost no longer holds."""
        found = self._pack_some()
        if self._has_packed and not found:
            self._costs.forget_decodes()
        self._worked_s, self._has_packed = 0.0, found
        return found

    def decoded(self, seconds: float) -> None:
        """After a step without prefill, so that no first token waits."""
        self._worked_s += seconds
        if self._worked_s >= _WORK_BETWEEN_TURNS_S:
            self.turn()
