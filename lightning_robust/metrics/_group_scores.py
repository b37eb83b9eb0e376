"""Accuracy, balanced accuracy or AUROC per group, under any number of conditions and bootstrap resamples at once."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lightning_robust._checks import indices_in_range, one_of
from lightning_robust._labels import is_unanswered
from lightning_robust.metrics._tally import as_labels

BaseMetric = Literal["accuracy", "balanced_accuracy", "auroc"]
BASE_METRICS = ("accuracy", "balanced_accuracy", "auroc")


class Outcomes(NamedTuple):
    """`values` ``(N, conditions, W)`` from :func:`outcome_values`, with labels, groups and any units ``(N,)``."""

    values: Tensor
    target: Tensor
    groups: Tensor
    units: Tensor | None = None


def outcome_values(preds: Tensor, target: Tensor, metric: str) -> Tensor:
    """All that `metric` needs of each prediction, ``(N, W)``: whether it is right, or the scores to rank by."""
    if target.ndim != 1 or preds.shape[:1] != target.shape:
        raise ValueError(
            f"Got predictions of shape {tuple(preds.shape)} and labels of shape {tuple(target.shape)}. "
            "Pass one of each per sample."
        )
    if one_of("metric", metric, BASE_METRICS) != "auroc":
        return ((as_labels(preds) == target) & ~is_unanswered(preds))[:, None]
    if not preds.is_floating_point() or preds.ndim > 2:
        raise ValueError("AUROC needs scores, not labels. Pass (N, K) logits or probabilities, or (N,) for class 1.")
    scores = preds.detach().float() if preds.ndim == 2 else preds.detach().float()[:, None]
    if scores.shape[1] <= 2:
        return scores if scores.shape[1] == 1 else scores[:, 1:] - scores[:, :1]
    # Judged over the whole batch, since one row of logits can sum to 1 by chance.
    are_probabilities = (is_unanswered(scores) | (scores >= 0).all(1) & ((scores.sum(1) - 1).abs() < 1e-2)).all()
    return torch.where(are_probabilities, scores.log(), scores.log_softmax(1))


def checked_outcomes(preds: Tensor, target: Tensor, groups: Tensor, num_groups: int, metric: str) -> Outcomes:
    """The outcomes of one condition."""
    values = outcome_values(preds, target, metric)
    if groups.shape != target.shape:
        raise ValueError(f"Got {len(target)} labels and groups of shape {tuple(groups.shape)}. Pass one per sample.")
    indices_in_range("group", groups.long(), num_groups)
    if preds.ndim == 2 or metric == "auroc":
        indices_in_range("label", target.long(), max(2, preds.shape[1]) if preds.ndim == 2 else 2)
    return Outcomes(values[:, None], target.long(), groups.long())


def group_scores(outcomes: Outcomes, num_groups: int, metric: str, weights: Tensor | None = None) -> Tensor:
    """``(R, conditions, G)`` for R rows of sample `weights`, by default one row of ones. NaN where undefined."""
    values, target, groups, _ = outcomes
    weights = torch.ones(1, len(target), device=target.device) if weights is None else weights
    scores = weights.new_full((len(weights), values.shape[1], num_groups), torch.nan)
    for group in groups.unique().tolist():
        rows = (groups == group).nonzero()[:, 0]
        with torch.autocast(target.device.type, enabled=False):
            scores[:, :, group] = _SCORES[metric](values[rows].float(), target[rows], weights[:, rows])
    return scores


def resampled_weights(outcomes: Outcomes, metric: str, count: int, generator: torch.Generator) -> Tensor:
    """How often each sample is drawn in `count` resamples that keep the size of every group.

    For the metrics that go by class they also keep its class counts, so a defined score stays defined. Samples
    of one unit are not independent, and share one random weight (the Bayesian bootstrap).
    """
    if outcomes.units is not None:
        return torch.empty(count, int(outcomes.units.max()) + 1).exponential_(generator=generator)[:, outcomes.units]
    strata = outcomes.groups
    if metric != "accuracy" and len(strata):
        strata = strata * (outcomes.target.max() + 1) + outcomes.target
    ordered, order = strata.sort(stable=True)
    starts = torch.searchsorted(ordered, ordered)
    sizes = torch.searchsorted(ordered, ordered, right=True) - starts
    drawn = order[starts + (torch.rand(count, len(order), dtype=torch.float64, generator=generator) * sizes).long()]
    return torch.zeros(drawn.shape).scatter_add_(1, drawn, torch.ones(drawn.shape))


def _accuracy(hits: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    return weights @ hits[:, :, 0] / weights.sum(1, keepdim=True)


def _balanced_accuracy(hits: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    classes, slots = target.unique(return_inverse=True)
    sizes = weights.new_zeros(len(weights), len(classes)).index_add_(1, slots, weights)
    return _accuracy(hits, target, weights / sizes[:, slots])


def _auroc(scores: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """One class against the rest, averaged over the classes for which that is defined."""
    labels = [1] if scores.shape[2] == 1 else range(scores.shape[2])
    areas = [
        torch.stack([_area(own[:, column], target == label, weights) for column, label in enumerate(labels)]).nanmean(0)
        for own in scores.unbind(1)
    ]
    return torch.stack(areas, 1)


def _area(scores: Tensor, is_positive: Tensor, weights: Tensor) -> Tensor:
    # A NaN ranks on the wrong side of everything.
    scores = torch.where(scores.isnan(), torch.where(is_positive, -torch.inf, torch.inf), scores)
    positives, negatives = is_positive.nonzero()[:, 0], (~is_positive).nonzero()[:, 0]
    ordered, order = scores[negatives].sort()
    below = torch.nn.functional.pad(weights[:, negatives[order]].cumsum(1), (1, 0))
    beaten = sum(below[:, torch.searchsorted(ordered, scores[positives], right=right)] for right in (False, True)) / 2
    return (weights[:, positives] * beaten).sum(1) / (weights[:, positives].sum(1) * below[:, -1])


_SCORES = {"accuracy": _accuracy, "balanced_accuracy": _balanced_accuracy, "auroc": _auroc}
