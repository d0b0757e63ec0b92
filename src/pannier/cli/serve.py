"""`pannier serve`."""

from collections.abc import Iterable

import click

from pannier.cli.command import Command
from pannier.cli.first_use import prepare_server
from pannier.settings import EngineSettings, Settings
from pannier.variables import Variable


class ServeCommand(Command):
    def variables(self) -> Iterable[Variable]:
        return [*Settings.variables().values(), *EngineSettings.variables().values()]


@click.command(cls=ServeCommand)
@click.option("--private", is_flag=True, hidden=True)
def serve(private: bool) -> None:
    """Start the server."""
    settings = Settings.from_env()
    from pannier.api import server

    if private:
        from pannier.cli.private import listen_for_parent

        server.serve(settings, listen_for_parent())
    else:
        prepare_server(settings)
        server.serve(settings)
