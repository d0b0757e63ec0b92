"""`pannier prune`."""

import click

from pannier.cli.client import Json
from pannier.cli.command import Command
from pannier.cli.connect import connect
from pannier.cli.display import human
from pannier.cli.display.terminal import printable, table

_NAME_LENGTH = 19  # "sha256-" and the 12 digits that other commands show


@click.command(cls=Command)
@click.option("--yes", "-y", is_flag=True, help="Remove it.")
def prune(yes: bool) -> None:
    """Show what takes up disk and serves no model."""
    with connect() as client:
        unused = client.call("POST", "/api/prune", {"remove": yes})["unused"]
    if not unused:
        print("nothing is unused")
        return
    going = [each for each in unused if not each.get("kept")]
    rows = [(each["kind"], each["name"][:_NAME_LENGTH], human.size(each["size"]), _state(each, yes)) for each in unused]
    print(table([("KIND", "NAME", "SIZE", "STATE"), *rows]), end="\n\n")
    for reason in dict.fromkeys(each["kept"] for each in unused if each.get("kept")):
        print(f"{_total([each for each in unused if each.get('kept') == reason])} kept: {printable(reason)}")
    if going:
        print(f"removed {_total(going)}" if yes else f"{_total(going)} can be removed with: pannier prune --yes")


def _state(each: Json, removed: bool) -> str:
    return "kept" if each.get("kept") else "removed" if removed else "unused"


def _total(unused: list[Json]) -> str:
    return human.size(sum(each["size"] for each in unused))
