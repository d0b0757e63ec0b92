"""What the front and a node say to each other. They run the same version and trust each other, so it is pickled.

A lease is one request's hold on a model at a node. Within it, the front speaks the runner's own protocol.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from msgspec import Struct, field

from pannier.engine.ipc import protocol
from pannier.engine.ipc.work import Facts
from pannier.fleet import channel
from pannier.fleet.status import Stage
from pannier.model_settings import ModelSettings
from pannier.planner.plan import Device, LoadOptions
from pannier.store.blobs import Blobs
from pannier.store.model import StoredModel
from pannier.store.names import Name
from pannier.store.trees import Entry

HEARTBEAT_S = 0.5


class Model(Struct, frozen=True):
    name: Name
    manifest: bytes

    @classmethod
    def of(cls, stored: StoredModel) -> Model:
        return cls(stored.parsed_name, stored.manifest_bytes)

    def stored_in(self, blobs: Blobs) -> StoredModel:
        """Only the front has a file for the name."""
        return StoredModel(self.name, self.manifest, {}, Entry("", (), 0.0), blobs)


class Open(Struct, frozen=True):
    lease: int
    model: Model
    settings: ModelSettings
    options: LoadOptions
    keep_alive_s: float | None
    client: str


class Command(Struct, frozen=True):
    lease: int
    command: protocol.Command


class Close(Struct, frozen=True):
    lease: int


class Unload(Struct, frozen=True):
    id: int
    model: Model


class BlobPiece(Struct, frozen=True):
    """Answers a ReadBlob."""

    id: int
    data: bytes | protocol.Refused


class KeepBlobs(Struct, frozen=True):
    """The front's models have no blobs but these."""

    digests: frozenset[str]


type Order = Open | Command | Close | Unload | BlobPiece | KeepBlobs


class Opened(Struct, frozen=True):
    lease: int
    facts: Facts
    context_tokens: int


class NotOpened(Struct, frozen=True):
    lease: int
    refusal: protocol.Refused


class Result(Struct, frozen=True):
    lease: int
    channel_id: int
    result: channel.Result | None  # None: the runner was lost, and the node's next one can be asked


class Unloaded(Struct, frozen=True):
    id: int


class ReadBlob(Struct, frozen=True):
    id: int
    digest: str
    offset: int
    size: int


class Logged(Struct, frozen=True):
    level: int
    text: str


class Status(Struct, frozen=True):
    """Also the heartbeat."""

    draining: bool = False
    loaded: dict[Hashable, dict[str, Any]] = {}  # by weights: a `Loaded`, less the model, which the front has
    stages: dict[int, Stage | None] = {}  # by lease
    devices: list[Device] = []
    queued: int = 0
    snapshot_bytes: int = 0
    recoveries: Counter[str] = field(default_factory=Counter)
    interrupted: Counter[str] = field(default_factory=Counter)


type Report = Opened | NotOpened | Result | Unloaded | ReadBlob | Logged | Status
