"""Intervals for any figure, bounded or not, from how it moves when a block of units is left out.

The intervals are Student's, widened for the jackknife's estimate of bias, for skew (Cornish–Fisher), and for one more
block as extreme as the furthest seen (after Fay and Feuer). They are never narrowed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lightning_robust.evaluation._proportions import ALPHA, Estimate
from lightning_robust.evaluation._scores import Table, _design

Scale = Literal["fraction", "fraction_difference", "positive", "real"]
_RANGES = {"fraction": (0, 1), "fraction_difference": (-1, 1), "positive": (0, np.inf), "real": (-np.inf, np.inf)}


@dataclass(frozen=True)
class Replicates:
    """An array of figures.

    Attributes:
        values: Along the first axis, the figures on all samples, and then without each block.
        units: The effective number of independent units behind each figure (Kish).
        count: The number of samples behind each.
    """

    values: np.ndarray
    units: np.ndarray
    count: np.ndarray
    scale: Scale

    @property
    def value(self) -> np.ndarray:
        return self.values[0]

    def __getitem__(self, index: Any) -> "Replicates":
        index = index if isinstance(index, tuple) else (index,)
        return Replicates(self.values[:, *index], self.units[index], self.count[index], self.scale)

    def __sub__(self, other: "Replicates") -> "Replicates":
        scale: Scale = "fraction_difference" if self.scale == "fraction" else "real"
        with np.errstate(invalid="ignore"):
            values = self.values - other.values
        return Replicates(values, np.minimum(self.units, other.units), np.minimum(self.count, other.count), scale)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Replicates":
        with np.errstate(over="ignore"):
            return replace(self, values=function(self.values))

    def mean(self, count: np.ndarray, *, of_others: bool = False) -> "Replicates":
        """Over the defined figures of the last axis, or for each figure over the others."""

        def total(parts: np.ndarray) -> np.ndarray:
            return parts.sum(-1, keepdims=True) - parts if of_others else parts.sum(-1)

        is_defined = ~np.isnan(self.values)
        with np.errstate(divide="ignore", invalid="ignore"):
            values = total(np.nan_to_num(self.values)) / total(is_defined.astype(int))
            units = total(is_defined[0].astype(int)) / total(np.where(is_defined[0], self.units**-2.0, 0)) ** 0.5
        return Replicates(values, np.nan_to_num(units), np.where(np.isnan(values[0]), 0, count), self.scale)

    @np.errstate(all="ignore")
    def bounds(self, alpha: float = ALPHA) -> tuple[np.ndarray, np.ndarray]:
        """Each figure's two-sided interval. One that rests on a single unit covers the whole scale."""
        from scipy.special import stdtrit  # Slow to import.

        value, left_out, blocks = self.value, self.values[1:], len(self.values) - 1
        pulls = left_out.mean(0) - left_out
        spread, bias = np.sqrt((pulls**2).sum(0)), (blocks - 1) * (left_out.mean(0) - value)
        quantile = stdtrit(np.maximum(np.minimum(self.units, blocks) - 1, 1), 1 - alpha / 2)
        skew = np.nan_to_num((pulls**3).sum(0) / spread**2) * (2 * quantile**2 + 1) / 6
        below, above = (
            quantile * spread + np.maximum(side * skew, 0) + np.maximum(-side * bias, 0) + (side * pulls).max(0)
            for side in (-1, 1)
        )
        least, most = _RANGES[self.scale]
        if self.scale == "positive":
            above = np.where(value > 0, value * np.expm1(above / value), above)
        elif self.scale != "real":
            # This share of the units could be of a kind that no sample shows.
            unseen = 1 - (alpha / 2) ** (1 / self.units)
            below, above = np.hypot(below, unseen * (value - least)), np.hypot(above, unseen * (most - value))
        is_known = np.isfinite(spread) & (self.units >= 1.5)
        low, high = np.where(is_known, value - below, least), np.where(is_known, value + above, most)
        return tuple(np.where(np.isnan(value), np.nan, end.clip(least, most)) for end in (low, high))  # type: ignore[return-value]

    def estimates(self) -> list[Estimate]:
        columns = (self.value, *self.bounds(), self.count.astype(int))
        return [Estimate(*row) for row in zip(*(np.ravel(column).tolist() for column in columns), strict=True)]


class Blocks:
    """The samples of `table`, whose units are dealt at random into at most `most` blocks.

    Figures come for each of `size` `strata` along their first axis, or with `of_rest` for all samples outside each.
    By default there is one stratum.
    """

    def __init__(
        self, table: Table, strata: np.ndarray | None = None, size: int = 1, *, of_rest: bool = False, most: int = 100
    ) -> None:
        self.weights, units = _design(table)
        self._units = np.arange(len(self.weights)) if units is None else units
        self._strata = np.zeros_like(self._units) if strata is None else strata
        self._size, self._of_rest, span = size, of_rest, self._units.max() + 1
        self._count = min(most, span)
        self._blocks = np.random.default_rng(0).permutation(span)[self._units] % self._count
        pairs, self._clusters = np.unique(self._strata * span + self._units, return_inverse=True)
        self._owners = pairs // span

    @property
    def samples(self) -> np.ndarray:
        """How many each stratum has."""
        return self._side(np.bincount(self._strata, minlength=self._size))

    @np.errstate(divide="ignore", invalid="ignore")
    def ratio(self, above: np.ndarray, below: np.ndarray | float, scale: Scale) -> Replicates:
        """The weighted sum of `above`, ``(N,)`` or ``(N, K)``, over that of `below`."""
        below = np.broadcast_to(below, above.shape)
        top, bottom, present = self._totals(above), self._totals(below), self._totals(below > 0, is_weighted=False)
        values = np.where(present > 0, top / bottom, np.nan)
        return Replicates(values, self._effective_units(below), present[0].astype(int), scale)

    def of(self, figures: Callable[[np.ndarray], np.ndarray], support: np.ndarray, scale: Scale) -> Replicates:
        """Any `figures` of the samples in a mask. Each rests on the samples in its column of `support`."""
        values = np.full((1 + self._count, self._size, *support.shape[1:]), np.nan)
        for stratum in np.flatnonzero(self.samples):
            rows = (self._strata == stratum) != self._of_rest
            values[:, stratum] = figures(rows)
            for block in np.unique(self._blocks[rows]):
                kept = rows & (self._blocks != block)
                values[1 + block, stratum] = figures(kept) if kept.any() else np.nan
        count = self._totals(support, is_weighted=False)[0].astype(int)
        return Replicates(values, self._effective_units(support), count, scale)

    def _totals(self, values: np.ndarray, *, is_weighted: bool = True) -> np.ndarray:
        keys, weights = self._strata * self._count + self._blocks, self.weights if is_weighted else None
        sums = _sum_by(keys, self._size * self._count, values, weights)
        sums = self._side(sums.reshape(self._size, self._count, *values.shape[1:])).swapaxes(0, 1)
        return np.concatenate([whole := sums.sum(0, keepdims=True), whole - sums])

    @np.errstate(divide="ignore", invalid="ignore")
    def _effective_units(self, support: np.ndarray) -> np.ndarray:
        shares = _sum_by(self._clusters, len(self._owners), support, self.weights)
        total, squares = (self._side(_sum_by(self._owners, self._size, shares**power)) for power in (1, 2))
        return np.where(squares > 0, total**2 / squares, 0)

    def _side(self, sums: np.ndarray) -> np.ndarray:
        return sums.sum(0) - sums if self._of_rest else sums


def with_difference(models: Sequence[Replicates]) -> list[Replicates]:
    """Each model's figures, then their paired difference if there are two."""
    return [*models, models[0] - models[1]] if len(models) > 1 else list(models)


@np.errstate(invalid="ignore")
def extremes(models: Sequence[Replicates], *, highest: bool) -> list[Estimate]:
    """Each model's lowest or `highest` figure, then their difference, by the rules of `worst` and its difference."""
    sign = 1 if highest else -1

    def spans(own: Replicates, alpha: float) -> list[np.ndarray]:
        low, high = own.bounds(alpha)
        return [sign * part.ravel() for part in ((own.value, low, high) if highest else (own.value, high, low))]

    def top(own: Replicates, alpha: float) -> Estimate:
        if not (seen := own.count.ravel() > 0).any() or np.isnan(own.value.ravel()[seen]).any():
            return Estimate()
        (value, _, high), low = spans(own, alpha), spans(own, alpha / seen.sum())[1]
        ends = (float(part[seen].max()) for part in (value, low, high))
        return Estimate(*ends, int(own.count.ravel()[np.nanargmax(value)]))  # type: ignore[call-arg, arg-type]

    def most_ahead(first: Replicates, second: Replicates) -> float:
        (value, _, high), other = spans(first, ALPHA / 2), top(second, ALPHA / 2)
        unpaired = value - other.value + np.hypot(high - value, other.value - other.low)
        return float(np.nanmax(np.fmin(spans(first - second, ALPHA / 2)[2], unpaired)))

    found = [top(own, ALPHA) for own in models]
    if len(found) > 1:
        value, count = found[0].value - found[1].value, min(own.count for own in found)
        ends = (min(value, -most_ahead(*models[::-1])), max(value, most_ahead(*models))) if np.isfinite(value) else ()
        found.append(Estimate(value, ends[0], ends[1], count) if ends else Estimate())
    return [own if highest else Estimate(0 - own.value, 0 - own.high, 0 - own.low, own.count) for own in found]


def _sum_by(keys: np.ndarray, size: int, values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    from scipy.sparse import csr_array  # Slow to import.

    entries = np.ones(len(keys)) if weights is None else weights
    return csr_array((entries, (keys, np.arange(len(keys)))), (size, len(keys))) @ values.astype(float)
