"""Progress on stderr: bars and spinners on a terminal, one plain line per step anywhere else."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from pannier.cli.client import Json
from pannier.cli.terminal import note, printable, takes_escapes


def follow(updates: Iterable[Json]) -> None:
    """Show a stream of `{status, total?, completed?}` to its end."""
    if takes_escapes(sys.stderr):
        from pannier.cli.bars import draw  # rich is slow to import

        draw(updates)
        return
    seen = set()
    for update in updates:
        if (status := update.get("status")) and status not in seen:
            seen.add(status)
            note(printable(status))


@contextmanager
def spinner() -> Iterator[Callable[[], None]]:
    """Spin until the block ends, or calls what it is given."""
    if not takes_escapes(sys.stderr):
        yield lambda: None
        return
    from pannier.cli.bars import spinning

    with spinning() as live:
        yield live.stop
