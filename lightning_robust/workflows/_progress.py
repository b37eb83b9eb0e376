"""Progress over many runs: live bars in a terminal, a line per run anywhere."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from lightning_robust._files import printable


class RunProgress(Callback):
    """A context manager around all runs, and the callback that follows each one's steps.

    The `rank` of one of several processes gets lines alone, since their bars would overwrite each other.
    """

    def __init__(self, total: int, *, enabled: bool, rank: int | None = None) -> None:
        self._console = Console(stderr=True, quiet=not enabled, highlight=False)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        has_bars = self._console.is_terminal and rank is None
        self._bars = Progress(*columns, console=self._console, transient=True, disable=not has_bars)
        self._all, self._one = self._bars.add_task("all runs", total=total), self._bars.add_task("", total=None)
        self._total, self._done, self._name, self._rank = total, 0, "", rank

    def __enter__(self) -> "RunProgress":
        if not self._bars.disable:
            self._bars.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def begin(self, name: str) -> None:
        self._name = printable(name)
        self._bars.reset(self._one, description=self._name)

    def finish(self, outcome: str) -> None:
        self._done += 1
        self._bars.advance(self._all)
        place = f"{self._done}/{self._total}" if self._rank is None else f"rank {self._rank}"
        self._console.print(Text(f"[{place}] {self._name}: {printable(outcome)}"), soft_wrap=True)

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self._bars.update(self._one, total=max(1, trainer.estimated_stepping_batches))

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._bars.update(self._one, completed=trainer.global_step)
