"""What `pannier cluster head` and `join` do to a machine."""

import importlib.util
import math
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from pannier.cluster.cluster import Cluster
from pannier.cluster.draining import DrainSignal
from pannier.cluster.ray import environment
from pannier.cluster.ray.order import Order
from pannier.cluster.ray.process import RayProcess
from pannier.cluster.remote_node import log
from pannier.errors import PannierError
from pannier.fleet.interface import MakeFleet
from pannier.settings import Settings

_RETRY_S = 2.0
_LAST_WORDS_S = 3.0  # for the server to store its usage


def require_ray() -> None:
    if not sys.platform.startswith("linux"):
        raise PannierError("a cluster runs on Linux only; to lend this machine's memory, see `pannier worker`")
    if importlib.util.find_spec("ray"):
        return
    if sys.version_info[:2] > (3, 14):
        raise PannierError(
            "a cluster needs Ray, which has a build for Python 3.14 and none for this Python; "
            "in a checkout, run `uv tool install --python 3.14 '.[cluster]'`"
        )
    raise PannierError("a cluster needs Ray; in a checkout, run `uv tool install --python 3.14 '.[cluster]'`")


@contextmanager
def heading(ip: str, port: int, name: str, token: str, settings: Settings) -> Iterator[MakeFleet]:
    """Run the cluster's head around a server."""
    _claim(ip, port)
    with _folder(token) as folder, closing(RayProcess(order := Order(ip, port, ip, True, name, str(folder)))) as ray:
        if (outcome := ray.outcome()).kind != "started":
            raise PannierError(f"the cluster's head did not start: {outcome.reason}")
        environment.enter_as_driver(folder)
        from pannier.cluster.ray.replicas import Replicas  # Ray reads its environment as it is imported

        with _ending_with(ray, folder), closing(Replicas(order)) as replicas:
            yield partial(Cluster, replicas)
            _drain(folder, settings)


def join(ip: str, port: int, name: str, token: str, settings: Settings, say: Callable[[str], None]) -> None:
    """Serve as a node, joining again whenever the head returns, until KeyboardInterrupt. Then drain."""
    while True:
        own_ip = _await_head(ip, port, say)
        with _folder(token) as folder, closing(RayProcess(Order(ip, port, own_ip, False, name, str(folder)))) as ray:
            outcome = ray.outcome()
            if outcome.kind == "refused":
                raise PannierError(outcome.reason)
            if outcome.kind == "started":
                try:
                    say(f"Joined the cluster at {ip}:{port} as {name}.")
                    ray.wait()
                except KeyboardInterrupt:
                    say("Draining; Ctrl+C stops at once.")
                    _drain(folder, settings)
                    return
        say(f"Joining failed: {outcome.reason}" if outcome.reason else "No longer in the cluster; joining again.")
        time.sleep(_RETRY_S)


@contextmanager
def _ending_with(ray: RayProcess, folder: Path) -> Iterator[None]:
    """Should Ray end, so does this process, with status 1. Calls into a dead Ray block, so no clean exit would come."""
    over, failing = threading.Event(), threading.Lock()

    def watch() -> None:
        ray.wait()
        with failing:
            if not over.is_set():
                log.error("A process of Ray has ended, so the cluster stops; start the head again.")
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(_LAST_WORDS_S)
                shutil.rmtree(folder, ignore_errors=True)
                os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        with failing:
            over.set()


@contextmanager
def _folder(token: str) -> Iterator[Path]:
    """Not in the cache: Ray makes sockets in it, whose paths must be short."""
    with tempfile.TemporaryDirectory(prefix="pannier-", ignore_cleanup_errors=True) as name:
        environment.prepare(Path(name), token)
        yield Path(name)


def _drain(folder: Path, settings: Settings) -> None:
    longest_s = settings.drain_timeout_s + settings.stall_timeout_s  # the second is for saving snapshots
    DrainSignal(folder).ask_and_wait(-1 if math.isinf(longest_s) else longest_s)


def _claim(ip: str, port: int) -> None:
    try:
        socket.create_server((ip, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise PannierError(
            f"cannot listen on {ip}:{port} ({reason}); give an address of this machine, and a port that is free"
        ) from None


def _await_head(ip: str, port: int, say: Callable[[str], None]) -> str:
    """Return this machine's address, as the head sees it."""
    said = False
    while True:
        try:
            with socket.create_connection((ip, port), _RETRY_S) as connection:
                return str(connection.getsockname()[0])
        except OSError as error:
            if not said:
                say(f"Waiting for a head at {ip}:{port} ({error.strerror or error}).")
            said = True
            time.sleep(_RETRY_S)
