"""`pannier keys`."""

from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import click

from pannier.cli.command import Command
from pannier.cli.connect import connect
from pannier.cli.display.terminal import note, printable, table

_LIMITS = {
    "parallel": "Most requests at once.",
    "tokens_per_minute": "Most tokens a minute: answers, and prompts less what is cached.",
    "answer_tokens": "Longest answer.",
}


def _terms[F: Callable[..., Any]](command: F) -> F:
    for name, meaning in reversed(_LIMITS.items()):
        flag, count = f"--{name.replace('_', '-')}", click.IntRange(0, 2**31 - 1)
        command = click.option(flag, type=count, metavar="N", help=f"{meaning} 0 is no limit.")(command)
    priority = click.Choice(["interactive", "batch"], case_sensitive=False)
    command = click.option("--priority", type=priority, help="Batch requests pause for interactive ones.")(command)
    return click.option("--admin/--no-admin", default=None, help="Let it manage models and keys.")(command)


@click.group()
def keys() -> None:
    """Manage the server's API keys."""


@keys.command(cls=Command)
@click.argument("name")
@_terms
def add(name: str, **terms: object) -> None:
    """Make a key and print it. It cannot be shown again."""
    with connect() as client:
        is_first = not client.call("GET", "/api/keys")["keys"]
        print(client.call("POST", "/api/keys", {"name": name, **terms})["key"], flush=True)
    note(f"Added the key '{printable(name)}'. Keep it now: the server stores only its hash.")
    if is_first:
        note("From now on the server answers only to keys; set PANNIER_API_KEY to this one.")


@keys.command("set", cls=Command)
@click.argument("name")
@_terms
def change(name: str, **terms: object) -> None:
    """Change a key's rights or limits, from its next request on."""
    if all(value is None for value in terms.values()):
        raise click.UsageError("say what to change, such as --parallel 4")
    with connect() as client:
        client.call("PATCH", _route(name), terms)
    print(f"changed '{printable(name)}'")


@keys.command(cls=Command)
@click.argument("name")
def rm(name: str) -> None:
    """Remove a key, and end its open requests."""
    with connect() as client:
        client.call("DELETE", _route(name))
    print(f"removed '{printable(name)}'")


@keys.command("list", cls=Command)
def list_keys() -> None:
    """List the keys by name."""
    with connect() as client:
        found = client.call("GET", "/api/keys")["keys"]
    rows = [
        (
            *(key["name"], "admin" if key["admin"] else "user", key["priority"]),
            *(str(key[limit] or "-") for limit in _LIMITS),
            key["created"][:10] or key["source"],
        )
        for key in found
    ]
    print(table([("NAME", "ROLE", "PRIORITY", "PARALLEL", "TOKENS/MIN", "ANSWER", "ADDED"), *rows]))


keys.add_command(click.Command("ls", callback=list_keys.callback, hidden=True))


def _route(name: str) -> str:
    return f"/api/keys/{quote(name, safe='', errors='replace')}"
