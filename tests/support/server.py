"""A real `pannier serve` on a free loopback port, with a store and a cache of its own."""

import datetime
import hashlib
import ipaddress
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pannier import llama_build


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, what, timeout_s=60):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def scratch_environment(folder, **env):
    """The caller's environment without its own Ollama and Pannier settings."""
    passed_on = ("PANNIER_THREADS", "PANNIER_ENGINE", "PANNIER_ENGINE_MIRROR")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OLLAMA_", "PANNIER_")) or k in passed_on}
    ours = {
        "OLLAMA_HOST": f"127.0.0.1:{free_port()}",
        "OLLAMA_MODELS": folder / "models",
        "PANNIER_CACHE": folder / "cache",
        "PANNIER_STATE": folder / "state",
        "PANNIER_DATA": llama_build.data_folder(),  # or each would install an engine of its own
        "HOME": folder / "home",
    }
    return kept | {name: str(value) for name, value in (ours | env).items()}


def certificate(folder):
    """Write a self-signed certificate for 127.0.0.1, and return the settings that use it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    day = datetime.timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "cert.pem").write_bytes(signed.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return {"PANNIER_TLS_CERT": folder / "cert.pem", "PANNIER_TLS_KEY": folder / "key.pem"}


class Server:
    """Use in a `with`. Keyword arguments are environment variables; `.http` sends the first admin key, if any."""

    arguments = ("serve",)

    def __init__(self, folder, **env):
        self.folder = Path(folder)
        (self.folder / "home").mkdir(parents=True, exist_ok=True)
        self.env = scratch_environment(self.folder, **env)
        self.port = int(self.env["OLLAMA_HOST"].rpartition(":")[2])
        self.url = f"{'https' if 'PANNIER_TLS_CERT' in env else 'http'}://127.0.0.1:{self.port}"
        self._added = set()

    def __enter__(self):
        key = self.env.get("PANNIER_ADMIN_KEYS", "").partition(",")[0]
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=240, verify=False, trust_env=False)
        with (self.folder / "server.log").open("ab") as log:
            command = [sys.executable, "-m", "pannier", *self.arguments]
            self.process = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            wait_until(self._answers, "the server to start")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(40)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise

    def log(self):
        return (self.folder / "server.log").read_text(errors="replace")

    def upload(self, path):
        """Store a file as a blob, and return its digest."""
        with Path(path).open("rb") as file:
            digest = "sha256:" + hashlib.file_digest(file, "sha256").hexdigest()
            if self.http.head(f"/api/blobs/{digest}").status_code != 200:
                file.seek(0)
                self.http.post(f"/api/blobs/{digest}", content=file).raise_for_status()
        return digest

    def add(self, name, gguf, projector=None, **create_fields):
        """Create a model from files, and return its name."""
        files = {"model.gguf": self.upload(gguf)} | ({"projector.gguf": self.upload(projector)} if projector else {})
        reply = self.http.post("/api/create", json={"model": name, "files": files, "stream": False, **create_fields})
        assert reply.status_code == 200, reply.text
        return name

    def model(self, name):
        """Return the name of a well-known model, adding it on first use.

        `tiny-<architecture>` (those that can see have their projector), `smollm2`, `smolvlm`, `minilm`, `reranker`.
        """
        if name not in self._added:
            self.add(name, *_files(name, self.folder))
            self._added.add(name)
        return name

    def _answers(self):
        assert self.process.poll() is None, f"the server ended with {self.process.returncode}:\n{self.log()}"
        try:
            return self.http.get("/").is_success
        except httpx.TransportError:
            return False


def _files(name, folder):
    if name.startswith("tiny-"):
        from tests.support import tiny

        arch = name.removeprefix("tiny-")
        return tiny.write(arch, folder), tiny.projector(arch, folder) if arch in ("gemma3", "qwen2vl") else None
    from tests.support import pretrained

    files = getattr(pretrained, name)()
    return files if isinstance(files, tuple | list) else (files,)
