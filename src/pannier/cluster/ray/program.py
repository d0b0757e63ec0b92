"""Runs Ray's processes for one machine. They end with this program, and it ends with its parent or with any of them.

It builds Ray's node itself, since `ray start` joins no cluster unless Ray may look up its address by a public one.
"""

import os
import platform
import signal
import sys
import threading
import time
import traceback

import msgspec
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import GcsClient
from ray.exceptions import AuthenticationError

from pannier import __version__
from pannier.cluster.ray.order import NAME_LABEL, VERSION_LABEL, Order, Outcome
from pannier.errors import PannierError
from pannier.lifeline import take_input

_VERSIONS = f"pannier-{__version__}_ray-{ray.__version__}_python-{platform.python_version()}"
_OBJECT_STORE_BYTES = 512 << 20  # touched only as far as large messages need it


def main() -> None:
    threading.Thread(target=_end_with_parent, args=[take_input()], daemon=True).start()
    to_parent = os.dup(1)
    os.dup2(2, 1)
    order, node = msgspec.json.decode(sys.argv[1], type=Order), None
    try:
        node, outcome = _start(order), Outcome("started")
    except PannierError as error:
        outcome = Outcome("refused", str(error))
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome("failed", str(error).partition("\n")[0] or type(error).__name__)
    os.write(to_parent, msgspec.json.encode(outcome) + b"\n")
    while node and node.remaining_processes_alive():
        time.sleep(0.5)
    _end()


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    _end()


def _end() -> None:
    """This program leads a process group. Some of Ray's processes would outlive it by minutes."""
    if sys.platform == "linux":
        os.killpg(os.getpid(), signal.SIGKILL)


def _start(order: Order) -> Node:
    if not order.is_head:
        _check_head(order.head_address)
    parameters = RayParams(
        gcs_address=None if order.is_head else order.head_address,
        gcs_server_port=order.head_port if order.is_head else None,
        node_ip_address=order.own_ip,
        labels={NAME_LABEL: order.name, VERSION_LABEL: _VERSIONS},
        temp_dir=order.folder,
        num_cpus=0,
        num_gpus=0,
        resources={"TPU": 0},  # on finding one, Ray would ask Google's metadata service about it
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    return Node(parameters, head=order.is_head, shutdown_at_exit=False)


def _check_head(address: str) -> None:
    try:
        nodes = GcsClient(address=address).get_all_node_info(timeout=30).values()
    except AuthenticationError:
        raise PannierError(
            f"the head at {address} refused the token; run `pannier cluster token` there to see the right one"
        ) from None
    theirs = next((node.labels.get(VERSION_LABEL) for node in nodes if node.is_head_node), None)
    if theirs is None:
        raise ConnectionError("the head is still starting")
    if theirs != _VERSIONS:
        raise PannierError(f"the head at {address} runs {theirs} and this machine {_VERSIONS}; install the same here")


if __name__ == "__main__":
    main()
