"""Metrics of long-tailed recognition. `preds` are labels ``(N,)`` or scores ``(N, K)``; `target` is ``(N,)``."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_robust._checks import indices_in_range, number, one_of, whole_number
from lightning_robust._labels import is_unanswered
from lightning_robust._spectral import top_singular_triple
from lightning_robust.losses._counts import rarity_weights, read_counts
from lightning_robust.metrics._accuracy import ClassTallyMetric
from lightning_robust.metrics._tally import TallyMetric, as_labels, nanmin, rates, tally

_SHOTS = ("many", "medium", "few")


def shot_masks(class_counts: Sequence[int] | Tensor, *, by: Literal["count", "rank"] = "count") -> dict[str, Tensor]:
    """Which classes are ``many``, ``medium`` and ``few``, each as a boolean ``(K,)``."""
    counts = read_counts(class_counts)
    if one_of("by", by, ("count", "rank")) == "count":
        shots = (counts <= 100).long() + (counts < 20)
    else:
        ranks = counts.argsort(descending=True, stable=True).argsort()
        third = max(1, len(counts) // 3)
        shots = (ranks >= third).long() + (ranks >= len(counts) - third)
    return {name: shots == index for index, name in enumerate(_SHOTS)}


def shot_accuracy(
    preds: Tensor, target: Tensor, class_counts: Sequence[int] | Tensor, *, by: Literal["count", "rank"] = "count"
) -> dict[str, Tensor]:
    """The mean class accuracy among ``many``-, ``medium``- and ``few``-shot classes; NaN where there are none.

    By ``count`` these have over 100, 20 to 100, and under 20 training samples. By ``rank`` they are the ⌊K/3⌋
    largest classes, the rest, and the ⌊K/3⌋ smallest; of equal classes the first counts as larger.

    >>> shot_accuracy(torch.tensor([0, 1, 0]), torch.tensor([0, 1, 1]), [500, 50])
    {'many': tensor(1.), 'medium': tensor(0.5000), 'few': tensor(nan)}
    """
    masks = shot_masks(class_counts, by=by)
    return _mean_by_shot(tally(preds, target, target, len(class_counts), "label"), masks)


def worst_class_gap(
    preds: Tensor, target: Tensor, train_preds: Tensor, train_target: Tensor, num_classes: int
) -> Tensor:
    """Training minus test accuracy of the class that is worst on the test set; the mean over classes that tie.

    >>> labels = torch.tensor([0, 1, 1])
    >>> worst_class_gap(torch.tensor([0, 1, 0]), labels, labels, labels, 2)
    tensor(0.5000)
    """
    train = tally(train_preds, train_target, train_target, num_classes, "label")
    return gap_of_worst(tally(preds, target, target, num_classes, "label"), train)


def weighted_confusion_norm(
    preds: Tensor, target: Tensor, class_counts: Sequence[int] | Tensor, *, frequency_offset: float = 0.2
) -> Tensor:
    """‖C Λ‖₂, which CAR lowers: C_ij is the share of class j taken for another class i, Λ = diag((π + r₀)^−½).

    Classes missing from `target` add nothing. NaN without samples, or if a score is NaN.

    >>> weighted_confusion_norm(torch.tensor([0, 1, 0]), torch.tensor([0, 1, 1]), [95, 5])
    tensor(1.)
    """
    counts = read_counts(class_counts).to(target.device)
    rarity = rarity_weights(counts, _checked_offset(frequency_offset, counts))
    return _confusion_norm(_label_pairs(preds, target, len(counts)), rarity)


def gap_of_worst(test: Tensor, train: Tensor) -> Tensor:
    """:func:`worst_class_gap` from two tallies."""
    accuracies = rates(test)
    return (rates(train) - accuracies)[accuracies == nanmin(accuracies)].nanmean()


class ShotAccuracy(ClassTallyMetric):
    """The mean class accuracy among ``many``-, ``medium``- and ``few``-shot classes. See `shot_accuracy`.

    >>> ShotAccuracy([500, 50], by="rank")(torch.tensor([0, 1, 0]), torch.tensor([0, 1, 1]))
    {'many': tensor(1.), 'medium': tensor(nan), 'few': tensor(0.5000)}
    """

    def __init__(
        self, class_counts: Sequence[int] | Tensor, *, by: Literal["count", "rank"] = "count", **kwargs: Any
    ) -> None:
        masks = shot_masks(class_counts, by=by)
        super().__init__(len(class_counts), **kwargs)
        self.class_counts, self.by, self._masks = read_counts(class_counts), by, masks

    def compute(self) -> dict[str, Tensor]:
        return _mean_by_shot(self.counts, self._masks)


class WorstClassGap(TallyMetric):
    """Training minus test accuracy of the class that is worst on the test set.

    >>> gap, labels = WorstClassGap(2), torch.tensor([0, 1, 1])
    >>> gap.update(labels, labels, train=True)
    >>> gap.update(torch.tensor([0, 1, 0]), labels)
    >>> gap.compute()
    tensor(0.5000)
    """

    higher_is_better = False

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(2 * whole_number("num_classes", num_classes), **kwargs)
        self.num_classes = num_classes

    def update(self, preds: Tensor, target: Tensor, *, train: bool = False) -> None:
        self.counts.chunk(2, 1)[int(train)].add_(tally(preds, target, target, self.num_classes, "label"))

    def compute(self) -> Tensor:
        return gap_of_worst(*self.counts.chunk(2, 1))


class WeightedConfusionNorm(Metric):
    """The spectral norm of the error rates between classes, weighted by rarity. See `weighted_confusion_norm`.

    >>> WeightedConfusionNorm([95, 5])(torch.tensor([0, 1, 0]), torch.tensor([0, 1, 1]))
    tensor(1.)
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    pairs: list[Tensor]

    def __init__(self, class_counts: Sequence[int] | Tensor, *, frequency_offset: float = 0.2, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.class_counts = read_counts(class_counts)
        self.frequency_offset = _checked_offset(frequency_offset, self.class_counts)
        # With thousands of classes, one number per sample is far less to keep and exchange than K×K counts.
        self.add_state("pairs", [], dist_reduce_fx="cat")

    def update(self, preds: Tensor, target: Tensor) -> None:
        self.pairs.append(_label_pairs(preds, target, len(self.class_counts)))

    def compute(self) -> Tensor:
        pairs = dim_zero_cat(self.pairs) if len(self.pairs) else torch.zeros(0, device=self.device)
        return _confusion_norm(pairs, rarity_weights(self.class_counts.to(pairs.device), self.frequency_offset))

    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        # For a rank without samples torchmetrics would send floats where the others send integers.
        self.pairs = self.pairs or [torch.zeros(0, dtype=torch.long, device=self.device)]
        super()._sync_dist(*args, **kwargs)


def _mean_by_shot(counts: Tensor, masks: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: rates(counts)[mask.to(counts.device)].nanmean() for name, mask in masks.items()}


def _checked_offset(frequency_offset: float, counts: Tensor) -> float:
    offset = number("frequency_offset", frequency_offset, at_least=0)
    if offset == 0 and not counts.all():
        raise ValueError("A class without training samples has an infinite weight. Set `frequency_offset` above 0.")
    return offset


def _label_pairs(preds: Tensor, target: Tensor, num_classes: int) -> Tensor:
    """``target·K + prediction`` for each sample; −1 where a score is NaN."""
    tally(preds, target, target, num_classes, "label")  # Checks shapes and labels.
    labels = as_labels(preds)
    indices_in_range("prediction", labels, num_classes)
    return (target.long() * num_classes + labels).masked_fill(is_unanswered(preds), -1)


def _confusion_norm(pairs: Tensor, rarity: Tensor) -> Tensor:
    if len(pairs) == 0 or pairs.min() < 0:
        return rarity.new_tensor(torch.nan)
    size = len(rarity)
    by_true_class = rarity.new_zeros(size * size).index_add_(0, pairs, rarity.new_ones(len(pairs))).view(size, size)
    totals = by_true_class.sum(1).clamp_min(1)
    return top_singular_triple(by_true_class.fill_diagonal_(0), rarity / totals).value
