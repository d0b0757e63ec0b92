"""`pannier pull`, `push`, `cp`, `rm` and `stop`."""

from contextlib import suppress

import click

from pannier.cli.client import Client, Json
from pannier.cli.command import Command, insecure_option, model_argument
from pannier.cli.connect import connect
from pannier.cli.display.progress import follow
from pannier.cli.display.terminal import note, printable
from pannier.errors import NotFoundError, PannierError


@click.command(cls=Command)
@model_argument()
@insecure_option
def pull(model: str, insecure: bool) -> None:
    """Download a model from a registry or from Hugging Face."""
    with connect() as client:
        download(client, model, insecure)


@click.command(cls=Command)
@model_argument()
@insecure_option
def push(model: str, insecure: bool) -> None:
    """Upload a model to the registry in its name."""
    with connect() as client:
        follow(client.stream("/api/push", {"model": model, "insecure": insecure}))
        print(f"pushed '{model}'; fetch it with: pannier pull {model}")


@click.command(cls=Command)
@model_argument("source")
@click.argument("destination")
def cp(source: str, destination: str) -> None:
    """Give a model a second name."""
    with connect() as client:
        _tell(client.call("POST", "/api/copy", {"source": source, "destination": destination}))
        print(f"copied '{source}' to '{destination}'")


@click.command(cls=Command)
@model_argument("models", metavar="MODEL...", nargs=-1, required=True)
def rm(models: tuple[str, ...]) -> None:
    """Unload and delete models."""
    with connect() as client:
        for model in models:
            with suppress(PannierError):  # a damaged model cannot be unloaded, and must still be deleted
                _unload(client, model)
            _tell(client.call("DELETE", "/api/delete", {"model": model}))
            print(f"deleted '{model}'")


@click.command(cls=Command)
@model_argument()
def stop(model: str) -> None:
    """Unload a model once its requests have finished."""
    with connect() as client:
        _unload(client, model)


def download(client: Client, model: str, insecure: bool) -> None:
    follow(client.stream("/api/pull", {"model": model, "insecure": insecure}))


def show_or_pull(client: Client, model: str, insecure: bool) -> Json:
    try:
        return client.call("POST", "/api/show", {"model": model})
    except NotFoundError:
        try:
            download(client, model, insecure)
        except PannierError as error:
            raise PannierError(f"{error}{client.suggestion(model)}") from None
        return client.call("POST", "/api/show", {"model": model})


def _tell(reply: Json) -> None:
    if (status := reply.get("status", "success")) != "success":
        note(printable(status))


def _unload(client: Client, model: str) -> None:
    client.call("POST", "/api/generate", {"model": model, "keep_alive": 0, "stream": False})
