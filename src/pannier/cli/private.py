"""A server for the length of one command: a child with its own port and key, which ends when its stdin closes."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from pannier.address import Address
from pannier.cli.client import Client
from pannier.cli.first_use import prepare_engine, prepare_server
from pannier.errors import PannierError
from pannier.lifeline import OWN_GROUP, exit_when_input_closes
from pannier.settings import Settings

_GRACE_S = 5


@contextmanager
def private_server(needs_engine: bool) -> Iterator[Client]:
    if needs_engine:
        prepare_engine()
    key = secrets.token_urlsafe(32)
    environment = os.environ | {
        "OLLAMA_HOST": "127.0.0.1:0",
        "PANNIER_ADMIN_KEYS": key,
        "PANNIER_API_KEYS": key,
        "PANNIER_TLS_CERT": "",
        "PANNIER_TLS_KEY": "",
        "PANNIER_PRELOAD": "",
        "PANNIER_DRAIN_TIMEOUT": "0",
    }
    settings = Settings.from_env(environment)
    with (
        tempfile.TemporaryFile() as log,
        # -P keeps files in the user's folder from being imported. A group of its own keeps Ctrl+C away.
        subprocess.Popen(
            [sys.executable, "-P", "-m", "pannier", "serve", "--private"],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if settings.debug else log,
            **OWN_GROUP,
        ) as child,
    ):
        try:
            if needs_engine:  # here, since nobody reads the child's log
                prepare_server(settings)
            yield _when_ready(child, key, log)
        finally:
            child.terminate()
            with suppress(subprocess.TimeoutExpired):  # leaving the block closes its stdin, which ends it at once
                child.wait(_GRACE_S)


def _when_ready(child: subprocess.Popen[bytes], key: str, log: IO[bytes]) -> Client:
    assert child.stdout
    try:
        client = Client(Address(port=int(child.stdout.readline())), key)
        client.pannier_version(timeout_s=None)  # it waits in the listener's backlog until the server is up
    except ValueError, PannierError:
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_S)
        log.seek(0)
        cause = log.read().decode(errors="replace").strip().rpartition("\n")[2].removeprefix("Error: ")
        raise PannierError(f"the private server did not start: {cause or 'run `pannier serve` to see why'}") from None
    return client


def listen_for_parent() -> socket.socket:
    """In the child: bind a free port, tell the parent which, and end with the parent."""
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    exit_when_input_closes()
    return listener
