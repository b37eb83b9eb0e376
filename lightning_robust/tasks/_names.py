"""The tasks that have a name."""

from lightning_robust._checks import one_of
from lightning_robust.tasks._base import Task
from lightning_robust.tasks._multiclass import Multiclass

_NAMED = {"multiclass": Multiclass}


def as_task(task: str | Task) -> Task:
    """The task that a ``task=`` argument stands for."""
    if isinstance(task, str):
        return _NAMED[one_of("task", task, _NAMED)]()
    if not isinstance(task, Task):
        raise TypeError(f"`task` is {task!r:.80}. Pass a name, or an instance of `lightning_robust.tasks.Task`.")
    return task
