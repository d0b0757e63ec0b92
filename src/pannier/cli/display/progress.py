"""Progress on stderr: bars and spinners on a terminal, one plain line per step anywhere else."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from pannier.cli.client import Json
from pannier.cli.display.terminal import note, printable, takes_escapes

Report = Callable[[Json], None]


def follow(updates: Iterable[Json]) -> None:
    """Show a stream of updates to its end."""
    with reporting() as report:
        for update in updates:
            report(update)


@contextmanager
def reporting() -> Iterator[Report]:
    """Yield a function that shows a `{status, total?, completed?, unit?}`."""
    if takes_escapes(sys.stderr):
        from pannier.cli.display.bars import Steps  # rich is slow to import

        with Steps() as steps:
            yield steps.report
        return
    seen = set()

    def report(update: Json) -> None:
        if (status := update.get("status")) and status not in seen:
            seen.add(status)
            note(printable(status))

    yield report


@contextmanager
def spinner() -> Iterator[Callable[[], None]]:
    """Spin until the block ends, or calls what it is given."""
    if not takes_escapes(sys.stderr):
        yield lambda: None
        return
    from pannier.cli.display.bars import spinning

    with spinning() as live:
        yield live.stop
