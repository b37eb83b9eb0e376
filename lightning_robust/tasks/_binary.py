"""One of two classes per sample, from one logit."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._labels import unwrap_logits
from lightning_robust._precision import at_least_fp32
from lightning_robust.batch import as_indices
from lightning_robust.tasks._base import Columns, Task, wrong_outputs, wrong_targets
from lightning_robust.tasks._multiclass import Multiclass


class Binary(Task):
    """One logit per sample, ``(B,)`` or ``(B, 1)``, and labels ``(B,)`` of 0 or 1. Logs what `Multiclass` does.

    >>> Binary().scores(torch.tensor([[2.0], [-1.0], [torch.nan]]), torch.tensor([1, 1, 0]))["preds"]
    tensor([ 1,  0, -1])
    """

    name = "binary"
    num_classes = 2

    def read_target(self, target: Tensor) -> Tensor:
        return as_indices("labels", target, task="binary")

    def read_outputs(self, returned: Any) -> Tensor:
        logits = unwrap_logits(returned)
        if not isinstance(logits, Tensor) or logits.shape[1:] not in ((), (1,)):
            raise wrong_outputs(self, logits, "one logit per sample")
        return logits.reshape(-1, 1)

    def check_targets(self, outputs: Tensor, target: Tensor) -> None:
        if target.shape != outputs.shape[:1] or ((target != 0) & (target != 1)).any():
            raise wrong_targets(self, target, "one label of 0 or 1 per sample")

    def num_outputs(self, num_classes: int) -> int:
        return 1

    def classes(self, target: Tensor) -> Tensor:
        return target

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        logits = at_least_fp32(outputs).reshape(target.shape)
        return F.binary_cross_entropy_with_logits(logits, target.to(logits.dtype), reduction="none")

    def scores(self, outputs: Tensor, target: Tensor) -> Columns:
        logits = outputs.reshape(target.shape)
        preds = (logits > 0).long().masked_fill(logits.isnan(), -1)
        return {"loss": self.losses(outputs, target), "preds": preds, "target": target}

    def summarise(self, columns: Columns) -> Mapping[str, Tensor | float]:
        return Multiclass().summarise(columns)

    def predict(self, outputs: Tensor) -> Tensor:
        """The probability of class 1, ``(B,)``."""
        return outputs.float().sigmoid().flatten()

    def tabulate(self, predictions: Tensor, class_names: Sequence[str]) -> dict[str, list[Any]]:
        return Multiclass().tabulate(torch.stack([1 - predictions, predictions], 1), class_names)
