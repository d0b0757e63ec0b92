"""Progress as a terminal shows it."""

from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import Progress, Task, TaskID
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from pannier.cli import human
from pannier.cli.client import Json
from pannier.cli.terminal import printable


class _Steps(Progress):
    """A line per step: a bar where it has a size, and a spinner on the one in hand."""

    spinner = Spinner("dots")

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.tasks:
            if task.total:
                yield _bar(task)
            elif task.stop_time is None:
                yield Text.assemble(f"{task.description} ", str(self.spinner.render(self.get_time())))
            else:
                yield Text(task.description)


def _bar(task: Task) -> Table:
    figures = human.size(int(task.total or 0))
    if not task.finished:
        figures = f"{human.size(int(task.completed))}/{figures}"
        if task.speed and task.time_remaining is not None:
            figures += f"  {human.size(int(task.speed))}/s  {human.duration(int(task.time_remaining) * 10**9)}"
    line = Table.grid(padding=(0, 1), expand=True)
    line.add_column(no_wrap=True)
    line.add_column(ratio=1)
    line.add_column(no_wrap=True, justify="right", min_width=32)
    label = Text(f"{task.description}: {int(task.percentage):3d}%")
    line.add_row(label, ProgressBar(task.total, task.completed), figures)
    return line


def draw(updates: Iterable[Json]) -> None:
    tasks: dict[str, TaskID] = {}
    with _Steps(console=Console(stderr=True), redirect_stdout=False) as steps:
        try:
            for update in updates:
                status, figures = update.get("status", ""), (update.get("total"), update.get("completed", 0))
                if status not in tasks:
                    _stop_all(steps)
                    # Starting at `completed` keeps the part of a resumed download out of its rate.
                    tasks[status] = steps.add_task(printable(status), total=figures[0], completed=figures[1])
                steps.update(tasks[status], total=figures[0], completed=figures[1])
        finally:
            _stop_all(steps)


def _stop_all(steps: Progress) -> None:
    for task in steps.tasks:
        if not task.total:
            steps.stop_task(task.id)


def spinning() -> Live:
    return Live(Spinner("dots"), console=Console(stderr=True), transient=True, redirect_stdout=False)
