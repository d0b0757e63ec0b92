"""What can happen to the fleet."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from pannier.errors import PannierError
from pannier.fleet.policy.room import Room
from pannier.fleet.policy.state import Key
from pannier.planner.plan import Device, LoadOptions


class Event(Struct, frozen=True):
    pass


class Tick(Event, frozen=True):
    """The time of the latest WakeAt has come."""


class Arrived(Event, frozen=True):
    request_id: int
    key: Key
    name: str
    client: str
    options: LoadOptions
    keep_alive_s: float | None
    pinned: bool


class Resumed(Event, frozen=True):
    """A request whose runner is gone has more to ask."""

    request_id: int


class Progressed(Event, frozen=True):
    """A request that had lost a runner has got a fair number of tokens from the next."""

    request_id: int


class Left(Event, frozen=True):
    """A request is over, however it ended."""

    request_id: int
    failed: bool = False


class UnloadAsked(Event, frozen=True):
    key: Key


class FilesOpened(Event, frozen=True):
    key: Key
    error: PannierError | None = None


class Searched(Event, frozen=True):
    outcome: Room | PannierError | None


class Ready(Event, frozen=True):
    """A runner has loaded, or has moved to its larger pool."""

    key: Key


class PoolShort(Event, frozen=True):
    key: Key
    wanted_tokens: int
    required_tokens: int


class Repaid(Event, frozen=True):
    key: Key


class Exited(Event, frozen=True):
    """A runner's process has been reaped, so its memory is back."""

    key: Key
    cause: Literal["crash", "stall"]  # unless it was told to stop
    fate: str  # as it reads after "the runner"
    reason: str = ""  # for the user, if another try at a load would only fail in the same way
    device_id: str | None = None  # to blame
    working: Collection[int] = ()  # the requests that it had work of


class SnapshotSaved(Event, frozen=True):
    key: Key
    snapshot_id: str
    size: int
    host: Device


class SnapshotUsed(Event, frozen=True):
    snapshot_id: str


class SnapshotsDiscarded(Event, frozen=True):
    snapshot_ids: list[str]
