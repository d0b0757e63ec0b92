"""`pannier launch`."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import click

from pannier.address import Address
from pannier.cli.agents import AGENTS, Target
from pannier.cli.client import Client
from pannier.cli.command import Command, insecure_option
from pannier.cli.connect import connect
from pannier.cli.display.progress import spinner
from pannier.cli.display.terminal import note, printable
from pannier.cli.manage import show_or_pull
from pannier.errors import PannierError

_AMPLE_TOKENS = 32_768
_BATCH_SYNTAX = set('"%&|<>^\r\n')


@click.command(cls=Command)
@click.argument("name", type=click.Choice(list(AGENTS)))
@click.argument("arguments", metavar="[-- ARGS...]", nargs=-1, type=click.UNPROCESSED)
@click.option("--model", metavar="MODEL", help="The model to use. Without it you choose among the stored ones.")
@insecure_option
def launch(name: str, arguments: tuple[str, ...], model: str | None, insecure: bool) -> int:
    """Start a coding agent that uses this server.

    None of the agent's files is edited. ARGS go to the agent.
    """
    agent = AGENTS[name]
    if not (program := shutil.which(name)):
        raise PannierError(f"{name} is not on the PATH; install it with: {agent.install}")
    needed = "tools" if agent.needs_tools else "completion"
    with connect(needs_engine=True) as client, tempfile.TemporaryDirectory(prefix="pannier-") as scratch:
        model = model or _choose(client, needed)
        able = frozenset(show_or_pull(client, model, insecure).get("capabilities", ()))
        if needed not in able:
            raise PannierError(f"{name} needs a model with the capability `{needed}`, which {model} lacks; use another")
        target = Target(client.url, client.key or "none", model, _load(client, model), able, Path(scratch), os.environ)
        setup = agent.setup(target)
        for path, text in setup.files.items():
            path.write_text(text, encoding="utf-8")
        command = [program, *setup.arguments, *arguments]
        check_batch_arguments(command)
        return _run(command, os.environ | setup.environment | proxy_exceptions(client.url, os.environ))


def _choose(client: Client, capability: str) -> str:
    rows = client.call("GET", "/api/tags")["models"]
    names: list[str] = [row["name"] for row in rows if capability in row.get("capabilities", ())]
    if not names:
        raise PannierError(f"no stored model has the capability `{capability}`; name one to pull with --model")
    if len(names) == 1:
        return names[0]
    if not os.isatty(0):
        raise PannierError(f"several models would do; choose one with --model: {printable(', '.join(names))}")
    for number, name in enumerate(names, 1):
        note(f"{number:>3}  {printable(name)}")
    chosen: int = click.prompt("Model", type=click.IntRange(1, len(names)), default=1, err=True)
    return names[chosen - 1]


def _load(client: Client, model: str) -> int:
    """Return the context that a request really gets, which only a load can tell."""
    with spinner():
        reply = client.call("POST", "/api/generate", {"model": model, "stream": False})
    if not (tokens := int(reply.get("context_length", 0))):
        raise PannierError(f"the server at {client.url} does not tell a model's context; run this Pannier there too")
    short = " An agent's own instructions may fill most of that." if tokens < _AMPLE_TOKENS else ""
    note(f"Using {printable(model)} with a context of {tokens} tokens.{short}")
    return tokens


def proxy_exceptions(url: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Agents would send even a request for this machine to the user's proxy."""
    if not (address := Address.parse(url)).is_loopback:
        return {}
    listed = environment.get("no_proxy") or environment.get("NO_PROXY")
    return (
        {} if listed == "*" else dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(filter(None, [listed, address.host])))
    )


def check_batch_arguments(command: Sequence[str]) -> None:
    """On Windows npm installs a batch file, whose arguments cmd.exe reads as commands, however they are quoted."""
    if command[0].lower().endswith((".cmd", ".bat")) and (found := _BATCH_SYNTAX & set("".join(command[1:]))):
        raise PannierError(
            f"{command[0]} is a batch file, so Windows would act on the {min(found)!r} in its arguments; "
            "leave that character out, or type the text in the agent"
        )


def _run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl+C is the agent's; an ignored signal would be inherited
    with subprocess.Popen(command, env=environment) as child:
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        status = child.wait()
    return status if status >= 0 else 128 - status
