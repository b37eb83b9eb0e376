"""Which methods, criteria and penalties go with which task."""

from collections.abc import Iterable
from typing import Any

from lightning_robust.losses import BalancedSoftmaxLoss, ClassBalancedLoss, CrossEntropyLoss, FocalLoss
from lightning_robust.penalties import (
    ConfusionSpectralPenalty,
    GroupGapPenalty,
    InvariancePenalty,
    SimplexGeometryPenalty,
)
from lightning_robust.tasks import Task

# These take a softmax over classes, which would run on most other tasks' outputs and mean nothing there.
_MULTICLASS_ONLY = (
    BalancedSoftmaxLoss,
    ClassBalancedLoss,
    ConfusionSpectralPenalty,
    CrossEntropyLoss,
    FocalLoss,
    GroupGapPenalty,
    InvariancePenalty,
    SimplexGeometryPenalty,
)


def check_method(method: Any, task: Task) -> None:
    """Refuse a task that the class `method` does not serve, and name the methods that do."""
    if method.serves(task):
        return
    from lightning_robust import methods

    serving = [name for name in methods.__all__ if name != "RobustModule" and getattr(methods, name).serves(task)]
    scope = ", ".join(own.__name__ for own in method.supported_tasks) + " only"
    if isinstance(task, method.supported_tasks):
        scope = "other tasks"
    raise ValueError(
        f"{method.__name__} serves {scope}, and the task is {type(task).__name__}. "
        f"Use one of {', '.join(sorted(serving))}.{_two_logits(task)}"
    )


def check_pieces(pieces: Iterable[Any], task: Task) -> None:
    """Refuse a criterion or a penalty that needs one class per sample, under a named task that has none."""
    for piece in pieces:
        if isinstance(piece, _MULTICLASS_ONLY) and task.name not in (None, "multiclass"):
            raise ValueError(
                f"{type(piece).__name__} serves the multiclass task only, and the task is {task.name!r}. "
                f"Leave it out.{_two_logits(task)}"
            )


def _two_logits(task: Task) -> str:
    return " Or give the network two logits and pass task='multiclass'." if task.name == "binary" else ""
