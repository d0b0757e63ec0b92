"""A model registry, its storage host and a Hugging Face hub on loopback, each able to misbehave on cue."""

import base64
import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from cryptography.hazmat.primitives.serialization import load_ssh_public_key

from pannier.store.manifest import CONFIG_TYPE, LAYER_PREFIX, LIST_TYPE, MANIFEST_TYPE

TYPE_RANGE = "bytes=0-3"


def digest_of(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


@dataclass
class Seen:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return {key: values[0] for key, values in parse_qs(urlsplit(self.target).query).items()}


class Host:
    """Use in a `with`. Each download of a file over 1,000 bytes, but for TYPE_RANGE, takes the next of `faults`.

    A fault is "cut" or "stall" (half way), "corrupt", or a status. A stall lasts until `resume` is set.
    """

    def __init__(self):
        self.seen, self.faults, self.sent_bytes, self.ranges = [], [], 0, True
        self.resume, self.stalled = threading.Event(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket.listen(64)
        self._server.host = self
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resume.set()
        self._server.shutdown()
        self._server.server_close()

    def file(self, request, data, headers=None):
        """The reply that serves `data`: (status, headers, body, fault)."""
        headers, fault = dict(headers or {}), None
        if request.method == "GET" and len(data) > 1000 and request.headers.get("range") != TYPE_RANGE:
            with suppress(IndexError):
                fault = self.faults.pop(0)
        if isinstance(fault, int):
            return fault, {}, b""
        if self.ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))):
            start, end = int(asked[1]), min(int(asked[2]) + 1, len(data))
            return 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}, data[start:end], fault
        return 200, headers, data, fault


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        host = self.server.host
        request = Seen(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, self._body())
        host.seen.append(request)
        status, headers, body, fault = (*host.answer(request), None)[:4]
        with suppress(ConnectionError):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command != "HEAD":
                self._send(host, body, fault)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_GET

    def _body(self):
        if self.headers.get("transfer-encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _send(self, host, body, fault):
        if fault == "corrupt":
            body = bytes([body[0] ^ 1]) + body[1:]
        half = len(body) // 2
        host.sent_bytes += half
        self.wfile.write(body[:half])
        if fault == "stall":
            host.stalled.set()
            host.resume.wait()
        if fault not in ("cut", "stall"):
            host.sent_bytes += len(body) - half
            self.wfile.write(body[half:])

    def log_message(self, *_):
        pass


class Storage(Host):
    """Where a registry redirects to."""

    def __init__(self):
        super().__init__()
        self.files = {}

    def answer(self, request):
        if request.method == "PUT":
            self.files[request.path] = request.body
            return 200, {}, b""
        return self.file(request, self.files[request.path])


class Registry(Host):
    """With `keys` (a list of base64 public keys, or "any") it asks for a signed token, as Ollama's does."""

    def __init__(self, *, storage=None, keys=None):
        super().__init__()
        self.storage, self.keys, self.realm, self.token = storage, keys, f"{self.url}/token", "t0ken"
        self.manifests, self.blobs, self.elsewhere, self.moved_to, self._uploads = {}, {}, {}, None, []

    def add(self, name, **layers):
        """Publish `namespace/model:tag` with the given bytes, or lists of them, as layers. Returns the name to pull."""

        def entry(media_type, data):
            self.blobs[digest_of(data)] = data
            return {"mediaType": media_type, "digest": digest_of(data), "size": len(data)}

        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": entry(CONFIG_TYPE, b'{"model_format":"gguf","model_family":"llama","rootfs":{}}'),
            "layers": [
                entry(LAYER_PREFIX + kind, data)
                for kind, given in layers.items()
                for data in (given if isinstance(given, list) else [given])
            ],
        }
        self.manifests[name] = json.dumps(manifest, indent=1).encode()
        return f"{self.address}/{name}"

    def add_list(self, name, **runners):
        """Publish a list with a child for each runner, given as the layers that `add` takes."""
        children = []
        for runner, layers in runners.items():
            self.add(name, **layers)
            self.blobs[digest := digest_of(self.manifests[name])] = self.manifests[name]
            children.append({"mediaType": MANIFEST_TYPE, "digest": digest, "runner": runner})
        self.manifests[name] = json.dumps({"schemaVersion": 2, "mediaType": LIST_TYPE, "manifests": children}).encode()
        return f"{self.address}/{name}"

    def answer(self, request):
        if self.moved_to:
            return 302, {"Location": self.moved_to + request.target}, b""
        if request.path == "/token":
            return self._token(request)
        if self.keys and request.headers.get("authorization") != f"Bearer {self.token}":
            challenge = f'Bearer realm="{self.realm}",service="mock",scope="repository:a:pull repository:b:pull,push"'
            return 401, {"WWW-Authenticate": challenge}, b""
        repository, kind, rest = re.fullmatch(r"/v2/([^/]+/[^/]+)/(manifests|blobs)/(.*)", request.path).groups()
        if kind == "manifests" and request.method == "PUT":
            self.manifests[f"{repository}:{rest}"] = request.body
            return 201, {}, b""
        if rest.startswith("uploads/"):
            return self._upload(request, repository, rest.removeprefix("uploads/"))
        data = self.manifests.get(f"{repository}:{rest}") if kind == "manifests" else self.blobs.get(rest)
        if data is None:
            return 404, {}, b'{"errors":[{"code":"UNKNOWN","message":"not here"}]}'
        if kind == "blobs" and self.storage:
            self.storage.files[f"/{rest}"] = data
            return 307, {"Location": f"{self.storage.url}/{rest}", "Set-Cookie": "session=secret"}, b""
        return self.file(request, data) if kind == "blobs" else (200, {}, data)

    def _token(self, request):
        key, _, signature = request.headers["authorization"].partition(":")
        empty = base64.b64encode(hashlib.sha256().hexdigest().encode()).decode()
        signed = f"GET,{self.url}{request.target},{empty}".encode()
        load_ssh_public_key(f"ssh-ed25519 {key}".encode()).verify(base64.b64decode(signature), signed)
        if self.keys != "any" and key not in self.keys:
            return 401, {}, b'{"errors":[{"message":"unknown\\u001b key"}]}'
        return 200, {}, json.dumps({"token": self.token}).encode()

    def _upload(self, request, repository, number):
        if request.method == "POST":
            if data := self.elsewhere.get((request.query.get("from"), request.query.get("mount"))):
                self.blobs[digest_of(data)] = data
                return 201, {}, b""
            self._uploads.append({})
            return 202, {"Location": f"{self.url}/v2/{repository}/blobs/uploads/{len(self._uploads) - 1}?s=1"}, b""
        parts, onward = self._uploads[int(number)], {"Docker-Upload-Location": self.url + request.target}
        if request.method == "PATCH":
            if self.faults:
                return self.faults.pop(0), {}, b""
            start = int(request.headers["content-range"].partition("-")[0])
            parts[start] = f"/{number}-{start}" if self.storage else request.body
            if self.storage:
                return 307, onward | {"Location": self.storage.url + parts[start]}, b""
            return 202, onward, b""
        pieces = [self.storage.files[part] if self.storage else part for _, part in sorted(parts.items())]
        etag = f"{hashlib.md5(b''.join(hashlib.md5(piece).digest() for piece in pieces)).hexdigest()}-{len(pieces)}"
        if request.query != {"s": "1", "digest": digest_of(b"".join(pieces)), "etag": etag}:
            return 400, {}, b'{"errors":[{"message":"digest or etag is wrong"}]}'
        self.blobs[request.query["digest"]] = b"".join(pieces)
        return 201, {}, b""


class Hub(Host):
    """The routes of Hugging Face that a pull and a search use. Give its `url` as HF_ENDPOINT."""

    def __init__(self, storage=None):
        super().__init__()
        self.storage, self.repositories, self.gated = storage, {}, {}
        self.found = []  # the reply to any search

    def add(self, repository, files, token=None):
        self.repositories[repository], self.gated[repository] = files, token
        return f"hf.co/{repository}"

    def answer(self, request):
        if request.path == "/api/models":
            return 200, {}, json.dumps(self.found).encode()
        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/resolve/\w+/(.*))?"
        repository, name = re.fullmatch(pattern, request.path).groups()
        if (files := self.repositories.get(repository)) is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        if name is None:
            listing = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(listing).encode()
        if (token := self.gated[repository]) and request.headers.get("authorization") != f"Bearer {token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        data, large = files[name], name.endswith((".gguf", ".safetensors"))
        etag = (hashlib.sha256 if large else hashlib.sha1)(data).hexdigest()
        if large and self.storage:
            self.storage.files[f"/{etag}"] = data
            linked = {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": len(data), "X-Repo-Commit": commit}
            return 302, linked | {"Location": f"{self.storage.url.replace('127.0.0.1', 'localhost')}/{etag}"}, b""
        return self.file(request, data, {"ETag": f'"{etag}"', "X-Repo-Commit": commit})
