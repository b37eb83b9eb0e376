"""Any number of labels per sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional.classification import binary_average_precision

from lightning_robust._labels import unwrap_logits
from lightning_robust._precision import at_least_fp32
from lightning_robust.tasks._base import (
    Columns,
    Task,
    share_wrong,
    worst_group,
    wrong_outputs,
    wrong_targets,
)

_TARGETS = "a row of 0s and 1s per sample, (batch, labels)"


class Multilabel(Task):
    """Logits and targets ``(B, L)``. A label is predicted if its logit is positive.

    A soft target trains as it is, and is scored as present above one half. ``macro_f1`` leaves out a label that
    is neither present nor predicted anywhere, and ``mean_average_precision`` one that is never present.

    >>> Multilabel().scores(torch.tensor([[2.0, -1.0]]), torch.tensor([[1.0, 1.0]]))["accuracy"]
    tensor([0.5000])
    """

    name = "multilabel"

    def read_target(self, target: Tensor) -> Tensor:
        if not isinstance(target, Tensor) or target.ndim != 2:
            raise wrong_targets(self, target, _TARGETS)
        if not target.is_floating_point():
            # Afterwards token ids could no longer be told from measurements.
            self._check_values(target)
        return at_least_fp32(target)

    def read_outputs(self, returned: Any) -> Tensor:
        logits = unwrap_logits(returned)
        if not isinstance(logits, Tensor) or logits.ndim != 2:
            raise wrong_outputs(self, logits, "one logit per label, (batch, labels)")
        return logits

    def check_targets(self, outputs: Tensor, target: Tensor) -> None:
        self._check_values(target)
        if target.shape != outputs.shape:
            raise wrong_targets(self, target, f"targets of the same shape as the outputs, {tuple(outputs.shape)}")

    def losses(self, outputs: Tensor, target: Tensor) -> Tensor:
        logits = at_least_fp32(outputs)
        return F.binary_cross_entropy_with_logits(logits, target.to(logits.dtype), reduction="none").mean(1)

    def attack_objective(self, outputs: Tensor, target: Tensor) -> Tensor:
        return share_wrong(torch.where(target > 0.5, outputs, -outputs), torch.ones_like(target))

    def scores(self, outputs: Tensor, target: Tensor) -> Columns:
        columns = {"loss": self.losses(outputs, target), "logits": outputs.float(), "target": target > 0.5}
        return {**columns, "accuracy": _hits(columns).float().mean(1)}

    def summarise(self, columns: Columns) -> Mapping[str, Tensor | float]:
        return {
            "loss": columns["loss"].mean(),
            "accuracy": columns["accuracy"].mean(),
            "macro_f1": label_f1(columns).nanmean(),
            "mean_average_precision": label_average_precision(columns).nanmean(),
            "worst_group_accuracy": worst_group(columns, lambda own: own["accuracy"].mean()),
            "worst_group_class_accuracy": worst_group(columns, _worst_cell),
        }

    def predict(self, outputs: Tensor) -> Tensor:
        """Each label's probability, ``(B, L)``."""
        return outputs.float().sigmoid()

    def tabulate(self, predictions: Tensor, class_names: Sequence[str]) -> dict[str, list[Any]]:
        present = ([class_names[label] for label in row.nonzero()[:, 0]] for row in predictions > 0.5)
        headers = (f"probability_{name}" for name in class_names)
        return {"prediction": list(map("|".join, present)), **dict(zip(headers, predictions.T.tolist(), strict=True))}

    def _check_values(self, target: Tensor) -> None:
        if not ((target >= 0) & (target <= 1)).all():
            raise wrong_targets(self, target, f"{_TARGETS}, with no value missing or outside 0 to 1")


def label_f1(columns: Columns) -> Tensor:
    """Each label's F1, ``(L,)``. NaN for one that is neither present nor predicted."""
    hits = _hits(columns)
    found = 2 * (hits & columns["target"]).sum(0)
    return found / (found + (~hits).sum(0))


def label_average_precision(columns: Columns) -> Tensor:
    """Each label's average precision, ``(L,)``. NaN for one that is never present."""
    areas = torch.full(columns["target"].shape[1:], torch.nan)
    for label in columns["target"].any(0).nonzero()[:, 0]:
        logits, present = columns["logits"][:, label], columns["target"][:, label]
        # A NaN ranks on the wrong side of everything. Ranks stand in for probabilities, which would saturate.
        ranks = logits.where(~logits.isnan(), torch.where(present, -torch.inf, torch.inf)).unique(return_inverse=True)
        areas[label] = binary_average_precision(ranks[1].double() / len(logits), present.long(), validate_args=False)
    return areas


def _hits(columns: Columns) -> Tensor:
    return torch.where(columns["target"], columns["logits"] > 0, columns["logits"] <= 0)


def _worst_cell(columns: Columns) -> Tensor:
    """The lowest accuracy on the samples that have a label, or on those that lack it."""
    cells = torch.cat([columns["target"], ~columns["target"]], 1)
    return ((_hits(columns).repeat(1, 2) & cells).sum(0) / cells.sum(0))[cells.any(0)].min()
