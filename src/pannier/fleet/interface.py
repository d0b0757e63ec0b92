"""What the server asks of whatever runs its models: this machine's fleet, or a cluster of them."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from pannier.fleet.overview import Node
from pannier.fleet.session import Session
from pannier.fleet.status import Loaded, Stage
from pannier.planner.plan import LoadOptions
from pannier.settings import Settings
from pannier.store.model import StoredModel
from pannier.store.store import Store


class FleetLike(Protocol):
    async def start(self) -> None: ...

    async def close(self) -> None: ...

    def open(
        self, model: StoredModel, options: LoadOptions, keep_alive_s: float | None, client: str = ""
    ) -> AbstractAsyncContextManager[Session]: ...

    async def unload(self, model: StoredModel) -> None: ...

    def loaded(self) -> list[Loaded]: ...

    async def nodes(self, *, wait: bool = False) -> list[Node]: ...

    def stage(self, request_id: int) -> Stage | None: ...

    @property
    def interrupted(self) -> Counter[str]: ...

    @property
    def serving(self) -> dict[str, bool]:
        """Whether each node takes requests, by its name. A single machine's is empty."""
        ...

    @property
    def queued(self) -> int: ...

    @property
    def recoveries(self) -> Counter[str]: ...

    @property
    def snapshot_bytes(self) -> int: ...


type MakeFleet = Callable[[Settings, Store], FleetLike]
