"""Puts the nodes' state to the pure functions in `routing`, and acts on what they say."""

import asyncio
import itertools
import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pannier.cluster import messages, routing
from pannier.cluster.remote_node import Lease, RemoteNode, log
from pannier.errors import BusyError, PannierError
from pannier.fleet.channel import RunnerLostError
from pannier.fleet.tasks import Tasks
from pannier.model_settings import ModelSettings
from pannier.planner.plan import LoadOptions
from pannier.store.model import StoredModel

NODE_WAIT_S = 30.0
_REFUSAL_S = 60.0  # for which a node that could not load a model is not asked to share it


@dataclass(slots=True)
class Wish:
    """What a request needs of a node."""

    model: StoredModel
    settings: ModelSettings
    options: LoadOptions
    keep_alive_s: float | None
    client: str
    prompt_tokens: int = 0
    blocks: Sequence[int] = ()


class Dispatcher:
    def __init__(self, tasks: Tasks) -> None:
        self.nodes: dict[str, RemoteNode] = {}  # by name, in the order of joining
        self.models: dict[Hashable, StoredModel] = {}  # as each was last asked for
        self._changed = asyncio.Event()
        self._tasks = tasks
        self._refused_until: dict[tuple[str, Hashable], float] = {}

    def enlist(self, node: RemoteNode) -> None:
        """A node that answers takes the place of a silent one of its name. Beside a live one, it gets a number."""
        if self.nodes.get(node.name) is not node:
            names = itertools.chain([node.name], (f"{node.name}-{number}" for number in itertools.count(2)))
            node.name = next(name for name in names if name not in self.nodes or not self.nodes[name].is_linked)
            self.nodes[node.name] = node
        self._changed.set()

    def forget(self, node: RemoteNode) -> None:
        if self.nodes.get(node.name) is node:
            del self.nodes[node.name]

    async def lease(self, wish: Wish, refusals: Mapping[str, PannierError]) -> Lease:
        """Ask the best node that has not refused. If no node serves, wait a while for one."""
        if not (candidates := self._candidates(wish, without=refusals)):
            if refusals:
                raise next(iter(refusals.values()))
            candidates = await self._await_candidates(wish)
        lease = self._open(self.nodes[routing.route(candidates, wish.prompt_tokens).name], wish)
        if not refusals:
            self._spread(wish)
        return lease

    def confirm(self, lease: Lease, wish: Wish) -> bool:
        """Whether the lease's node is still the best for the wish, now that it has a prompt."""
        candidates = [
            replace(each, requests=each.requests - 1) if each.name == lease.node.name else each
            for each in self._candidates(wish)
        ]
        if candidates:
            best = routing.route(candidates, wish.prompt_tokens)
            if best.name != lease.node.name and best.model == "loaded":
                return False
        lease.node.prefixes.add(wish.blocks)
        return True

    async def shrink(self) -> None:
        idle_s: dict[Hashable, dict[str, float]] = {}
        for node in self._serving():
            in_use = {lease.key for lease in node.leases.values()}
            for key in node.status.loaded:
                since = time.monotonic() - node.used_at.setdefault(key, time.monotonic())
                idle_s.setdefault(key, {})[node.name] = 0 if key in in_use else since
        surplus = [(self.nodes[name], key) for key in idle_s for name in routing.surplus(idle_s[key])]
        await asyncio.gather(*(node.unload(self.models[key]) for node, key in surplus))

    def _serving(self) -> list[RemoteNode]:
        return [node for node in self.nodes.values() if node.state == "serving"]

    def _candidates(self, wish: Wish, without: Collection[str] = ()) -> list[routing.Candidate]:
        return [_candidate(node, wish) for node in self._serving() if node.name not in without]

    async def _await_candidates(self, wish: Wish) -> list[routing.Candidate]:
        with suppress(TimeoutError):
            async with asyncio.timeout(NODE_WAIT_S):
                while not (candidates := self._candidates(wish)):
                    self._changed.clear()
                    await self._changed.wait()
                return candidates
        raise BusyError(f"no node has been ready for {NODE_WAIT_S:g} s; add one with `pannier cluster join`")

    def _open(self, node: RemoteNode, wish: Wish) -> Lease:
        model = self.models[wish.model.weights_key] = wish.model
        asked = messages.Model.of(model), wish.settings, wish.options, wish.keep_alive_s, wish.client
        node.prefixes.add(wish.blocks)
        return node.lease(model.weights_key, lambda lease_id: messages.Open(lease_id, *asked))

    def _spread(self, wish: Wish) -> None:
        key, now = wish.model.weights_key, time.monotonic()
        refusing = [name for name in self.nodes if self._refused_until.get((name, key), now) > now]
        wish = replace(wish, prompt_tokens=0, blocks=())
        if wish.keep_alive_s != 0 and (chosen := routing.spread(self._candidates(wish, without=refusing))):
            log.info("%s is busy, so node %s loads it too.", wish.model.name, chosen.name)

            def refused(error: PannierError) -> None:
                self._refused_until[chosen.name, key] = time.monotonic() + _REFUSAL_S
                log.warning("Node %s cannot share %s: %s", chosen.name, wish.model.name, error)

            self._tasks.start(_load(self._open(self.nodes[chosen.name], wish)), refused)


async def _load(lease: Lease) -> None:
    try:
        with suppress(RunnerLostError):
            await lease.opened()
    finally:
        lease.node.release(lease)


def _candidate(node: RemoteNode, wish: Wish) -> routing.Candidate:
    key, status = wish.model.weights_key, node.status
    is_asked = key not in status.loaded and any(lease.key == key for lease in node.leases.values())
    devices = [device for device in status.devices if not device.shares_host]
    accelerators = [device for device in devices if device.kind != "host"]
    return routing.Candidate(
        node.name,
        len(node.leases),
        "loaded" if key in status.loaded else "loading" if is_asked else "absent",
        node.prefixes.cached_tokens(wish.blocks),
        has_room=sum(device.free_bytes for device in accelerators or devices) >= wish.model.size,
        had_model=key in node.used_at,
    )
