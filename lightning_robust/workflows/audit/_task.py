"""Which task an audit is for."""

from collections.abc import Sequence
from typing import Any

from lightning_robust.models._text import find_tokenizer
from lightning_robust.tasks import Binary, CausalLM, Multiclass, Multilabel, Preference, Regression, Task
from lightning_robust.tasks._names import NAMED, as_task


def choose_task(given: str | Task | None, models: Sequence[Any]) -> Task:
    """The task that is `given`, else the first that a model has of its own, else one class per sample."""
    owned = [own for model in models if isinstance(own := getattr(model, "task", None), Task)]
    # A name stands for the model's own task of that name, with its settings.
    task = next((own for own in owned if given in (None, own.name)), None) or as_task(given or "multiclass")
    for own in owned:
        if own.name != task.name and None not in (own.name, task.name) and not all(map(is_one_class, (own, task))):
            raise ValueError(
                f"The audit's task is {task.name!r}, and a model was trained for {own.name!r}. Audit that model with "
                f"task={own.name!r}, beside no baseline of another task."
            )
    tokenizers = [own.tokenizer for model in models if (own := find_tokenizer(model))]
    is_tokenised_once = isinstance(task, CausalLM | Preference) and len(tokenizers) > 1
    if is_tokenised_once and tokenizers[0].get_vocab() != tokenizers[1].get_vocab():
        raise ValueError(
            "The two models have different tokenizers, so one set of tokens cannot serve both. Audit each alone."
        )
    return task


def is_one_class(task: Task) -> bool:
    """Whether each sample has one class, and is either right or wrong."""
    return isinstance(task, Multiclass | Binary)


def can_repair(task: Task) -> bool:
    return is_one_class(task) or isinstance(task, Multilabel | Regression)


def task_name(task: Task) -> str | None:
    """What ``task=`` can say in place of `task`, if anything can."""
    is_named = task.name in NAMED and type(task) is NAMED[task.name]
    return task.name if is_named and vars(task) == vars(type(task)()) else None
