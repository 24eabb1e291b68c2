"""Progress bars."""

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TimeElapsedColumn


def create_progress_bars(is_shown: bool) -> Progress:
    """Disabled in a log or a notebook, where callers print plain lines to its console instead."""
    console = Console(stderr=True, quiet=not is_shown, markup=False, highlight=False)
    is_live = is_shown and console.is_terminal and not console.is_jupyter
    columns = "{task.description}", BarColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, disable=not is_live)


class ProgressDisplay:
    """A bar for each stage, or a line where bars are disabled."""

    def __init__(self, bars: Progress) -> None:
        self._bars, self._label = bars, ""
        self._task: TaskID | None = None

    def show_stage(self, label: str) -> None:
        if label != self._label:
            self.report_fraction(1.0)
            self._label, self._task = label, self._bars.add_task(label, total=None)
            if self._bars.disable:
                self._bars.console.print(f"  {label}")

    def report_fraction(self, fraction: float) -> None:
        if self._task is not None:
            self._bars.update(self._task, total=1, completed=min(fraction, 1))
