"""The sockets that the server listens on: its own, or those that systemd keeps open across its restarts."""

import errno
import os
import socket

from pannier.address import Address
from pannier.errors import PannierError

_FIRST_INHERITED = 3


def listen(address: Address) -> socket.socket:
    host, port = address.host, address.port
    try:
        family, *_, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 where there is both
        return socket.create_server(place, family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PannierError(
                f"port {port} on {host} is already in use, perhaps by Ollama or another Pannier; "
                f"stop that server, or choose another port with OLLAMA_HOST={host}:PORT"
            ) from None
        raise PannierError(f"cannot listen on {host}, port {port}: {error.strerror}; check OLLAMA_HOST") from None


def inherited() -> list[socket.socket]:
    """The sockets of socket activation, if they are meant for this process. Its children get none of them."""
    pid, count, _ = (os.environ.pop(f"LISTEN_{name}", "") for name in ("PID", "FDS", "FDNAMES"))
    if pid != str(os.getpid()) or not count.isdecimal():
        return []
    return [_adopt(_FIRST_INHERITED + index) for index in range(int(count))]


def widest_address(listeners: list[socket.socket]) -> Address:
    """The one that decides who can reach the server, whatever OLLAMA_HOST says."""
    return min((Address("http", *each.getsockname()[:2]) for each in listeners), key=lambda each: each.is_loopback)


def _adopt(descriptor: int) -> socket.socket:
    refusal = PannierError(
        "socket activation passed something other than a listening TCP socket; "
        "give the socket unit ListenStream=ADDRESS:PORT, and no Accept=yes"
    )
    try:
        listener = socket.socket(fileno=descriptor)
    except OSError:
        raise refusal from None
    listener.set_inheritable(False)
    is_tcp = listener.family in (socket.AF_INET, socket.AF_INET6) and listener.type == socket.SOCK_STREAM
    if not (is_tcp and listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)):
        raise refusal
    return listener
