"""The HTTP client of every command. It rests on urllib because importing httpx takes longer than `list` does."""

import errno
import json
import ssl
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib import request
from urllib.error import URLError

from pannier import __version__
from pannier.address import Address
from pannier.cli import model_names
from pannier.errors import NotFoundError, PannierError

Json = dict[str, Any]

_NOBODY_LISTENS = (errno.ECONNREFUSED, errno.EADDRNOTAVAIL)


class NoServerError(PannierError):
    """Nothing listens at the address."""


class Client:
    """Calls one server. It follows no redirect, so the key goes nowhere else."""

    def __init__(self, address: Address, key: str | None = None) -> None:
        self.url, self.key = address.url, key
        self._headers = {"User-Agent": f"pannier/{__version__}"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._opener = request.OpenerDirector()
        self._opener.add_handler(request.HTTPSHandler() if address.scheme == "https" else request.HTTPHandler())
        if not address.is_loopback:
            self._opener.add_handler(request.ProxyHandler())
            self._opener.add_handler(request.UnknownHandler())

    def pannier_version(self, timeout_s: float | None = 10) -> str | None:
        """Return the server's version, or None if it is another program."""
        with self._open("HEAD", "/", timeout_s=timeout_s) as response:
            program, _, version = response.headers.get("Server", "").partition("/")
        return version if program == "pannier" else None

    def call(self, method: str, route: str, body: Json | None = None) -> Json:
        try:
            with self._send(method, route, body) as response:
                return self._decode(response.read() or b"{}")
        except NotFoundError as error:
            name = body and (body.get("source") or body.get("from") or body.get("model"))
            raise NotFoundError(f"{error}{self.suggestion(name) if name else ''}") from None

    def suggestion(self, model: str) -> str:
        """Words that name the stored models which are near to this one, if any are."""
        try:
            stored = self.call("GET", "/api/tags").get("models") or []
        except PannierError:
            return ""
        return model_names.suggestion(model, (each["name"] for each in stored))

    def stream(self, route: str, body: Json) -> Generator[Json]:
        """Yield each line of the reply. A stream that stops before its last line is an error."""
        with self._send("POST", route, body) as response:
            chunk: Json = {}
            for line in response:
                if line.strip():
                    yield (chunk := self._decode(line))
            if not chunk.get("done") and chunk.get("status") != "success":
                raise PannierError(f"the server at {self.url} broke its reply off; see the server's log")

    def has_blob(self, digest: str) -> bool:
        with self._open("HEAD", f"/api/blobs/{digest}") as response:
            if response.status != 404:
                self._check(response)
            return response.status != 404

    def upload_blob(self, digest: str, size: int, blocks: Iterable[bytes]) -> None:
        headers = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        with self._open("POST", f"/api/blobs/{digest}", blocks, headers) as response:
            self._check(response)

    @contextmanager
    def _send(self, method: str, route: str, body: Json | None) -> Iterator[HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        with self._open(method, route, data, {"Content-Type": "application/json"}) as response:
            self._check(response)
            yield response

    @contextmanager
    def _open(
        self,
        method: str,
        route: str,
        data: bytes | Iterable[bytes] | None = None,
        headers: dict[str, str] | None = None,
        timeout_s: float | None = None,
    ) -> Iterator[HTTPResponse]:
        message = request.Request(self.url + route, data, self._headers | (headers or {}), method=method)
        try:
            with self._opener.open(message, timeout=timeout_s) as response:
                yield response
        except (OSError, HTTPException) as error:
            raise self._explain(error.reason if isinstance(error, URLError) else error) from None

    def _explain(self, cause: BaseException | str) -> PannierError:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return PannierError(
                f"the certificate of {self.url} is not trusted ({cause.verify_message}); "
                "if it is your own, set SSL_CERT_FILE to it"
            )
        if isinstance(cause, OSError) and cause.errno in _NOBODY_LISTENS:
            return NoServerError(f"no server is listening at {self.url}; run `pannier serve` there or set OLLAMA_HOST")
        return PannierError(
            f"the connection to {self.url} failed ({cause}); "
            "check that the server runs, and the scheme and port in OLLAMA_HOST"
        )

    def _check(self, response: HTTPResponse) -> None:
        if response.status < 300:
            return
        try:
            message = str(json.loads(response.read())["error"])
        except ValueError, KeyError, TypeError:
            message = f"the server at {self.url} answered {response.status} {response.reason}"
        if response.status in (401, 403):
            message += " (this command sends the key in PANNIER_API_KEY)"
        raise (NotFoundError if response.status == 404 else PannierError)(message)

    def _decode(self, data: bytes) -> Json:
        try:
            value = json.loads(data)
        except ValueError:
            value = None
        if not isinstance(value, dict):
            raise PannierError(f"the reply from {self.url} is not Ollama's JSON; check OLLAMA_HOST")
        if "error" in value:
            raise PannierError(str(value["error"]))
        return value
