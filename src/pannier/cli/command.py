"""What the commands share: Ollama's way of writing flags, help on variables, and completion of model names."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from pannier.cli.model_names import is_written_as_path
from pannier.errors import PannierError
from pannier.settings import ClientSettings
from pannier.variables import Variable


class Command(click.Command):
    """A command that calls a server."""

    def variables(self) -> Iterable[Variable]:
        return ClientSettings.variables().values()

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Environment"):
            formatter.write_dl([(each.name, f"{each.meaning} (default: {each.default})") for each in self.variables()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        respelled = [word for arg in args[:end] for word in self._respell(arg)]
        return super().parse_args(ctx, respelled + args[end:])

    def _respell(self, arg: str) -> list[str]:
        """As in Go, any switch takes `=true` or `=false`, and an optional value needs its `=`."""
        name, equals, value = arg.partition("=")
        option = next((each for each in self.params if isinstance(each, click.Option) and name in each.opts), None)
        if option and option.is_flag and value.lower() in ("true", "false"):
            return [name] if value.lower() == "true" else []
        if isinstance(option, OptionalValue) and not equals:
            return [f"{name}=true"]
        return [arg]


class OptionalValue(click.Option):
    """An option that means `true` when it stands alone, and never takes the next word."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        return f"{self.opts[0]}[={self.metavar}]", self.help or ""


def model_argument[F: Callable[..., Any]](
    name: str = "model", *, or_path: bool = False, **attributes: Any
) -> Callable[[F], F]:
    return click.argument(name, shell_complete=_complete_model, callback=None if or_path else _no_path, **attributes)


def _no_path(_context: click.Context, _parameter: click.Parameter, value: str | tuple[str, ...]) -> object:
    for name in (value,) if isinstance(value, str) else value or ():
        if is_written_as_path(name):
            raise PannierError(f"this command takes a model's name; `pannier run {name}` stores that file under one")
    return value


def _complete_model(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    from pannier.cli.connect import configured_client

    try:
        models = configured_client().call("GET", "/api/tags")["models"]
    except PannierError:
        return []
    return [model["name"] for model in models if model["name"].startswith(start) and model["name"].isprintable()]


insecure_option = click.option("--insecure", is_flag=True, help="Reach the registry over plain HTTP.")
