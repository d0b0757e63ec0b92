"""A network that leads nowhere: namespaces with no default route, joined by a bridge. Ray runs only in here."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

_OWN = "/proc/thread-self/ns/net"  # a namespace belongs to a thread, and to the threads and children that it starts
HEAD_IP = "10.99.0.1"


class NoNetworkError(Exception):
    pass


@contextmanager
def _inside(namespace=None):
    """Move this thread to a namespace, or to a new one."""
    with Path(_OWN).open() as before:
        os.setns(namespace, os.CLONE_NEWNET) if namespace else os.unshare(os.CLONE_NEWNET)
        try:
            yield
        finally:
            os.setns(before, os.CLONE_NEWNET)


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True, capture_output=True)


class Network(ExitStack):
    """Within the `with`, this thread is on the head's machine."""

    def __enter__(self):
        if sys.platform != "linux" or not shutil.which("ip"):
            raise NoNetworkError("a network of its own needs Linux and the `ip` command")
        try:
            self.enter_context(_inside())
            _ip("link set lo up", "link add hub type bridge", f"address add {HEAD_IP}/24 dev hub", "link set hub up")
            self.hosts = []
            self.head = self._host(None)
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            raise NoNetworkError(f"no network namespace can be made here, which takes root: {error}") from None
        return self

    def add_host(self):
        number = len(self.hosts) + 2
        with _inside():
            host = self._host(f"port{number}")
        there = f"/proc/{os.getpid()}/fd/{host.namespace}"
        _ip(f"link add {host.port} type veth peer name eth0 netns {there}", f"link set {host.port} master hub up")
        with host.entered():
            _ip("link set lo up", f"address add 10.99.0.{number}/24 dev eth0", "link set eth0 up")
        self.hosts.append(host)
        return host

    def _host(self, port):
        namespace = os.open(_OWN, os.O_RDONLY)
        self.callback(os.close, namespace)
        return Host(namespace, port)


class Host:
    def __init__(self, namespace, port):
        self.namespace, self.port = namespace, port

    def entered(self):
        return _inside(self.namespace)

    def plug(self, *, plugged):
        """Unplugged, its packets vanish with no error at either end."""
        _ip(f"link set {self.port} {'master hub' if plugged else 'nomaster'}")

    def attempts_to_leave(self):
        """The kernel's count of connections and packets for which it had no route."""
        with self.entered():
            names, values = Path("/proc/thread-self/net/snmp").read_text().splitlines()[:2]
        return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])
