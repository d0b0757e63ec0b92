"""`pannier usage`."""

import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import click

from pannier.cli.client import Json
from pannier.cli.command import Command
from pannier.cli.connect import connect
from pannier.cli.display.terminal import table

_GROUPS = ("day", "key", "model")
_COUNTS = ("requests", "unfinished", "prompt_tokens", "cached_tokens", "output_tokens")
_DEFAULT_DAYS = 30


def _groups(_context: click.Context, _parameter: click.Parameter, text: str) -> list[str]:
    groups = list(dict.fromkeys(word.strip() for word in text.lower().split(",")))
    if not set(groups) <= set(_GROUPS):
        raise click.BadParameter("name any of day, key and model, with commas between them")
    return groups


@click.command(cls=Command)
@click.option("--since", type=click.DateTime(["%Y-%m-%d"]), metavar="DAY", help="Start at this day, not 30 days back.")
@click.option("--by", default=",".join(_GROUPS), show_default=True, callback=_groups, help="What gets a row.")
@click.option("--json", "as_json", is_flag=True, help="Print the rows as JSON.")
def usage(since: datetime | None, by: list[str], as_json: bool) -> None:
    """Show tokens by day (UTC), key and model."""
    first = (since or datetime.now(UTC) - timedelta(_DEFAULT_DAYS - 1)).date()
    with connect() as client:
        rows = _summed(client.call("GET", f"/api/usage?since={first}")["usage"], by)
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    heads = [name.removesuffix("_tokens").upper() for name in (*by, *_COUNTS)]
    print(table([heads, *([str(value) or "-" for value in row.values()] for row in rows)]))


def _summed(rows: list[Json], by: list[str]) -> list[Json]:
    sums: dict[tuple[str, ...], Counter[str]] = {}
    for row in rows:
        sums.setdefault(tuple(row[name] for name in by), Counter()).update({name: row[name] for name in _COUNTS})
    return [dict(zip(by, group, strict=True)) | sums[group] for group in sorted(sums)]
