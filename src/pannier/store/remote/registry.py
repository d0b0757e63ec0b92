"""One repository of a registry, with the registry's way of authenticating."""

import base64
import hashlib
import re
import secrets
import time
from dataclasses import replace
from typing import NamedTuple

import httpx
import msgspec

from pannier.errors import InvalidRequestError, NotFoundError, PannierError
from pannier.store import lists
from pannier.store.manifest import LIST_TYPE, MANIFEST_TYPE, Layer, Manifest, digest_hex, parse_manifest
from pannier.store.names import Name
from pannier.store.remote import OLLAMA_VERSION
from pannier.store.remote.download import Remote
from pannier.store.remote.identity import Identity
from pannier.store.remote.web import Policy, Site, document, parse_url, refusal

MAX_BLOB_BYTES = 1 << 42

_MANIFEST_TRIES = 3  # a mistyped host or a missing network should be told at once
_EMPTY_BODY = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()


class Published(NamedTuple):
    manifest: Manifest
    document: bytes  # as it was sent: that manifest, or a list
    child: bytes | None  # that manifest, if it was chosen from a list


class _Token(msgspec.Struct):
    token: str


class Registry(Site):
    def __init__(self, name: Name, policy: Policy) -> None:
        policy.require_allowed(name.host)
        self.name = name
        self.base = f"{'http' if policy.insecure else 'https'}://{name.host}/v2/{name.repository}"
        super().__init__(self.base, policy)

    def blob(self, layer: Layer) -> Remote:
        digest = f"sha256:{digest_hex(layer.digest)}"
        return Remote(self, f"{self.base}/blobs/{digest}", layer.size, digest)

    def published(self) -> Published:
        """What the name stands for, if it is a model that can run here."""
        data = self._document(f"manifests/{self.name.tag}", storage=False)
        try:
            children = lists.children_of(data)
            child = None if children is None else self._child(children)
            manifest = parse_manifest(data if child is None else child)
        except msgspec.DecodeError as error:
            raise PannierError(f"pull model manifest: {self.url.host} sent no model's manifest") from error
        if not manifest.of_kind("model"):
            raise self._no_weights()
        if max(layer.size for layer in manifest.blobs) > MAX_BLOB_BYTES:
            raise PannierError(f"pull model manifest: it lists a file over the limit of {MAX_BLOB_BYTES} bytes")
        return Published(manifest, data, child)

    def require_success(self, response: httpx.Response) -> None:
        if response.status_code in (401, 403):
            raise PannierError(
                f"unauthorized: {refusal(response)}; check that '{self.name.repository}' is yours and that your "
                f"account there has this server's public key: {Identity().public_line}"
            )
        if response.status_code == 412:
            raise InvalidRequestError(
                f"{refusal(response)}; Pannier stands in for Ollama {OLLAMA_VERSION}, so update Pannier, "
                "or pull a GGUF of this model from Hugging Face"
            )
        if not response.is_success:
            raise PannierError(refusal(response))

    def authenticate(self, challenge: str) -> bool:
        asked = {key.lower(): value for key, value in re.findall(r'\b(\w{1,20})="([^"]*)"', challenge)}
        if not challenge.lower().startswith("bearer ") or "realm" not in asked:
            return False
        realm = parse_url(asked["realm"])
        if not self.owns(realm):
            raise PannierError(f"{self.url.host} asks us to sign in at another address, {realm.host}; refusing")
        query = [
            *realm.params.multi_items(),
            ("nonce", secrets.token_urlsafe(16)),
            *(("scope", scope) for scope in asked.get("scope", "").split()),
            ("service", asked.get("service", "")),
            ("ts", str(int(time.time()))),
        ]
        url = realm.copy_with(params=tuple(sorted(query, key=lambda pair: pair[0])))
        with self.request("GET", url, {"Authorization": Identity().sign(f"GET,{url},{_EMPTY_BODY}")}) as response:
            self.require_success(response)
            try:
                token = msgspec.json.decode(document(response), type=_Token).token
            except msgspec.DecodeError, UnicodeDecodeError:
                return False
        self.authorization = f"Bearer {token}" if re.fullmatch(r"[!-~]+", token) else None
        return self.authorization is not None

    def _child(self, children: list[lists.Child]) -> bytes:
        if not children or (best := children[0]).runner not in lists.RUNNERS:
            raise self._no_weights()
        data = best.inline or self._document(f"blobs/sha256:{best.digest}", storage=True)
        if hashlib.sha256(data).hexdigest() != best.digest:
            raise PannierError(
                f"pull model manifest: digest mismatch in the {best.runner} manifest; "
                f"the file on {self.url.host} is damaged, or a proxy changes it"
            )
        return data

    def _no_weights(self) -> InvalidRequestError:
        return InvalidRequestError(
            f"'{self.name}' has no GGUF weights (it is hosted, or made for MLX); pull another tag of it"
        )

    def _document(self, path: str, *, storage: bool) -> bytes:
        def attempt() -> bytes:
            headers = {"Accept": f"{LIST_TYPE}, {MANIFEST_TYPE}"}
            with self.request("GET", f"{self.base}/{path}", headers, storage=storage) as response:
                if response.status_code == 404:
                    raise NotFoundError("pull model manifest: file does not exist")  # clients match on these words
                self.require_success(response)
                return document(response)

        return replace(self.policy, tries=_MANIFEST_TRIES).retrying(attempt)
