"""The `pannier` command."""

import sys
from typing import Annotated

import typer

from pannier import __version__
from pannier.errors import PannierError
from pannier.settings import Settings

app = typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False, no_args_is_help=True)


@app.callback(invoke_without_command=True)
def root(version: Annotated[bool, typer.Option("--version", "-v", help="Show the version.")] = False) -> None:
    """Run open language models on your own machines."""
    if version:
        print(f"pannier version is {__version__}")


@app.command()
def serve() -> None:
    """Start the server."""
    from pannier.api import server

    server.serve(Settings.from_env())


def main() -> None:
    try:
        app(prog_name="pannier")
    except PannierError as error:
        sys.exit(f"Error: {error}")
