"""One class per sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._checks import indices_in_range
from lightning_robust._labels import check_logits, check_soft_labels, hard_labels, predicted_labels
from lightning_robust.batch import class_labels
from lightning_robust.losses import CrossEntropyLoss
from lightning_robust.metrics.functional import (
    balanced_accuracy,
    worst_class_accuracy,
    worst_group_accuracy,
    worst_group_class_accuracy,
)
from lightning_robust.tasks._base import Columns, Task


class Multiclass(Task):
    """The default task: logits ``(B, K)``, and labels ``(B,)`` or soft labels ``(B, K)``.

    >>> Multiclass().scores(torch.tensor([[0.0, 1.0], [torch.nan, 1.0]]), torch.tensor([1, 1]))["preds"]
    tensor([ 1, -1])
    """

    name = "multiclass"

    def read_target(self, target: Tensor) -> Tensor:
        return class_labels(target)

    def classes_in_targets(self, target: Tensor) -> int:
        return target.shape[1] if target.ndim == 2 else max(2, int(target.max()) + 1)

    def classes(self, target: Tensor) -> Tensor:
        return hard_labels(target)

    def criterion(self) -> Callable[[Tensor, Tensor], Tensor]:
        return CrossEntropyLoss() if type(self).losses is Multiclass.losses else self.losses

    def read_outputs(self, returned: Any) -> Tensor:
        return check_logits(returned)

    def check_targets(self, outputs: Tensor, target: Tensor) -> None:
        if target.ndim == 1:
            indices_in_range("label", target, outputs.shape[1])
        else:
            check_soft_labels(target)

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(outputs, target, reduction="none")

    def scores(self, outputs: Tensor, target: Tensor) -> Columns:
        if target.ndim == 2:
            check_soft_labels(target)
        return {
            "loss": self.losses(outputs.float(), target),
            "preds": predicted_labels(outputs),
            "target": hard_labels(target),
        }

    def summarise(self, columns: Columns) -> Mapping[str, Tensor | float]:
        preds, target, groups = columns["preds"], columns["target"], columns.get("group")
        num_classes = int(target.max()) + 1
        num_groups = 0 if groups is None else int(groups.max()) + 1
        return {
            "loss": columns["loss"].mean(),
            "accuracy": (preds == target).float().mean(),
            "balanced_accuracy": balanced_accuracy(preds, target, num_classes),
            "worst_class_accuracy": worst_class_accuracy(preds, target, num_classes),
            "worst_group_accuracy": (
                torch.nan if groups is None else worst_group_accuracy(preds, target, groups, num_groups)
            ),
            "worst_group_class_accuracy": (
                torch.nan
                if groups is None
                else worst_group_class_accuracy(preds, target, groups, num_groups, num_classes)
            ),
        }

    def predict(self, outputs: Tensor) -> Tensor:
        """Class probabilities ``(B, K)``."""
        return outputs.float().softmax(1)

    def tabulate(self, predictions: Tensor, class_names: Sequence[str]) -> dict[str, list[Any]]:
        return {
            "prediction": [class_names[label] for label in predictions.argmax(1)],
            **{f"probability_{name}": own for name, own in zip(class_names, predictions.T.tolist(), strict=True)},
        }
