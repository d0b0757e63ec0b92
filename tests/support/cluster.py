"""A real cluster on Ray, each node on a machine of its own in a `Network`."""

import importlib.util
import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests.support.command import PANNIER
from tests.support.network import HEAD_IP, Network, NoNetworkError
from tests.support.server import Server, scratch_environment, wait_until

TOKEN = "0123456789abcdef" * 2
_KEPT = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "HOME", "TMPDIR", "OLLAMA_", "PANNIER_")


def clean(env):
    return {name: value for name, value in env.items() if name.startswith(_KEPT)}


@contextmanager
def pinned(cores):
    """Children that start within it keep to these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


class Head(Server):
    def __init__(self, folder, *options, **env):
        super().__init__(folder, PANNIER_CLUSTER_TOKEN=TOKEN, **env)
        self.env, self.arguments = clean(self.env), ("cluster", "head", HEAD_IP, *options)

    def nodes(self):
        """Whether each takes requests."""
        found = re.findall(r'pannier_node_up{node="(.*)"} (\d)', self.http.get("/metrics").text)
        return {name: up == "1" for name, up in found}

    def wait_for(self, *names):
        wait_until(lambda: all(self.nodes().get(name) for name in names), f"{names} to serve", 120)

    def resumed(self):
        return int(re.search(r'outcome="resumed"} (\d+)', self.http.get("/metrics").text)[1])

    def requests(self):
        """How many are open on each node that has a model loaded."""
        return {row["node"]: row["requests"] for row in self.http.get("/api/ps").json()["models"]}


class Node:
    """`pannier cluster join`."""

    def __init__(self, folder, name, host, cores=None, **env):
        self.folder, self.name, self.host, self.cores = folder, name, host, cores
        (folder / "home").mkdir(parents=True)
        self.env = clean(scratch_environment(folder, **{"PANNIER_CLUSTER_TOKEN": TOKEN} | env))
        self._frozen = []

    def start(self):
        command = [*PANNIER, "cluster", "join", HEAD_IP, "--name", self.name]
        with self.host.entered(), pinned(self.cores), (self.folder / "node.log").open("ab") as log:
            self.process = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def log(self):
        return (self.folder / "node.log").read_text()

    def family(self):
        return [] if self.process.poll() is not None else (it := psutil.Process(self.process.pid), *it.children(True))

    def kill(self):
        """Every process at once, as when the machine crashes."""
        self.freeze()
        _each(self._frozen, psutil.Process.kill)
        self.process.wait()

    def freeze(self):
        self._frozen = self.family()
        _each(self._frozen, psutil.Process.suspend)

    def thaw(self):
        _each(self._frozen, psutil.Process.resume)


def _each(processes, act):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            act(process)


class RayCluster(ExitStack):
    """Raises NoNetworkError where it cannot run. Keyword arguments are the environment of every machine."""

    def __init__(self, folder, *head_options, **env):
        super().__init__()
        self.folder, self.nodes, self._head_options, self._env = folder, {}, head_options, env

    def __enter__(self):
        if not importlib.util.find_spec("ray"):
            raise NoNetworkError("Ray is not installed")
        with ExitStack() as undo:
            undo.push(self)
            self.network = self.enter_context(Network())
            self._env["TMPDIR"] = self.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))  # short, for sockets
            self.head = self.enter_context(Head(self.folder / "head", *self._head_options, **self._env))
            undo.pop_all()
        return self

    def join(self, name, cores=None, **env):
        node = self.nodes[name] = Node(self.folder / name, name, self.network.add_host(), cores, **self._env | env)
        node.start()
        self.callback(node.kill)
        return node
