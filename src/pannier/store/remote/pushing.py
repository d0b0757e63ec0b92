"""Sends a model to a registry."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress

import httpx

from pannier.errors import InvalidRequestError, PannierError
from pannier.store import lists
from pannier.store.manifest import LIST_TYPE, MANIFEST_TYPE, Layer
from pannier.store.model import DamagedError, StoredModel
from pannier.store.names import parse_name
from pannier.store.progress import Meter, Progress, Report
from pannier.store.remote import HUB_HOSTS
from pannier.store.remote.download import MAX_CONNECTIONS
from pannier.store.remote.pulling import remote_name
from pannier.store.remote.registry import Registry
from pannier.store.remote.web import Body, Policy, parse_url
from pannier.store.store import Store

_CHUNK_BYTES = 1 << 20


def push(store: Store, model: str, policy: Policy, report: Report) -> None:
    name, stored = remote_name(model, policy), store.get(model)
    if name.host.lower() in HUB_HOSTS:
        raise InvalidRequestError("Hugging Face takes no pushes; upload the GGUF with its own tool, `hf upload`")
    with closing(Registry(name, policy)) as registry:
        report(Progress("retrieving manifest"))
        media_type, document, layers = _contents(stored, report)
        for layer in layers:
            if not store.blobs.has(layer):
                raise DamagedError(name, f"blob {layer.digest[:19]} is missing or has the wrong size")
            _Upload(registry, store, layer, report).run()
        report(Progress("pushing manifest"))
        url, headers = f"{registry.base}/manifests/{name.tag}", {"Content-Type": media_type}
        _ask(registry, "PUT", url, headers, lambda: document)


def _contents(model: StoredModel, report: Report) -> tuple[str, bytes, list[Layer]]:
    """The media type and bytes of what the name will stand for, and the blobs that must be there before it."""
    if model.list_bytes:
        # Ollama pulls a child as a blob, so a list is of no use to it with one that is absent or inline.
        if all(child in model.children and not child.inline for child in lists.children_of(model.list_bytes) or ()):
            layers = [layer for child in model.children for layer in model.variant(child.digest).manifest.blobs]
            layers += [
                Layer(MANIFEST_TYPE, f"sha256:{each.digest}", len(data)) for each, data in model.children.items()
            ]
            return LIST_TYPE, model.list_bytes, list(dict.fromkeys(layers))
        report(Progress(f"pushing only the {next(iter(model.children)).runner} variant of this model's list"))
    return MANIFEST_TYPE, model.manifest_bytes, list(model.manifest.blobs)


def _ask(
    registry: Registry,
    method: str,
    url: httpx.URL | str,
    headers: dict[str, str] | None = None,
    body: Body | None = None,
    *,
    also: int | None = None,
    storage: bool = False,
) -> httpx.Response:
    """Send a request until it is answered, with success or with the status `also`."""

    def attempt() -> httpx.Response:
        with registry.request(method, url, headers, body, storage=storage) as response:
            if response.status_code != also:
                registry.require_success(response)
            return response

    return registry.policy.retrying(attempt)


class _Upload:
    def __init__(self, registry: Registry, store: Store, layer: Layer, report: Report) -> None:
        self._registry, self._layer, self._remote = registry, layer, registry.blob(layer)
        self._path = store.blobs.path(layer.digest)
        self._meter = Meter(report, f"pushing {self._remote.key[:12]}", layer.digest)
        self._parts = registry.policy.parts(layer.size)
        self._sent = dict.fromkeys(self._parts, 0)
        self._md5s = dict.fromkeys(self._parts, b"")

    def run(self) -> None:
        if _ask(self._registry, "HEAD", self._remote.url, also=404, storage=True).status_code == 404:
            opened = _ask(self._registry, "POST", self._opening_url())
            if opened.status_code != 201:  # which says that it was mounted
                self._commit(self._send_parts(_next_url(opened)))
        self._meter(self._layer.size, self._layer.size)

    def _opening_url(self) -> httpx.URL:
        url = httpx.URL(f"{self._registry.base}/blobs/uploads/")
        with suppress(InvalidRequestError):  # no origin, or a file's name
            origin = parse_name(self._layer.origin)
            if origin.host == self._registry.name.host:
                return url.copy_merge_params({"mount": self._remote.digest, "from": origin.repository})
        return url

    def _send_parts(self, url: httpx.URL) -> httpx.URL:
        """Each part goes to the registry in turn, unless it names a storage host: those take them in parallel."""
        pool, redirected = ThreadPoolExecutor(MAX_CONNECTIONS), list[Future[httpx.Response]]()
        try:
            for start, end in self._parts:
                headers = {"Content-Type": "application/octet-stream", "Content-Length": str(end - start)}
                asking = {**headers, "Content-Range": f"{start}-{end - 1}", "X-Redirect-Uploads": "1"}
                body = self._body(start, end)
                reply = _ask(self._registry, "PATCH", url, asking, body, also=307, storage=True)
                if reply.status_code == 307:
                    target = parse_url(reply.headers.get("location", ""), base=url)
                    redirected.append(pool.submit(_ask, self._registry, "PUT", target, headers, body, storage=True))
                url = _next_url(reply)
            for future in redirected:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)
        return url

    def _body(self, start: int, end: int) -> Body:
        def chunks() -> Iterator[bytes]:
            md5 = hashlib.md5(usedforsecurity=False)
            with self._path.open("rb") as file:
                file.seek(start)
                for position in range(start, end, _CHUNK_BYTES):
                    md5.update(chunk := file.read(min(_CHUNK_BYTES, end - position)))
                    yield chunk
                    self._sent[start, end] = max(self._sent[start, end], position + len(chunk) - start)
                    self._meter(sum(self._sent.values()), self._layer.size)
            self._md5s[start, end] = md5.digest()

        return chunks

    def _commit(self, url: httpx.URL) -> None:
        joined = hashlib.md5(b"".join(self._md5s.values()), usedforsecurity=False).hexdigest()
        closing_url = url.copy_merge_params({"digest": self._remote.digest, "etag": f"{joined}-{len(self._parts)}"})
        _ask(self._registry, "PUT", closing_url, {"Content-Type": "application/octet-stream"}, storage=True)


def _next_url(response: httpx.Response) -> httpx.URL:
    location = response.headers.get("docker-upload-location") or response.headers.get("location")
    if not location:
        raise PannierError(f"{response.url.host} did not say where to upload; it is not a registry that takes models")
    return parse_url(location, base=response.url)
