"""Accuracy under attack. A sample counts only if both its clean and its adversarial prediction are right.

Predictions are labels ``(N,)`` or scores ``(N, K)``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_robust._checks import whole_number
from lightning_robust._labels import is_unanswered
from lightning_robust.losses._counts import read_counts
from lightning_robust.metrics._long_tail import shot_masks
from lightning_robust.metrics._tally import TallyMetric, as_labels, rates, tally


def balanced_robust_accuracy(
    clean_preds: Tensor, adversarial_preds: Tensor, target: Tensor, num_classes: int
) -> Tensor:
    """The mean robust accuracy of the classes that occur in `target`.

    >>> target = torch.tensor([0, 0, 1])
    >>> balanced_robust_accuracy(torch.tensor([0, 1, 1]), torch.tensor([0, 0, 1]), target, 2)
    tensor(0.7500)
    """
    return rates(_robust_tally(clean_preds, adversarial_preds, target, num_classes)).nanmean()


def tail_robust_accuracy(
    clean_preds: Tensor, adversarial_preds: Tensor, target: Tensor, class_counts: Sequence[int] | Tensor
) -> Tensor:
    """The mean robust accuracy of the rarest third of the classes by training count; NaN if none occurs.

    >>> target = torch.tensor([0, 1, 1, 2])
    >>> tail_robust_accuracy(target, torch.tensor([0, 1, 0, 2]), target, [50, 5, 20])
    tensor(0.5000)
    """
    counts = read_counts(class_counts)
    return _tail_mean(_robust_tally(clean_preds, adversarial_preds, target, len(counts)), counts)


def tail_classes(class_counts: Tensor) -> Tensor:
    """A mask ``(K,)`` of the rarest ⌊K/3⌋ classes, and at least one. Among equals the later class is the rarer."""
    return shot_masks(class_counts, by="rank")["few"]


class _RobustTallyMetric(TallyMetric):
    def update(self, clean_preds: Tensor, adversarial_preds: Tensor, target: Tensor) -> None:
        self.counts += _robust_tally(clean_preds, adversarial_preds, target, self.counts.shape[1])


class BalancedRobustAccuracy(_RobustTallyMetric):
    """The mean robust accuracy of the classes that occur.

    >>> BalancedRobustAccuracy(2)(torch.tensor([0, 1, 1]), torch.tensor([0, 0, 1]), torch.tensor([0, 0, 1]))
    tensor(0.7500)
    """

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(whole_number("num_classes", num_classes), **kwargs)
        self.num_classes = num_classes

    def compute(self) -> Tensor:
        return rates(self.counts).nanmean()


class TailRobustAccuracy(_RobustTallyMetric):
    """The mean robust accuracy of the rarest third of the classes by training count.

    >>> target = torch.tensor([0, 1, 1, 2])
    >>> TailRobustAccuracy([50, 5, 20])(target, torch.tensor([0, 1, 0, 2]), target)
    tensor(0.5000)
    """

    def __init__(self, class_counts: Sequence[int] | Tensor, **kwargs: Any) -> None:
        counts = read_counts(class_counts)
        super().__init__(len(counts), **kwargs)
        self.class_counts = counts

    def compute(self) -> Tensor:
        return _tail_mean(self.counts, self.class_counts)


def _robust_tally(clean_preds: Tensor, adversarial_preds: Tensor, target: Tensor, num_classes: int) -> Tensor:
    clean, adversarial = (
        as_labels(preds).masked_fill(is_unanswered(preds), -1) for preds in (clean_preds, adversarial_preds)
    )
    if clean.shape != adversarial.shape:
        raise ValueError(
            f"Got {len(clean)} clean and {len(adversarial)} adversarial predictions. Pass one of each per sample."
        )
    return tally(torch.where(clean == adversarial, clean, -1), target, target, num_classes, "label")


def _tail_mean(counts: Tensor, class_counts: Tensor) -> Tensor:
    return rates(counts)[tail_classes(class_counts).to(counts.device)].nanmean()
