"""The Serve replica: a node, with the settings of the command that joined its machine."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pannier.cluster.draining import DrainSignal
from pannier.cluster.local_node import LocalNode
from pannier.cluster.ray.environment import restore_in_replica
from pannier.settings import Settings


class Replica:
    def __init__(self) -> None:
        self._drain = DrainSignal(restore_in_replica())
        self._node = LocalNode(Settings.from_env())
        self._life = asyncio.get_running_loop().create_task(self._live())

    async def reports(self, epoch: int) -> AsyncGenerator[bytes]:
        async with aclosing(self._node.reports(epoch)) as batches:
            async for batch in batches:
                yield batch

    async def send(self, epoch: int, batch: bytes) -> None:
        await self._node.send(epoch, batch)

    async def check_health(self) -> None:
        """Serve calls this. It is answered only while the node's event loop turns."""
        if self._life.done():
            self._life.result()

    async def _live(self) -> None:
        with self._drain.serving():
            await self._node.start()
            await self._drain.asked()
            await self._node.drain()
