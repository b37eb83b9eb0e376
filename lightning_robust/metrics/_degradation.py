"""How unequally corruption hurts groups (Δp), and mean corruption error."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_robust._checks import number, one_of, whole_number
from lightning_robust.metrics._group_scores import (
    BASE_METRICS,
    BaseMetric,
    Outcomes,
    checked_outcomes,
    group_scores,
    resampled_weights,
)

MOST_RESAMPLES = 1_000_000
_WEIGHTS_AT_ONCE = 2**21


@dataclass(frozen=True, kw_only=True)
class Degradation:
    """Each group's score on clean and on corrupted samples, and how many there were, all ``(G,)``."""

    clean: Tensor
    corrupted: Tensor
    clean_sizes: Tensor
    corrupted_sizes: Tensor

    @property
    def drops(self) -> Tensor:
        """Clean minus corrupted; negative where corruption helps."""
        return self.clean - self.corrupted

    @property
    def disparity(self) -> Tensor:
        """Δp, the largest absolute drop minus the smallest. NaN unless two groups have a drop."""
        return spread(self.drops.abs())


def degradation_by_group(
    clean_preds: Tensor,
    corrupted_preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    metric: BaseMetric = "accuracy",
    clean_target: Tensor | None = None,
    clean_groups: Tensor | None = None,
) -> Degradation:
    """Each group's clean and corrupted score, signed drop and size.

    Args:
        clean_preds: Labels ``(N,)`` or scores ``(N, K)``. For AUROC, scores; ``(N,)`` are those of class 1.
        corrupted_preds: The same for the corrupted samples.
        target: Labels ``(N,)``.
        groups: Group ids ``(N,)``.
        num_groups: G.
        metric: The score. AUROC is one class against the rest, averaged over classes.
        clean_target: With `clean_groups`, for `clean_preds` of other samples, such as the training set.
        clean_groups: Their groups.

    >>> target, groups = torch.tensor([0, 1, 0, 1]), torch.tensor([0, 0, 1, 1])
    >>> degradation_by_group(target, torch.tensor([0, 1, 1, 1]), target, groups, 2).drops
    tensor([0.0000, 0.5000])
    """
    sides = _sides(clean_preds, corrupted_preds, target, groups, num_groups, metric, clean_target, clean_groups)
    return _degradation(*sides, num_groups, metric)


def corrupted_degradation_disparity(
    clean_preds: Tensor,
    corrupted_preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    metric: BaseMetric = "accuracy",
    clean_target: Tensor | None = None,
    clean_groups: Tensor | None = None,
) -> Tensor:
    """Δp, with the arguments of :func:`degradation_by_group`. A constant predictor scores 0: show accuracy too.

    >>> target, groups = torch.tensor([0, 1, 0, 1]), torch.tensor([0, 0, 1, 1])
    >>> corrupted_degradation_disparity(target, torch.tensor([0, 1, 1, 1]), target, groups, 2)
    tensor(0.5000)
    """
    sides = _sides(clean_preds, corrupted_preds, target, groups, num_groups, metric, clean_target, clean_groups)
    return _degradation(*sides, num_groups, metric).disparity


def degradation_disparity_interval(
    clean_preds: Tensor,
    corrupted_preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    *,
    metric: BaseMetric = "accuracy",
    clean_target: Tensor | None = None,
    clean_groups: Tensor | None = None,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Tensor:
    """A bootstrap interval ``(2,)`` for Δp, which reaches 0 when the groups' drops cannot be told apart.

    A sample's clean and corrupted predictions are resampled together, unless `clean_target` is given.

    >>> target, groups = torch.zeros(200, dtype=torch.long), torch.arange(200) % 2
    >>> low, high = degradation_disparity_interval(target, (torch.arange(200) % 4 == 1).long(), target, groups, 2)
    >>> bool(0.3 < low < 0.5 < high < 0.7)
    True
    """
    sides = _sides(clean_preds, corrupted_preds, target, groups, num_groups, metric, clean_target, clean_groups)
    options: Any = {"confidence": confidence, "resamples": resamples, "seed": seed}
    return disparity_intervals(*sides, num_groups, metric, paired=clean_target is None, **options)[0].to(target.device)


def mean_corruption_error(errors: Tensor | Sequence[Any], baseline_errors: Tensor | Sequence[Any]) -> Tensor:
    """mCE: the mean over corruptions of the error relative to a baseline model's, which so scores 1.

    Both are error rates from 0 to 1: ``(corruptions, severities)``, or ``(corruptions,)`` if already averaged
    over severities. A corruption on which the baseline makes no error is skipped.

    >>> mean_corruption_error([[0.1, 0.3], [0.2, 0.4]], [0.4, 0.3])
    tensor(0.7500)
    """
    tables = [torch.as_tensor(table, dtype=torch.float32) for table in (errors, baseline_errors)]
    if any(table.ndim not in (1, 2) for table in tables) or any(
        ours != theirs for ours, theirs in zip(tables[0].shape, tables[1].shape, strict=False)
    ):
        raise ValueError(
            f"Got errors of shape {tuple(tables[0].shape)} and baseline errors of shape {tuple(tables[1].shape)}. "
            "Give both the same corruptions and severities."
        )
    if any(((table < 0) | (table > 1)).any() for table in tables):
        raise ValueError("Error rates must lie between 0 and 1. Divide percentages by 100.")
    ours, theirs = (table.mean(1) if table.ndim == 2 else table for table in tables)
    theirs = theirs.to(ours.device)
    return (ours / theirs.where(theirs > 0, torch.nan)).nanmean()


class CorruptedDegradationDisparity(Metric):
    """Δp: the largest minus the smallest of the groups' absolute drops from clean to corrupted samples.

    Pass None for one of the predictions to add clean and corrupted samples separately, as when the clean
    reference is the training set. Shapes are those of :func:`functional.degradation_by_group`.

    >>> target, groups = torch.tensor([0, 1, 0, 1]), torch.tensor([0, 0, 1, 1])
    >>> CorruptedDegradationDisparity(2)(target, torch.tensor([0, 1, 1, 1]), target, groups)
    tensor(0.5000)
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    clean: list[Tensor]
    corrupted: list[Tensor]
    width: Tensor
    unpaired: Tensor

    def __init__(self, num_groups: int, *, metric: BaseMetric = "accuracy", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_groups = whole_number("num_groups", num_groups)
        self.metric = one_of("metric", metric, BASE_METRICS)
        # Rows of (label, group, outcome…) are kept flat, so that a rank without any can still be gathered.
        self.add_state("clean", [], dist_reduce_fx="cat")
        self.add_state("corrupted", [], dist_reduce_fx="cat")
        self.add_state("width", torch.tensor(1), dist_reduce_fx="max")
        self.add_state("unpaired", torch.tensor(0), dist_reduce_fx="sum")

    def update(
        self, clean_preds: Tensor | None, corrupted_preds: Tensor | None, target: Tensor, groups: Tensor
    ) -> None:
        given = (self.clean, clean_preds), (self.corrupted, corrupted_preds)
        sides = [
            (kept, checked_outcomes(preds, target, groups, self.num_groups, self.metric).values[:, 0])
            for kept, preds in given
            if preds is not None
        ]
        if not sides:
            raise ValueError("Both `clean_preds` and `corrupted_preds` are None. Pass at least one.")
        widths = {values.shape[1] for _, values in sides} | (
            {int(self.width)} if self.clean or self.corrupted else set()
        )
        if len(widths) > 1:
            raise ValueError("The predictions have different numbers of classes. Pass scores of one shape throughout.")
        for kept, values in sides:
            kept.append(torch.column_stack([target.float(), groups.float(), values.float()]).flatten())
        self.width = self.width.clamp(min=widths.pop())
        self.unpaired += len(sides) == 1

    def compute(self) -> Tensor:
        return _degradation(*self._outcomes(), self.num_groups, self.metric).disparity

    def by_group(self) -> Degradation:
        """Each group's scores, signed drop and size. All ranks must call this."""
        with self.sync_context(should_sync=self.sync_on_compute):
            return _degradation(*self._outcomes(), self.num_groups, self.metric)

    def interval(self, *, confidence: float = 0.95, resamples: int = 1000, seed: int = 0) -> Tensor:
        """A bootstrap interval ``(2,)``, paired if every update was. All ranks must call this."""
        options: Any = {"confidence": confidence, "resamples": resamples, "seed": seed}
        with self.sync_context(should_sync=self.sync_on_compute):
            bounds = disparity_intervals(
                *self._outcomes(), self.num_groups, self.metric, paired=not self.unpaired, **options
            )
        return bounds[0].to(self.device)

    def _outcomes(self) -> tuple[Outcomes, Outcomes]:
        tables = (
            (dim_zero_cat(kept) if len(kept) else torch.empty(0, device=self.device)).view(-1, 2 + int(self.width))
            for kept in (self.clean, self.corrupted)
        )
        clean, corrupted = (Outcomes(rows[:, None, 2:], rows[:, 0].long(), rows[:, 1].long()) for rows in tables)
        return clean, corrupted


def spread(values: Tensor) -> Tensor:
    """The largest minus the smallest along the last axis, skipping NaN. NaN unless two are defined."""
    width = values.nan_to_num(-torch.inf).amax(-1) - values.nan_to_num(torch.inf).amin(-1)
    return width.where((~values.isnan()).sum(-1) >= 2, torch.nan)


def disparity_intervals(
    clean: Outcomes,
    corrupted: Outcomes,
    num_groups: int,
    metric: str,
    *,
    paired: bool,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> Tensor:
    """Bounds ``(conditions + 1, 2)`` on Δp for each condition of `corrupted`, and last for their mean.

    Percentiles of the resampled Δp would never reach 0, and with many groups lie wholly above the truth. But Δp
    is off by at most the spread of the errors in the groups' absolute drops, so a quantile of that is the radius.
    """
    confidence = number("confidence", confidence, above=0, below=1)
    resamples = whole_number("resamples", resamples, at_least=2, at_most=MOST_RESAMPLES)
    generator = torch.Generator().manual_seed(whole_number("seed", seed, at_least=0))
    clean, corrupted = (
        Outcomes(*(column.cpu() for column in side if column is not None)) for side in (clean, corrupted)
    )

    def absolute_drops(clean_weights: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        before = group_scores(clean, num_groups, metric, clean_weights)
        return (before - group_scores(corrupted, num_groups, metric, weights)).abs()

    observed, errors = absolute_drops(), []
    step = max(1, _WEIGHTS_AT_ONCE // max(1, len(clean.target), len(corrupted.target)))
    for done in range(0, resamples, step):
        weights = resampled_weights(corrupted, metric, min(step, resamples - done), generator)
        clean_weights = weights if paired else resampled_weights(clean, metric, len(weights), generator)
        errors.append(spread(absolute_drops(clean_weights, weights) - observed))
    estimate, error = (
        torch.cat([own, own.nanmean(1, keepdim=True)], 1) for own in (spread(observed), torch.cat(errors))
    )
    radius = error.sort(0).values[min(resamples - 1, int(confidence * resamples))]
    return torch.stack([estimate[0] - radius, estimate[0] + radius], 1).clamp(0, 1)


def _sides(
    clean_preds: Tensor,
    corrupted_preds: Tensor,
    target: Tensor,
    groups: Tensor,
    num_groups: int,
    metric: str,
    clean_target: Tensor | None,
    clean_groups: Tensor | None,
) -> tuple[Outcomes, Outcomes]:
    whole_number("num_groups", num_groups)
    if clean_target is None and clean_groups is None:
        clean_target, clean_groups = target, groups
    if clean_target is None or clean_groups is None:
        raise ValueError("Only one of `clean_target` and `clean_groups` is given. Pass both, or neither.")
    return (
        checked_outcomes(clean_preds, clean_target, clean_groups, num_groups, metric),
        checked_outcomes(corrupted_preds, target, groups, num_groups, metric),
    )


def _degradation(clean: Outcomes, corrupted: Outcomes, num_groups: int, metric: str) -> Degradation:
    return Degradation(
        clean=group_scores(clean, num_groups, metric)[0, 0],
        corrupted=group_scores(corrupted, num_groups, metric)[0, 0],
        clean_sizes=clean.groups.bincount(minlength=num_groups),
        corrupted_sizes=corrupted.groups.bincount(minlength=num_groups),
    )
