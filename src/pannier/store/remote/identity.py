"""The key by which Ollama's registry knows a user. It is Ollama's own file, so both programs are the same user."""

import base64
import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as encoding
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from filelock import FileLock

from pannier.errors import PannierError
from pannier.store import disk


class Identity:
    def __init__(self) -> None:
        path = Path.home() / ".ollama" / "id_ed25519"
        try:
            if not path.exists():
                _create(path)
            key = encoding.load_ssh_private_key(path.read_bytes(), password=None)
            if not isinstance(key, Ed25519PrivateKey):
                raise TypeError("it is not an Ed25519 key")
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise PannierError(
                f"the registry asks for the server's key, but ~/.ollama/id_ed25519 cannot be used: {cause}"
            ) from error
        self._key = key
        self.public_line = _public_line(key)

    def sign(self, message: str) -> str:
        """The value of an Authorization header."""
        return f"{self.public_line.split()[1]}:{base64.b64encode(self._key.sign(message.encode())).decode()}"


def _public_line(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes(encoding.Encoding.OpenSSH, encoding.PublicFormat.OpenSSH).decode()


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return
        key, staged = Ed25519PrivateKey.generate(), path.with_suffix(".new")
        with open(staged, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(
                key.private_bytes(encoding.Encoding.PEM, encoding.PrivateFormat.OpenSSH, encoding.NoEncryption())
            )
        path.with_suffix(".pub").write_text(_public_line(key) + "\n")
        disk.publish(staged, path)
