"""From per-sample scores to figures with intervals, for one model or for two and their paired difference.

A figure is ``{value, low, high, count}``. With a baseline it also has ``baseline`` and ``difference``.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_robust.evaluation._extremes import worst, worst_difference
from lightning_robust.evaluation._proportions import Estimate, Sums, balanced, each, overall, ratios
from lightning_robust.evaluation._worst_mean import worst_mean, worst_mean_difference

#: One model's columns, after the last batch. ``weight`` and ``unit``, if there, say how the samples were drawn.
Table = Mapping[str, np.ndarray]
Figure = dict[str, Any]
# The weight of an imagined unit that is wholly wrong, in the estimate of a design effect.
_PADDING = 0.5


@dataclass(frozen=True)
class Scores:
    """One score per sample, and how the samples were drawn.

    Attributes:
        values: From `lowest` to 1.
        lowest: 0 for a hit, -1 for the difference of two.
        weights: How many samples of the data each stands for.
        units: The person or patient behind each, whose samples are not independent. None if all are.
    """

    values: np.ndarray
    lowest: float
    weights: np.ndarray
    units: np.ndarray | None = None

    def __getitem__(self, rows: Any) -> "Scores":
        units = None if self.units is None else self.units[rows]
        return Scores(self.values[rows], self.lowest, self.weights[rows], units)

    def totals(self, strata: np.ndarray, size: int) -> Sums:
        """The weighted sums of each of `size` strata. They add up over strata, but overstate the evidence."""
        count, total, squares = (np.bincount(strata, self.weights * self.values**power, size) for power in range(3))
        return Sums(count, total, squares, self.lowest, np.bincount(strata, minlength=size))

    def independent(self, strata: np.ndarray, size: int) -> Sums:
        """Each stratum's sums at Kish's effective count, which allows for the weights but not for the units."""
        totals = self.totals(strata, size)
        return totals.shrunk(_ratio(np.bincount(strata, self.weights**2, size), totals.count))

    def by(self, strata: np.ndarray, size: int) -> Sums:
        """Each stratum's sums at its effective count (Korn and Graubard), ready for that stratum's interval."""
        return self.independent(strata, size).shrunk(self._effects(strata, np.ones(size), strata, size))

    def jointly(self, strata: np.ndarray, size: int) -> Sums:
        """Each stratum's sums for an interval of their mean. A unit in several strata moves their means together."""
        return self.independent(strata, size).shrunk(self.design_effect(strata, np.ones(size)))

    def pooled(self) -> Sums:
        return self.by(np.zeros(len(self.values), dtype=int), 1)

    def design_effect(self, strata: np.ndarray, coefficients: np.ndarray) -> float:
        """How many times the units raise the variance of the strata's means summed with `coefficients`."""
        return float(self._effects(strata, coefficients, np.zeros_like(strata), 1)[0])

    def _effects(self, strata: np.ndarray, coefficients: np.ndarray, figures: np.ndarray, size: int) -> np.ndarray:
        """For each of `size` figures, its cluster-robust variance over that for independent samples; at least 1.

        Both get an imagined unit that is wholly wrong. So where the scores hardly vary, and say nothing of how
        alike a unit's samples are, each unit counts as one sample.
        """
        if self.units is None or not len(self.units):
            return np.ones(size)
        totals = self.totals(strata, len(coefficients))
        shares = coefficients[strata] * self.weights / totals.count[strata]
        errors, span = shares * (self.values - totals.mean[strata]), self.units.max() + 1
        keys, clusters = np.unique(figures * span + self.units, return_inverse=True)
        owners, whole = keys // span, np.bincount(figures, abs(shares), size)
        of_sample = _ratio(np.bincount(figures, shares**2, size), whole)
        of_unit = _ratio(np.bincount(owners, np.bincount(clusters, abs(shares)) ** 2, size), whole)
        together = np.bincount(owners, np.bincount(clusters, errors) ** 2, size) + _PADDING * of_unit**2
        apart = np.bincount(figures, errors**2, size) + _PADDING * of_unit * of_sample
        return np.maximum(1.0, together / apart)


def paired(tables: Sequence[Table], score: Callable[[Table], np.ndarray], *, lowest: float = 0.0) -> list[Scores]:
    """Each model's `score`, then their difference if there are two: halved for a `lowest` of -1, to fit [−1, 1]."""
    own = [Scores(score(table).astype(float), lowest, *_design(table)) for table in tables]
    if len(own) == 1:
        return own
    return [*own, replace(own[0], values=(own[0].values - own[1].values) / (1 - lowest), lowest=-1.0)]


def mean_figure(views: Sequence[Scores], rows: Any = slice(None)) -> Figure:
    """The mean over all samples, or over `rows`."""
    return as_figure([overall(view[rows].pooled()) for view in views])


def figures_by(views: Sequence[Scores], strata: np.ndarray, size: int) -> list[Figure]:
    """The mean of each stratum."""
    return [as_figure(estimates) for estimates in zip(*(each(view.by(strata, size)) for view in views), strict=True)]


def balanced_figure(views: Sequence[Scores], strata: np.ndarray, size: int, rows: Any = slice(None)) -> Figure:
    """The mean of the strata's means, over all samples or over `rows`."""
    return as_figure([balanced(view[rows].jointly(strata[rows], size)) for view in views])


def worst_mean_figure(views: Sequence[Scores], strata: np.ndarray, size: int, k: int) -> Figure:
    """The mean of the `k` worst strata."""
    sums = [view.by(strata, size) for view in views]
    if k > 1:
        joint = [view.jointly(strata, size).count for view in views]
        sums = [own.shrunk(np.maximum(1, _ratio(own.count, count))) for own, count in zip(sums, joint, strict=True)]
    changes = [worst_mean_difference(sums[0], sums[1], sums[2], k)] if len(sums) > 1 else []
    return as_figure([*(worst_mean(own, k) for own in sums[:2]), *changes])


def ratio_figure(tables: Sequence[Table], parts: Callable[[Table], np.ndarray]) -> Figure:
    """The ratio of the means of two positive scores, which `parts` gives as ``(N, 2)``. NaN is undefined."""
    weights, units = _design(tables[0])
    values = np.concatenate([parts(table).T for table in tables]) * weights
    if units is not None:
        values = np.stack([np.bincount(units, row) for row in values])
    with np.errstate(invalid="ignore"):
        estimates = ratios(values.shape[1], values.sum(1), values @ values.T)
    return as_figure([replace(own, count=len(weights)) if own.count else own for own in estimates])


def extreme_figure(
    views: Sequence[Scores],
    strata: np.ndarray,
    size: int,
    estimate: Callable[[Sums], Estimate] = worst,
    change: Callable[..., Estimate] = worst_difference,
) -> Figure:
    """A figure that is no mean over samples, and so has its own rule for a `change`. By default the worst stratum."""
    sums = [view.by(strata, size) for view in views]
    return as_figure([*map(estimate, sums[:2]), *([change(*sums)] if len(sums) > 1 else [])])


def as_figure(estimates: Sequence[Estimate] = (Estimate(),)) -> Figure:
    """The model's estimate, and the baseline's and the difference if they follow. Undefined by default."""
    others = zip(("baseline", "difference"), estimates[1:], strict=False)
    return {**vars(estimates[0]), **{name: dict(vars(estimate)) for name, estimate in others}}


def _design(table: Table) -> tuple[np.ndarray, np.ndarray | None]:
    """The samples' weights, and their units numbered from 0."""
    weights = table["weight"] if "weight" in table else np.ones(len(table["position"]))
    return weights, np.unique(table["unit"], return_inverse=True)[1] if "unit" in table else None


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """1 for an empty stratum."""
    return np.divide(above, below, out=np.ones(len(below)), where=below > 0)
