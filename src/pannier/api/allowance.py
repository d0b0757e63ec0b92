"""Bounds the memory that large request bodies hold together, from their first byte to the end of their replies."""

from pannier.errors import BusyError
from pannier.units import format_size

TOTAL_BYTES = 2**30
LARGE_BYTES = 2**20  # a body up to this size is always taken


class Allowance:
    def __init__(self) -> None:
        self._held: dict[object, int] = {}

    def hold(self, holder: object, size: int) -> None:
        """Count a body at the size that it has reached."""
        if size > LARGE_BYTES:
            self._held[holder] = max(size, self._held.get(holder, 0))
            if sum(self._held.values()) > TOTAL_BYTES:
                self.release(holder)
                raise BusyError(
                    f"the bodies of the open requests have reached {format_size(TOTAL_BYTES)} together; "
                    "send this one again when some have been answered"
                )

    def release(self, holder: object) -> None:
        self._held.pop(holder, None)
