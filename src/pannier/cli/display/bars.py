"""Progress as a terminal shows it."""

from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import Progress, Task, TaskID
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from pannier.cli.client import Json
from pannier.cli.display import human
from pannier.cli.display.terminal import printable


class Steps(Progress):
    """A line per step: a bar where it has a size, and a spinner on the one in hand."""

    def __init__(self) -> None:
        self._spinner = Spinner("dots")
        self._by_status: dict[str, TaskID] = {}
        self._in_hand: TaskID | None = None
        super().__init__(console=Console(stderr=True), redirect_stdout=False)

    def report(self, update: Json) -> None:
        status, total, completed = update.get("status", ""), update.get("total"), update.get("completed", 0)
        if status not in self._by_status:
            # Starting at `completed` keeps the old part of a resumed download out of its rate.
            self._by_status[status] = self.add_task(printable(status), total=total, completed=completed)
        self._in_hand = self._by_status[status]
        self.update(self._in_hand, total=total, completed=completed, unit=update.get("unit", "bytes"))

    def stop(self) -> None:
        self._in_hand = None
        if self.tasks:
            super().stop()
        else:
            self.live.transient = True  # it leaves no empty line
            self.live.stop()

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.tasks:
            if task.total:
                yield _bar(task)
            elif task.id == self._in_hand:
                yield Text(f"{task.description} {self._spinner.render(self.get_time())}")
            else:
                yield Text(task.description)


def _figures(task: Task) -> str:
    completed, total = int(task.completed), int(task.total or 0)
    if (unit := task.fields.get("unit", "bytes")) != "bytes":
        return f"{completed}/{total} {unit}"
    if task.finished:
        return human.size(total)
    figures = f"{human.size(completed)}/{human.size(total)}"
    if task.speed and task.time_remaining is not None:
        figures += f"  {human.size(int(task.speed))}/s  {human.duration(int(task.time_remaining) * 10**9)}"
    return figures


def _bar(task: Task) -> Table:
    line = Table.grid(padding=(0, 1), expand=True)
    line.add_column(no_wrap=True)
    line.add_column(ratio=1)
    line.add_column(no_wrap=True, justify="right", min_width=32)
    label = Text(f"{task.description}: {int(task.percentage):3d}%")
    line.add_row(label, ProgressBar(task.total, task.completed), _figures(task))
    return line


def spinning() -> Live:
    return Live(Spinner("dots"), console=Console(stderr=True), transient=True, redirect_stdout=False)
