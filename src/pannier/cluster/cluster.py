"""Stands in for the fleet in the front, so that dialects, keys, templates and parsers know nothing of nodes."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from pannier.cluster import messages
from pannier.cluster.dispatcher import Dispatcher, Wish
from pannier.cluster.link import Directory
from pannier.cluster.remote_node import RemoteNode, Totals, log
from pannier.cluster.session import RoutedSession
from pannier.fleet import overview
from pannier.fleet.fleet import opened_requests
from pannier.fleet.session import Session
from pannier.fleet.status import Loaded, Stage
from pannier.fleet.tasks import Tasks, explained
from pannier.planner.plan import LoadOptions
from pannier.settings import Settings
from pannier.store.manifest import digest_hex
from pannier.store.model import StoredModel
from pannier.store.store import Store

_DIRECTORY_S, _TIDY_S = 0.5, 15.0
_LOST_LISTED_S = 3600.0
_PROBLEMS = {
    "serving": "",
    "draining": "It is draining, and takes no new requests.",
    "drained": "It has drained.",
    "lost": "It does not answer.",
}


class Cluster:
    def __init__(self, directory: Directory, settings: Settings, store: Store) -> None:
        self._directory, self._settings, self._store = directory, settings, store
        self._tasks = Tasks()
        self._dispatcher = Dispatcher(self._tasks)
        self._nodes = self._dispatcher.nodes
        self._followed: dict[str, tuple[RemoteNode, asyncio.Task[None]]] = {}  # by the directory's id
        self._sessions: dict[int, RoutedSession] = {}
        self._ids = itertools.count()
        self._totals = Totals()

    async def start(self) -> None:
        chores = (self._follow_directory, _DIRECTORY_S), (self._dispatcher.shrink, _TIDY_S), (self._list_blobs, _TIDY_S)
        for chore, period_s in chores:
            self._tasks.start(_repeat(chore, period_s), lambda _: None)

    async def close(self) -> None:
        await self._tasks.close()
        for node, task in self._followed.values():
            node.state = "drained"  # so that it is not reported as lost
            task.cancel()
        await asyncio.gather(*(task for _, task in self._followed.values()), return_exceptions=True)

    @asynccontextmanager
    async def open(
        self, model: StoredModel, options: LoadOptions, keep_alive_s: float | None, client: str = ""
    ) -> AsyncIterator[Session]:
        model.read_ahead()  # so that it can still be listed if it is deleted
        wish = Wish(model, self._settings.for_model(model.name), options, keep_alive_s, client)
        session = RoutedSession(next(self._ids), wish, self._dispatcher)
        self._sessions[session.id] = session
        opened_requests.get([]).append(session.id)
        outcome = "resumed"
        try:
            await session.connect()
            yield session
        except Exception:
            outcome = "failed"
            raise
        finally:
            self._totals.interrupted[outcome] += session.was_interrupted
            del self._sessions[session.id]
            session.release()

    async def unload(self, model: StoredModel) -> None:
        await asyncio.gather(*(node.unload(model) for node in self._nodes.values()))

    def loaded(self) -> list[Loaded]:
        return [loaded for node in self._nodes.values() for loaded in self._loaded_on(node)]

    async def nodes(self, *, wait: bool = False) -> list[overview.Node]:
        return [
            overview.Node(
                name, node.status.devices, list(map(overview.running, self._loaded_on(node))), _PROBLEMS[node.state]
            )
            for name, node in self._nodes.items()
        ]

    def stage(self, request_id: int) -> Stage | None:
        return session.stage if (session := self._sessions.get(request_id)) else None

    @property
    def interrupted(self) -> Counter[str]:
        return self._totals.interrupted

    @property
    def serving(self) -> dict[str, bool]:
        return {name: node.state == "serving" for name, node in self._nodes.items()}

    @property
    def queued(self) -> int:
        unplaced = sum(session.stage == "waiting" for session in self._sessions.values())
        return unplaced + sum(node.status.queued for node in self._nodes.values())

    @property
    def recoveries(self) -> Counter[str]:
        return self._totals.recoveries

    @property
    def snapshot_bytes(self) -> int:
        return sum(node.status.snapshot_bytes for node in self._nodes.values())

    def _loaded_on(self, node: RemoteNode) -> list[Loaded]:
        """The front knows at once of a request that has ended, and the node's status a moment later."""
        requests = Counter(lease.key for lease in node.leases.values() if not lease.is_opening)
        return [
            replace(Loaded(self._dispatcher.models[key], **facts), node=node.name, requests=requests[key])
            for key, facts in node.status.loaded.items()
        ]

    async def _follow_directory(self) -> None:
        links = await self._directory.links()
        for node_id in self._followed.keys() - links.keys():
            node, task = self._followed.pop(node_id)
            task.cancel()
            listed_s = 0 if node.state in ("draining", "drained") else _LOST_LISTED_S
            asyncio.get_running_loop().call_later(listed_s, self._dispatcher.forget, node)
        for node_id, link in links.items():
            if node_id not in self._followed:
                node = RemoteNode(link, self._store.blobs, self._totals, self._dispatcher.enlist)
                self._followed[node_id] = node, asyncio.create_task(node.follow())

    async def _list_blobs(self) -> None:
        """So that nodes free the blobs of models that are gone."""
        models = await asyncio.to_thread(self._store.models)
        digests = frozenset(digest_hex(layer.digest) for model in models for layer in model.manifest.blobs)
        for node in self._nodes.values():
            if node.is_linked and node.kept_blobs != digests:
                node.kept_blobs = digests
                node.order(messages.KeepBlobs(digests))


async def _repeat(chore: Callable[[], Awaitable[None]], period_s: float) -> None:
    while True:
        try:
            await chore()
        except Exception as error:
            log.warning("%s", explained(error))
        await asyncio.sleep(period_s)
