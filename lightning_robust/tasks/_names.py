"""The tasks that have a name."""

from typing import Any

from lightning_robust._checks import one_of
from lightning_robust.tasks._base import Task
from lightning_robust.tasks._binary import Binary
from lightning_robust.tasks._causal_lm import CausalLM
from lightning_robust.tasks._multiclass import Multiclass
from lightning_robust.tasks._multilabel import Multilabel
from lightning_robust.tasks._preference import Preference
from lightning_robust.tasks._regression import Regression
from lightning_robust.tasks._segmentation import Segmentation

NAMED: dict[Any, type[Task]] = {
    task.name: task for task in (Multiclass, Binary, Multilabel, Regression, Segmentation, CausalLM, Preference)
}


def as_task(task: str | Task) -> Task:
    """The task that a ``task=`` argument stands for."""
    if isinstance(task, str):
        return NAMED[one_of("task", task, NAMED)]()
    if not isinstance(task, Task):
        raise TypeError(f"`task` is {task!r:.80}. Pass a name, or an instance of `lightning_robust.tasks.Task`.")
    return task


def check_suits(task: Task, datamodule: Any) -> None:
    """Refuse a named task other than the one that `datamodule` declares for its targets."""
    declared, classes = getattr(datamodule, "task", None), getattr(datamodule, "num_classes", None)
    if task.name is None or not isinstance(declared, str) or declared not in NAMED:
        return
    if task.name == "binary" and declared == "multiclass" and isinstance(classes, int) and classes > 2:
        raise ValueError(f"The task is 'binary', and the data has {classes} classes. Pass task='multiclass'.")
    # A language model reads the texts alone, whatever their labels.
    reads_texts = task.name == "causal_lm" and declared != "preference" and getattr(datamodule, "modality", 0) == "text"
    if task.name != declared and {task.name, declared} != {"binary", "multiclass"} and not reads_texts:
        raise ValueError(
            f"The task is {task.name!r}, and the data's targets are for {declared!r}. Pass task={declared!r}."
        )


def check_trained_for(task: Task, trained: str) -> None:
    """Refuse one of this library's tasks for weights that were trained for the task whose class is `trained`."""
    if type(task) in NAMED.values() and type(task).__name__ != trained:
        name = next((name for name, own in NAMED.items() if own.__name__ == trained), None)
        remedy = "that as `task=`" if name is None else f"task={name!r}"
        raise ValueError(f"The checkpoint was trained for the task {trained}. Pass {remedy}.")
