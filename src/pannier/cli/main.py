"""The `pannier` command. A command's module is imported only when it runs, which keeps start-up short."""

import importlib
import sys

import click

from pannier import __version__
from pannier.cli.display.terminal import note, prepare_streams
from pannier.errors import PannierError

_COMMANDS = {
    "serve": "serve:serve",
    "run": "run:run",
    "launch": "launch:launch",
    "pull": "manage:pull",
    "push": "manage:push",
    "create": "create:create",
    "show": "show:show",
    "list": "listing:list_models",
    "ps": "listing:ps",
    "stop": "manage:stop",
    "cp": "manage:cp",
    "rm": "manage:rm",
    "prune": "prune:prune",
    "search": "search:search",
    "plan": "plan:plan",
    "keys": "keys:keys",
    "usage": "usage:usage",
    "worker": "worker:worker",
    "cluster": "cluster:cluster",
    "service": "service:service",
    "engine": "engine:engine",
    "doctor": "doctor:doctor",
    "completion": "completion:completion",
    "help": "main:show_help",
}
_ALIASES = {"start": "serve", "ls": "list"}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (place := _COMMANDS.get(_ALIASES.get(cmd_name, cmd_name))):
            return None
        module, _, name = place.partition(":")
        command: click.Command = getattr(importlib.import_module(f"pannier.cli.{module}"), name)
        return command


@click.group(
    cls=_LazyGroup,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.option("--version", "-v", is_flag=True, help="Show the version, and the server's if it differs.")
@click.pass_context
def pannier(context: click.Context, version: bool) -> None:
    """Run open language models on your own machines."""
    if version:
        _print_version()
        context.exit()
    if context.invoked_subcommand is None:
        print(context.get_help())


def _print_version() -> None:
    from pannier.cli.connect import configured_client, not_pannier

    print(f"pannier version is {__version__}", flush=True)
    try:
        client = configured_client()
        served = client.pannier_version(timeout_s=2)
    except PannierError as error:
        note(f"Warning: {error}")
    else:
        if served != __version__:
            note(f"Warning: the server's version is {served}" if served else not_pannier(client))


@click.command()
@click.argument("command", required=False)
def show_help(command: str | None) -> None:
    """Show the help of a command."""
    pannier([command, "--help"] if command else ["--help"], "pannier", standalone_mode=False)


def main() -> None:
    prepare_streams()
    try:
        # On Windows click would expand `*`, `~` and variables in every argument, a prompt included.
        sys.exit(pannier(prog_name="pannier", standalone_mode=False, windows_expand_args=False))
    except click.ClickException as error:
        error.show()
    except click.Abort:
        sys.exit(130)
    except (PannierError, OSError) as error:
        note(f"Error: {error}")
    sys.exit(1)
