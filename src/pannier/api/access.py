"""Who may ask what. Pure decisions over settings and headers."""

import hashlib
import ipaddress
import re
from collections.abc import Iterable, Mapping

from pannier.api.failures import HttpError
from pannier.errors import PannierError
from pannier.settings import Settings

_LOCAL_ORIGIN = r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?"
_APP_ORIGINS = ("app://*", "file://*", "tauri://*", "vscode-webview://*", "vscode-file://*")
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")

_PUBLIC_PATHS = frozenset(("/", "/api/version", "/ui", "/ui/page.css", "/ui/page.js"))
_MANAGING_PREFIXES = ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete", "/api/prune", "/api/blobs")


def check_binding(settings: Settings) -> None:
    """Refuse to offer the server to a network by accident."""
    if not (settings.address.is_loopback or settings.api_keys or settings.admin_keys or settings.allow_unauthenticated):
        raise PannierError(
            f"OLLAMA_HOST is {settings.address.host}, so other machines could use and delete models without a key; "
            "set PANNIER_API_KEYS, or set PANNIER_ALLOW_UNAUTHENTICATED=1 if you trust the whole network"
        )


class Access:
    """The checks that every request passes before it is routed."""

    def __init__(self, settings: Settings, hostname: str) -> None:
        self._checks_host = settings.address.is_loopback
        self._names = {"", "localhost", hostname.lower(), settings.address.host.lower()}
        patterns = [re.escape(origin.rstrip("/")).replace(r"\*", ".*") for origin in (*settings.origins, *_APP_ORIGINS)]
        self._origins = re.compile("|".join([_LOCAL_ORIGIN, *patterns]), re.IGNORECASE)
        # Keys are compared by digest, so the time that a comparison takes says nothing about them.
        self._admins = _digests(settings.admin_keys)
        self._users = _digests(settings.api_keys) | self._admins
        self._open_to_use = not settings.api_keys and (settings.address.is_loopback or settings.allow_unauthenticated)
        self._open_to_manage = self._open_to_use and not settings.admin_keys

    def check_site(self, headers: Mapping[str, str]) -> None:
        """Keep out web pages from elsewhere, also those whose name was pointed at this machine."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if self._checks_host and not self._is_local(host):
            raise HttpError(403, "the Host header does not name this machine; connect to localhost")
        if origin is not None and origin.lower().partition("://")[2] != host and not self._origins.fullmatch(origin):
            raise HttpError(403, "requests from this origin are not allowed; list it in OLLAMA_ORIGINS")

    def authorize(self, path: str, headers: Mapping[str, str]) -> str:
        """Return who is asking: a short digest of a known key, or "" for anyone."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else "")
        known = _digests(offered) & self._users
        managing = path.startswith(_MANAGING_PREFIXES)
        if not (known or path in _PUBLIC_PATHS or (self._open_to_manage if managing else self._open_to_use)):
            raise HttpError(401, "a valid API key is required; send it as `Authorization: Bearer KEY` or `x-api-key`")
        if managing and not (self._open_to_manage or known & self._admins):
            raise HttpError(403, "this key may use models but not manage them; send one of PANNIER_ADMIN_KEYS")
        return min(known, default="")[:16]

    def _is_local(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if name in self._names or name.endswith(_LOCAL_SUFFIXES):
            return True
        try:
            return not ipaddress.ip_address(name).is_global
        except ValueError:
            return False


def _digests(keys: Iterable[str]) -> set[str]:
    return {hashlib.sha256(key.encode()).hexdigest() for key in keys if key}
