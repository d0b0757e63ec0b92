"""The front's side of Ray Serve: one application for each node, whose one replica is held to that node.

Serve restarts a replica that dies. It never chooses between them, since the front has done that.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Mapping
from functools import cached_property
from typing import Any

import ray
from ray import serve

from pannier.cluster.link import Link
from pannier.cluster.ray.order import NAME_LABEL, Order
from pannier.cluster.ray.replica import Replica

_LOGGING = {"enable_access_log": False, "log_level": "WARNING"}


class _ServeLink:
    def __init__(self, name: str, handle: Any) -> None:
        self.name, self._handle = name, handle

    @cached_property
    def _send(self) -> Any:
        """A handle belongs to the event loop in which it is first used, so not to the thread that made the link."""
        return self._handle.send

    async def reports(self, epoch: int) -> AsyncGenerator[bytes]:
        stream = self._handle.options(method_name="reports", stream=True).remote(epoch)
        try:
            async for batch in stream:
                yield batch
        finally:
            stream.cancel()

    async def send(self, epoch: int, batch: bytes) -> None:
        await self._send.remote(epoch, batch)


class Replicas:
    """The directory of a cluster whose head runs on this machine."""

    def __init__(self, head: Order) -> None:
        ray.init(
            head.head_address,
            log_to_driver=False,
            configure_logging=False,
            _node_ip_address=head.own_ip,
            _temp_dir=head.folder,
        )
        logging.getLogger("ray.serve").disabled = True  # the front logs what happens to nodes, in its own words
        serve.start(proxy_location="Disabled", logging_config=_LOGGING)
        self._links: dict[str, Link] = {}

    def close(self) -> None:
        ray.shutdown()

    async def links(self) -> Mapping[str, Link]:
        return await asyncio.to_thread(self._follow_nodes)

    def _follow_nodes(self) -> dict[str, Link]:
        names = {node["NodeID"]: node["Labels"].get(NAME_LABEL) for node in ray.nodes() if node["Alive"]}
        for node_id in self._links.keys() - names.keys():
            serve.delete(node_id, _blocking=False)
            del self._links[node_id]
        for node_id, name in names.items():
            if name and node_id not in self._links:
                self._links[node_id] = _ServeLink(name, _deploy(node_id))
        return dict(self._links)


def _deploy(node_id: str) -> Any:
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}},
        max_ongoing_requests=64,  # one stream and one batch, and those of epochs that are being called off
        health_check_period_s=3,
        health_check_timeout_s=10,
        graceful_shutdown_timeout_s=0,
        logging_config=_LOGGING,
    )
    target = serve.RunTarget(deployment.bind(), name=node_id, route_prefix=None)
    return serve.run_many([target], wait_for_applications_running=False)[0]
