"""`pannier list` and `pannier ps`."""

import time
from datetime import datetime

import click

from pannier.cli.client import Client, Json
from pannier.cli.command import Command, model_argument
from pannier.cli.connect import connect
from pannier.cli.display import human
from pannier.cli.display.terminal import table


@click.command("list", cls=Command)
@model_argument("prefix", default="")
def list_models(prefix: str) -> None:
    """List the models in the store."""
    with connect() as client:
        print_models(client, prefix)


@click.command(cls=Command)
@model_argument("prefix", default="")
def ps(prefix: str) -> None:
    """List the models in memory."""
    with connect() as client:
        models = _models(client, "/api/ps", prefix)
        optional = {
            "DRAFT": [model.get("plan", {}).get("draft") or "" for model in models],
            "NODE": [model.get("node", "") for model in models],
        }
        rows: list[tuple[str, ...]] = [
            (
                *_identity(model),
                human.processor(model["size"], model.get("size_vram", 0)),
                str(model.get("context_length", "")),
                human.until(_seconds_to(model["expires_at"])),
            )
            for model in models
        ]
        rows.insert(0, ("NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"))
        for title, cells in optional.items():
            if any(cells):
                rows = [(*row, cell) for row, cell in zip(rows, [title, *cells], strict=True)]
        print(table(rows))


def print_models(client: Client, prefix: str) -> None:
    models = _models(client, "/api/tags", prefix)
    rows = [(*_identity(model), human.age(-_seconds_to(model["modified_at"]))) for model in models]
    print(table([("NAME", "ID", "SIZE", "MODIFIED"), *rows]))


def _models(client: Client, route: str, prefix: str) -> list[Json]:
    models = client.call("GET", route).get("models") or []
    return [model for model in models if model["name"].lower().startswith(prefix.lower())]


def _identity(model: Json) -> tuple[str, str, str]:
    return model["name"], model["digest"][:12], human.size(model["size"])


def _seconds_to(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp() - time.time()
