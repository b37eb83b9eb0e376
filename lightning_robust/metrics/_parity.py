"""Gaps between groups, from 0 (parity) to 1. `preds` are labels ``(N,)`` or scores ``(N, K)``; the rest is ``(N,)``.

A gap is the highest rate among the groups minus the lowest. A group for which the rate is undefined is skipped,
and the gap is NaN unless two groups remain. With more than two classes, each class is taken against the rest and
the widest gap counts.
"""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_robust._checks import indices_in_range, whole_number
from lightning_robust._labels import is_unanswered
from lightning_robust.metrics._tally import as_labels, nanmin, rates, tally


def demographic_parity(preds: Tensor, target: Tensor, groups: Tensor, num_groups: int, num_classes: int = 2) -> Tensor:
    """The gap between groups in how often a class is predicted.

    >>> demographic_parity(torch.tensor([1, 1, 1, 0]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]), 2)
    tensor(0.5000)
    """
    return _selection_gap(_count(preds, target, groups, num_groups, num_classes))


def equalised_odds(preds: Tensor, target: Tensor, groups: Tensor, num_groups: int, num_classes: int = 2) -> Tensor:
    """The wider of the gaps between groups in true positive rate and in false positive rate.

    >>> equalised_odds(torch.tensor([1, 1, 1, 0]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]), 2)
    tensor(1.)
    """
    return _odds_gap(_count(preds, target, groups, num_groups, num_classes))


def accuracy_parity(preds: Tensor, target: Tensor, groups: Tensor, num_groups: int) -> Tensor:
    """The gap between groups in accuracy.

    >>> accuracy_parity(torch.tensor([1, 1, 1, 0]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]), 2)
    tensor(0.5000)
    """
    return _widest_gap(rates(tally(preds, target, groups, num_groups, "group")))


class _GapMetric(Metric):
    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    counts: Tensor

    def __init__(self, num_groups: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_groups = whole_number("num_groups", num_groups)


class _ClassGapMetric(_GapMetric):
    def __init__(self, num_groups: int, num_classes: int = 2, **kwargs: Any) -> None:
        super().__init__(num_groups, **kwargs)
        self.num_classes = whole_number("num_classes", num_classes, at_least=2)
        self.add_state("counts", torch.zeros(3, num_groups, num_classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        self.counts += _count(preds, target, groups, self.num_groups, self.num_classes)


class DemographicParity(_ClassGapMetric):
    """The gap between groups in how often a class is predicted.

    >>> DemographicParity(2)(torch.tensor([1, 1, 1, 0]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]))
    tensor(0.5000)
    """

    def compute(self) -> Tensor:
        return _selection_gap(self.counts)


class EqualisedOdds(_ClassGapMetric):
    """The wider of the gaps between groups in true positive rate and in false positive rate.

    >>> EqualisedOdds(2)(torch.tensor([1, 1, 1, 0]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]))
    tensor(1.)
    """

    def compute(self) -> Tensor:
        return _odds_gap(self.counts)


class AccuracyParity(_GapMetric):
    """The gap between groups in accuracy.

    >>> AccuracyParity(2)(torch.tensor([1, 1, 1, 0]), torch.tensor([1, 0, 1, 0]), torch.tensor([0, 0, 1, 1]))
    tensor(0.5000)
    """

    def __init__(self, num_groups: int, **kwargs: Any) -> None:
        super().__init__(num_groups, **kwargs)
        self.add_state("counts", torch.zeros(2, num_groups, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, groups: Tensor) -> None:
        self.counts += tally(preds, target, groups, self.num_groups, "group")

    def compute(self) -> Tensor:
        return _widest_gap(rates(self.counts))


def _count(preds: Tensor, target: Tensor, groups: Tensor, num_groups: int, num_classes: int) -> Tensor:
    """``(3, G, K)``: hits, labels and predictions per group and class. A NaN score predicts nothing."""
    labels = as_labels(preds)
    if not labels.shape == target.shape == groups.shape:
        raise ValueError(
            f"Got {len(labels)} predictions, labels of shape {tuple(target.shape)} and groups of shape "
            f"{tuple(groups.shape)}. Pass one of each per sample."
        )
    target, groups = target.long(), groups.long()
    indices_in_range("group", groups, num_groups)
    indices_in_range("label", target, num_classes)
    indices_in_range("prediction", labels, num_classes)
    first_cell, cells = groups * num_classes, num_groups * num_classes
    predicted = labels.new_zeros(cells).index_add_(0, first_cell + labels, (~is_unanswered(preds)).long())
    counts = torch.cat([tally(preds, target, first_cell + target, cells, "label"), predicted[None]])
    return counts.view(3, num_groups, num_classes)


def _selection_gap(counts: Tensor) -> Tensor:
    _, actual, predicted = counts
    return _nan_if_unanswered(_widest_gap(predicted / actual.sum(1, keepdim=True)), counts)


def _odds_gap(counts: Tensor) -> Tensor:
    hits, actual, predicted = counts
    others = actual.sum(1, keepdim=True) - actual
    return _nan_if_unanswered(_widest_gap(torch.cat([hits / actual, (predicted - hits) / others], 1)), counts)


def _nan_if_unanswered(gap: Tensor, counts: Tensor) -> Tensor:
    # A network that returns NaN selects nobody in any group, which must not pass for parity.
    return gap.where(counts[1].sum() == counts[2].sum(), torch.nan)


def _widest_gap(by_group: Tensor) -> Tensor:
    """The widest range along the first axis, among the columns with at least two defined rates."""
    gaps = by_group.nan_to_num(0.0).amax(0) - by_group.nan_to_num(1.0).amin(0)
    return -nanmin(-gaps.where((~by_group.isnan()).sum(0) > 1, torch.nan).reshape(-1))
