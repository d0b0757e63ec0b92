"""`pannier engine`."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import click

from pannier import llama_build
from pannier.cli.command import Command
from pannier.cli.display import human
from pannier.cli.display.terminal import note, table
from pannier.cli.first_use import showing_steps
from pannier.errors import PannierError
from pannier.installer import choice
from pannier.settings import EngineSettings
from pannier.variables import Variable


class _InstallCommand(Command):
    def variables(self) -> Iterable[Variable]:
        return EngineSettings.variables().values()


def _complete_name(_context: click.Context, _parameter: click.Parameter, start: str) -> list[str]:
    from pannier.installer import engines

    return [name for name in engines.names() if name.startswith(start)]


@click.group()
def engine() -> None:
    """Manage the builds of llama.cpp that run the models."""


@engine.command("list")
def list_engines() -> None:
    """List the installed engines."""
    from pannier.installer import engines

    rows = []
    for name in engines.names():
        states = {"selected": name == llama_build.selected(), "running": bool(engines.holders(name))}
        status = ", ".join(state for state, holds in states.items() if holds)
        rows.append((name, _backends(engines.folder(name)), _size(engines.folder(name)), status))
    print(table([("NAME", "BACKENDS", "SIZE", "STATUS"), *rows]))
    _note_own_build()


def _backends(folder: Path) -> str:
    from pannier.devices import support

    try:
        return support.as_written(llama_build.backends_in(folder))
    except PannierError:
        return "damaged"


def _size(folder: Path) -> str:
    return human.size(sum(path.lstat().st_size for path in folder.iterdir()))


@engine.command(cls=_InstallCommand)
@click.argument("backend", required=False, type=click.Choice(choice.BACKENDS, case_sensitive=False))
@click.option("--version", metavar="TAG", help="A release of llama.cpp, or `latest`, in place of the tested one.")
@click.option("--source", "from_source", is_flag=True, help="Build it here, and download no archive.")
def install(backend: str | None, version: str | None, from_source: bool) -> None:
    """Install an engine, and select it if it passes its self-test.

    With no backend named, it has that of the selected engine. The first engine has the best that works here.
    """
    from pannier.installer import installing

    before = llama_build.selected()
    with showing_steps() as report:
        name = installing.install(installing.Order(backend or _selected_backend(), version, from_source), report)
    _announce(name, before)


def _selected_backend() -> str | None:
    """An update must not fall back to another backend. CMAKE_ARGS names its own."""
    from pannier.devices import support

    if (name := llama_build.selected()) and not EngineSettings.from_env().cmake_args:
        with suppress(PannierError):
            built = support.as_typed(llama_build.backends_in(llama_build.engines_folder() / name))
            return next((backend for backend in choice.BACKENDS if backend in built), None)
    return None


@engine.command()
@click.argument("name", shell_complete=_complete_name)
def use(name: str) -> None:
    """Select an installed engine."""
    from pannier.installer import installing

    before = llama_build.selected()
    with showing_steps() as report:
        installing.use(name, report)
    _announce(name, before)


@engine.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True, shell_complete=_complete_name)
def remove(names: tuple[str, ...]) -> None:
    """Delete installed engines."""
    from pannier.installer import installing

    for name in names:
        was_selected = name == llama_build.selected()
        with showing_steps() as report:
            installing.remove(name, report)
        print(f"deleted '{name}'")
        if was_selected:
            note("No engine is selected now. Select one with `pannier engine use`, or the next run installs one.")


def _announce(name: str, before: str | None) -> None:
    from pannier.installer import engines

    print(f"'{name}' is selected")
    if before and before != name and (running := engines.holders(before)):
        note(f"Process {', '.join(map(str, running))} keeps {before} until it is restarted.")
    _note_own_build()


def _note_own_build() -> None:
    if own := EngineSettings.from_env().engine_dir:
        note(f"PANNIER_ENGINE is set, so {own} is used in place of the selected engine.")
