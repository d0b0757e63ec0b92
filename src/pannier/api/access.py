"""Who may ask what. Pure decisions over settings and headers."""

import ipaddress
import re
from collections.abc import Mapping

from pannier.api.failures import HttpError
from pannier.api.keys.rules import Key, Keys, digest
from pannier.errors import PannierError
from pannier.settings import Settings

_LOCAL_ORIGIN = r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:\d+)?"
_APP_ORIGINS = ("app://*", "file://*", "tauri://*", "vscode-webview://*", "vscode-file://*")
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")

_PUBLIC_PATHS = frozenset(("/", "/api/version", "/health", "/metrics/load", "/ui", "/ui/"))
_PUBLIC_PREFIX = "/ui/page/"
_MANAGING_PREFIXES = (
    *("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete", "/api/prune", "/api/blobs"),
    *("/api/keys", "/ui/offer"),
)


def environment_keys(settings: Settings) -> Keys:
    """Each is named by the start of its hash. A private server's has one name, so that its usage adds up."""
    admins = set(map(digest, settings.admin_keys))
    return {
        sha256: Key("private-server" if settings.is_private else sha256[:8], sha256, "", sha256 in admins)
        for sha256 in map(digest, (*settings.admin_keys, *settings.api_keys))
    }


def check_binding(settings: Settings, stored: Keys | None) -> None:
    """Refuse to offer the server to a network by accident."""
    has_keys = stored is not None or environment_keys(settings)
    if not (settings.address.is_loopback or has_keys or settings.allow_unauthenticated):
        raise PannierError(
            f"the server would listen on {settings.address.host}, where other machines could use and delete models "
            "without a key; run `pannier keys add NAME --admin` first, or set PANNIER_API_KEYS, "
            "or set PANNIER_ALLOW_UNAUTHENTICATED=1 if you trust the whole network"
        )


class Access:
    """The checks that every request passes before it is routed."""

    def __init__(self, settings: Settings, hostname: str) -> None:
        self._checks_host = settings.address.is_loopback
        self._names = {"", "localhost", hostname.lower(), settings.address.host.lower()}
        patterns = [re.escape(origin.rstrip("/")).replace(r"\*", ".*") for origin in (*settings.origins, *_APP_ORIGINS)]
        self._origins = re.compile("|".join([_LOCAL_ORIGIN, *patterns]), re.IGNORECASE)
        self._keys = environment_keys(settings)
        trusts_anyone = settings.address.is_loopback or settings.allow_unauthenticated
        self._open_by_settings = trusts_anyone and not settings.api_keys

    def check_site(self, headers: Mapping[str, str]) -> None:
        """Keep out web pages from elsewhere, also those whose name was pointed at this machine."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if self._checks_host and not self._is_local(host):
            raise HttpError(403, "the Host header does not name this machine; connect to localhost")
        if headers.get("sec-fetch-site") == "same-origin":  # the server's own page, behind a proxy that rewrites Host
            return
        if origin is not None and origin.lower().partition("://")[2] != host and not self._origins.fullmatch(origin):
            raise HttpError(403, "requests from this origin are not allowed; list it in OLLAMA_ORIGINS")

    def identify(self, headers: Mapping[str, str], stored: Keys | None) -> Key | None:
        """The known key among those offered. Keys are looked up by hash, so the time taken says nothing about them."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = (headers.get("x-api-key", ""), bearer.strip() if scheme.lower() == "bearer" else "")
        hashes = [digest(secret) for secret in offered if secret]
        known = [key for keys in (self._keys, stored or {}) for sha256 in hashes if (key := keys.get(sha256))]
        return max(known, key=lambda key: key.admin, default=None)

    def may_manage(self, key: Key | None, stored: Keys | None) -> bool:
        return key.admin if key else self._is_open(stored) and not self._keys

    def authorize(self, path: str, key: Key | None, stored: Keys | None) -> None:
        if path in _PUBLIC_PATHS or path.startswith(_PUBLIC_PREFIX):
            return
        may_use = key is not None or self._is_open(stored)
        if self.may_manage(key, stored) or (may_use and not path.startswith(_MANAGING_PREFIXES)):
            return
        if key:
            raise HttpError(403, "this key may use models but not manage them or the keys; send an admin key")
        raise HttpError(401, "a valid API key is required; send it as `Authorization: Bearer KEY` or `x-api-key`")

    def _is_open(self, stored: Keys | None) -> bool:
        """A server that has ever stored a key stays closed, even when the last one is removed."""
        return self._open_by_settings and stored is None

    def _is_local(self, host: str) -> bool:
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if name in self._names or name.endswith(_LOCAL_SUFFIXES):
            return True
        try:
            return not ipaddress.ip_address(name).is_global
        except ValueError:
            return False
