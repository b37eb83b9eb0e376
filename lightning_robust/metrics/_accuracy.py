"""Accuracy by class and by group. `preds` are labels ``(N,)`` or scores ``(N, K)``; the rest is ``(N,)``."""

from typing import Any

from torch import Tensor

from lightning_robust._checks import indices_in_range, whole_number
from lightning_robust.metrics._tally import TallyMetric, nanmin, rates, tally


def balanced_accuracy(preds: Tensor, target: Tensor, num_classes: int) -> Tensor:
    """The mean accuracy of the classes that occur in `target`.

    >>> import torch
    >>> balanced_accuracy(torch.tensor([0, 1, 1, 2]), torch.tensor([0, 1, 1, 1]), 4)
    tensor(0.8333)
    """
    return rates(tally(preds, target, target, num_classes, "label")).nanmean()


def worst_class_accuracy(preds: Tensor, target: Tensor, num_classes: int, *, worst: int = 1) -> Tensor:
    """The lowest accuracy among the classes that occur in `target`, or the mean of the `worst` lowest.

    >>> import torch
    >>> worst_class_accuracy(torch.tensor([0, 1, 1, 2]), torch.tensor([0, 1, 1, 1]), 4)
    tensor(0.6667)
    """
    return _mean_of_worst(tally(preds, target, target, num_classes, "label"), whole_number("worst", worst))


def worst_group_accuracy(preds: Tensor, target: Tensor, groups: Tensor, num_groups: int) -> Tensor:
    """The lowest accuracy among the groups that have samples.

    >>> import torch
    >>> worst_group_accuracy(torch.tensor([0, 1, 1]), torch.tensor([0, 1, 0]), torch.tensor([0, 2, 2]), 3)
    tensor(0.5000)
    """
    return nanmin(rates(tally(preds, target, groups, num_groups, "group")))


def worst_group_class_accuracy(
    preds: Tensor, target: Tensor, groups: Tensor, num_groups: int, num_classes: int
) -> Tensor:
    """The lowest accuracy among the pairs of group and class that have samples: the "worst group" of most papers.

    >>> import torch
    >>> worst_group_class_accuracy(torch.tensor([0, 1, 1]), torch.tensor([0, 1, 0]), torch.tensor([0, 1, 1]), 2, 2)
    tensor(0.)
    """
    # Only the pairs that occur are counted, since there may be far more pairs than samples.
    occurring, cells = _cells(target, groups, num_groups, num_classes).unique(return_inverse=True)
    return nanmin(rates(tally(preds, target, cells, len(occurring), "group")))


class ClassTallyMetric(TallyMetric):
    """A metric of the accuracies per class."""

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(whole_number("num_classes", num_classes), **kwargs)
        self.num_classes = num_classes

    def update(self, preds: Tensor, target: Tensor) -> None:
        self.counts += tally(preds, target, target, self.num_classes, "label")


class BalancedAccuracy(ClassTallyMetric):
    """The mean accuracy of the classes that occur.

    >>> import torch
    >>> BalancedAccuracy(4)(torch.tensor([0, 1, 1, 2]), torch.tensor([0, 1, 1, 1]))
    tensor(0.8333)
    """

    def compute(self) -> Tensor:
        return rates(self.counts).nanmean()


class WorstClassAccuracy(ClassTallyMetric):
    """The lowest accuracy among the classes that occur, or the mean of the `worst` lowest.

    >>> import torch
    >>> WorstClassAccuracy(4)(torch.tensor([0, 1, 1, 2]), torch.tensor([0, 1, 1, 1]))
    tensor(0.6667)
    """

    def __init__(self, num_classes: int, *, worst: int = 1, **kwargs: Any) -> None:
        super().__init__(num_classes, **kwargs)
        self.worst = whole_number("worst", worst)

    def compute(self) -> Tensor:
        return _mean_of_worst(self.counts, self.worst)


class WorstGroupAccuracy(TallyMetric):
    """The lowest accuracy among the groups that have samples.

    >>> import torch
    >>> WorstGroupAccuracy(3)(torch.tensor([0, 1, 1]), torch.tensor([0, 1, 0]), torch.tensor([0, 2, 2]))
    tensor(0.5000)
    """

    def __init__(self, num_groups: int, **kwargs: Any) -> None:
        super().__init__(whole_number("num_groups", num_groups), **kwargs)
        self.num_groups = num_groups

    def update(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        self.counts += tally(preds, target, groups, self.num_groups, "group")

    def compute(self) -> Tensor:
        return nanmin(rates(self.counts))


class WorstGroupClassAccuracy(TallyMetric):
    """The lowest accuracy among the pairs of group and class that have samples.

    >>> import torch
    >>> WorstGroupClassAccuracy(2, 2)(torch.tensor([0, 1, 1]), torch.tensor([0, 1, 0]), torch.tensor([0, 1, 1]))
    tensor(0.)
    """

    def __init__(self, num_groups: int, num_classes: int, **kwargs: Any) -> None:
        super().__init__(whole_number("num_groups", num_groups) * whole_number("num_classes", num_classes), **kwargs)
        self.num_groups, self.num_classes = num_groups, num_classes

    def update(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        cells = _cells(target, groups, self.num_groups, self.num_classes)
        self.counts += tally(preds, target, cells, self.num_groups * self.num_classes, "group")

    def compute(self) -> Tensor:
        return nanmin(rates(self.counts))


def _cells(target: Tensor, groups: Tensor, num_groups: int, num_classes: int) -> Tensor:
    if groups.shape != target.shape:
        raise ValueError(
            f"Got labels of shape {tuple(target.shape)} and groups of shape {tuple(groups.shape)}. "
            "Pass one of each per sample."
        )
    indices_in_range("label", target.long(), num_classes)
    indices_in_range("group", groups.long(), num_groups)
    return groups.long() * num_classes + target.long()


def _mean_of_worst(counts: Tensor, worst: int) -> Tensor:
    # NaN sorts last, so absent classes come after every class that occurs.
    return rates(counts).sort().values[:worst].nanmean()
