"""Recent responses, kept in memory so that a later request can refer to them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from pannier.errors import NotFoundError

BYTES_PER_OWNER = 64 * 2**20
_BYTES_PER_PIECE = 256  # what Python needs around one


class _Entry(NamedTuple):
    items: tuple[bytes, ...]  # JSON
    previous_id: str = ""

    def size(self) -> int:
        return _BYTES_PER_PIECE + sum(len(item) + _BYTES_PER_PIECE for item in self.items)


class ResponseStore:
    """Each owner has a share that no other can read or crowd. What was used longest ago leaves first."""

    def __init__(self, bytes_per_owner: int = BYTES_PER_OWNER) -> None:
        self._shares: dict[str, LRUCache[str, _Entry]] = defaultdict(lambda: LRUCache(bytes_per_owner, _Entry.size))

    def keep(
        self, owner: str, id: str, previous_id: str, inputs: Sequence[bytes], outputs: Mapping[str, bytes]
    ) -> bool:
        """Keep what a response adds to the previous one, and each output by its id. False if the whole is too large."""
        share, whole = self._shares[owner], _Entry((*inputs, *outputs.values()), previous_id)
        for key, entry in [*((key, _Entry((item,))) for key, item in outputs.items()), (id, whole)]:
            if entry.size() <= share.maxsize:
                share[key] = entry
        return id in share

    def recall(self, owner: str, id: str) -> list[bytes]:
        """One item, or the whole conversation up to the end of a response."""
        entries, wanted = [], id
        while wanted:
            if (entry := self._shares[owner].get(wanted)) is None:
                raise NotFoundError(
                    f"{id[:80]!r} is not stored: the server keeps recent responses in memory only, for the key that "
                    "made them; send the whole conversation in `input`, with `store` false"
                )
            entries.append(entry)
            wanted = entry.previous_id
        return [item for entry in reversed(entries) for item in entry.items]
