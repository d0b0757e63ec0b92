"""The way to a host: through which proxy, and trusting which authorities.

The HTTP libraries read the same variables, but fail on forms that other programs accept, even where no proxy applies.
"""

import ipaddress
import os
import ssl
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from urllib.parse import urlsplit

import certifi
import truststore

from pannier.errors import PannierError

_SCHEMES = {"http": "http", "https": "https", "socks": "socks5", "socks5": "socks5", "socks5h": "socks5"}
_PORTS = {"http": 80, "https": 443}


def proxy_for(url: str) -> str | None:
    """By the variables or, on macOS and Windows where none is set, by the system's settings."""
    if variables := urllib.request.getproxies_environment():
        return choose(url, variables)
    proxy = choose(url, urllib.request.getproxies())
    return None if proxy and urllib.request.proxy_bypass(urlsplit(url).hostname or "") else proxy


def described(url: str) -> str:
    """The host, and its proxy without the password."""
    host, proxy = urlsplit(url).hostname or "", proxy_for(url)
    return f"{host} through the proxy {urlsplit(proxy).netloc.rpartition('@')[2]}" if proxy else host


def choose(url: str, variables: Mapping[str, str]) -> str | None:
    """`variables` has the values of HTTP_PROXY and its like, under "http", "https", "all" and "no"."""
    target = urlsplit(url)
    host, port = (target.hostname or "").rstrip("."), target.port or _PORTS[target.scheme]
    exceptions = ["localhost", "127.0.0.0/8", "::1", "0.0.0.0", *variables.get("no", "").replace(",", " ").split()]
    key = next((key for key in (target.scheme, "all") if variables.get(key, "").strip()), None)
    if key is None or any(_covers(entry.lower(), host, port) for entry in exceptions):
        return None
    return _proxy_url(variables[key].strip(), f"{key.upper()}_PROXY")


@cache
def trust() -> ssl.SSLContext:
    """The system's authorities, and those that the variables name or else Mozilla's, since a system may have none."""
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    file = os.environ.get("SSL_CERT_FILE") or certifi.where()
    try:
        context.load_verify_locations(file, os.environ.get("SSL_CERT_DIR") or None)
    except OSError as error:
        raise PannierError(f"cannot read certificates from {file}; point SSL_CERT_FILE at a PEM file") from error
    return context


def _covers(entry: str, host: str, port: int) -> bool:
    """An entry is `*`, a range of addresses, or an address or a domain with an optional port."""
    with suppress(ValueError):
        network = ipaddress.ip_network(
            entry.replace("[", "").replace("]", "") if "]:" not in entry else "", strict=False
        )
        return ipaddress.ip_address(host) in network
    with suppress(ValueError):
        named = urlsplit(entry if "://" in entry else f"//{entry}")
        domain = (named.hostname or "").lstrip("*").strip(".")
        return entry == "*" or (f".{host}".endswith(f".{domain}") and named.port in (None, port))
    return False


def _proxy_url(text: str, variable: str) -> str:
    with suppress(ValueError, KeyError):
        parts = urlsplit(text if "://" in text else f"http://{text}")
        scheme = _SCHEMES[parts.scheme]
        default_port = ":1080" if parts.port is None and scheme == "socks5" else ""
        if parts.hostname:
            return f"{scheme}://{parts.netloc}{default_port}"
    # The value is not repeated: it may have a password.
    raise PannierError(
        f"the server's {variable} is no usable proxy; write it as http://HOST:PORT or socks5://HOST:PORT"
    )
