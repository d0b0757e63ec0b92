"""Where a server listens, in the spellings of OLLAMA_HOST."""

import ipaddress
import re
from dataclasses import dataclass, replace
from typing import Self

_DEFAULT_PORTS = {"": 11434, "http": 80, "https": 443}
_HOST_AND_PORT = re.compile(
    r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>(?:[\w-]{1,63}(?:\.|(?![\w-])))*))(?::(?P<port>[^:]*))?", re.ASCII
)


@dataclass(frozen=True, slots=True)
class Address:
    """The place that the server binds and the client calls."""

    scheme: str = "http"
    host: str = "127.0.0.1"
    port: int = 11434
    prefix: str = ""  # the client puts it before each route, for a server behind a proxy

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `host`, `host:port`, `:port`, an IPv6 address or a URL. Raises ValueError."""
        scheme, _, rest = text.rpartition("://")
        scheme = scheme.lower()
        if scheme not in _DEFAULT_PORTS:
            raise ValueError(f"the scheme {scheme!r} is neither http nor https")
        authority, _, path = rest.partition("/")
        if not authority or not re.fullmatch(r"[!-~]*", path):
            raise ValueError("write it as host:port, or as a URL with a host and no spaces")
        host, port = split_host(authority)
        prefix = f"/{path}".rstrip("/")
        return cls(scheme or "http", host or "0.0.0.0", _DEFAULT_PORTS[scheme] if port is None else port, prefix)

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.prefix}"

    @property
    def is_loopback(self) -> bool:
        ip = _ip(self.host)
        return ip.is_loopback if ip else self.host == "localhost"

    def reachable(self) -> Self:
        """The address to call: a server on every interface is reached over loopback."""
        return replace(self, host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))


def split_host(text: str) -> tuple[str, int | None]:
    """Split `host[:port]`, where the host may be empty or IPv6. Raises ValueError."""
    if _ip(text):
        return text.lower(), None
    match = _HOST_AND_PORT.fullmatch(text)
    if not match or (match["ipv6"] and not _ip(match["ipv6"])):
        raise ValueError("write it as host, host:port or [ipv6]:port")
    port = match["port"]
    if port and not (port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
        raise ValueError(f"the port {port!r} is not a number from 0 to 65535")
    return (match["ipv6"] or match["name"]).lower(), int(port) if port else None


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
