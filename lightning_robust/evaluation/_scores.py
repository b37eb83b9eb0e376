"""From per-sample scores to figures with intervals, for one model or for two and their paired difference.

A figure is ``{value, low, high, count}``. With a baseline it also has ``baseline`` and ``difference``.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightning_robust.evaluation._extremes import worst, worst_difference
from lightning_robust.evaluation._proportions import Estimate, Sums, balanced, each, overall

#: One model's columns, after the last batch.
Table = Mapping[str, np.ndarray]
Figure = dict[str, Any]


@dataclass(frozen=True)
class Scores:
    """One score per sample, from `lowest` to 1: 0 for a hit, -1 for the difference of two."""

    values: np.ndarray
    lowest: float = 0.0

    def __getitem__(self, rows: Any) -> "Scores":
        return replace(self, values=self.values[rows])

    def by(self, strata: np.ndarray, size: int) -> Sums:
        """The sums of each of `size` strata, given every sample's."""
        count, total, squares = (np.bincount(strata, self.values**power, size) for power in range(3))
        return Sums(count, total, squares, self.lowest)

    def pooled(self) -> Sums:
        return self.by(np.zeros(len(self.values), dtype=int), 1)


def paired(tables: Sequence[Table], score: Callable[[Table], np.ndarray], *, lowest: float = 0.0) -> list[Scores]:
    """Each model's `score`, then their difference if there are two: halved for a `lowest` of -1, to fit [−1, 1]."""
    own = [Scores(score(table).astype(float), lowest) for table in tables]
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
    return as_figure([balanced(view[rows].by(strata[rows], size)) for view in views])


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
