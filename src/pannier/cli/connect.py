"""Finding the server for a command."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pannier.cli.client import Client, NoServerError
from pannier.cli.display.terminal import note
from pannier.settings import ClientSettings


def configured_client() -> Client:
    settings = ClientSettings.from_env()
    return Client(settings.address.reachable(), settings.api_key)


@contextmanager
def connect(*, needs_engine: bool = False) -> Iterator[Client]:
    """Yield a client of the server at OLLAMA_HOST or, if that is this machine and none listens, of a private one."""
    client = configured_client()
    with ExitStack() as stack:
        try:
            if client.pannier_version() is None:
                # Only a warning: a reverse proxy in front of Pannier may replace the header.
                note(not_pannier(client))
        except NoServerError:
            if not ClientSettings.from_env().address.reachable().is_loopback:
                raise
            from pannier.cli.private import private_server

            note(f"No server is listening at {client.url}; starting a private one for this command.")
            client = stack.enter_context(private_server(needs_engine))
        yield client


def not_pannier(client: Client) -> str:
    return (
        f"Warning: the server at {client.url} is not Pannier. "
        "If it is Ollama, stop it, or set OLLAMA_HOST to a free port such as 127.0.0.1:11435."
    )
