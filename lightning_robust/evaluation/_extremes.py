"""Intervals for the worst of many strata, for Δp, and for how either differs between two models."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_robust.evaluation._proportions import ALPHA, Estimate, Sums, bounds


@dataclass(frozen=True)
class _Spans:
    """Many figures and their intervals."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, sums: Sums, alpha: float) -> "_Spans":
        seen = sums[sums.count > 0]
        return cls(seen.mean, *bounds(seen, alpha))

    def __getitem__(self, index: Any) -> "_Spans":
        return _Spans(self.value[index], self.low[index], self.high[index])

    def __neg__(self) -> "_Spans":
        return _Spans(-self.value, -self.high, -self.low)

    def __abs__(self) -> "_Spans":
        nearest = np.maximum(0.0, np.maximum(self.low, -self.high))
        return _Spans(abs(self.value), nearest, np.maximum(self.high, -self.low))

    def minus(self, other: "_Spans | Estimate", combine: Callable[..., np.ndarray] = np.hypot) -> "_Spans":
        """`combine` joins the reaches of two intervals: `np.add` is safe even if their errors are opposed."""
        value = self.value - other.value
        below = combine(self.value - self.low, other.high - other.value)
        return _Spans(value, value - below, value + combine(self.high - self.value, other.value - other.low))

    def gaps(self) -> "_Spans":
        """Each figure minus each other one."""
        return self[:, None].minus(self)[~np.eye(len(self.value), dtype=bool)]


def worst(sums: Sums, alpha: float = ALPHA) -> Estimate:
    """The smallest mean. Its interval is for the truly worst stratum, which need not be the one seen to be."""
    if not sums.occupied:
        return Estimate()
    index = int(np.nanargmin(sums.mean))
    # The lower limit fails only if the truly worst stratum's own does; the upper one fails if any stratum's does.
    low, high = bounds(sums, alpha)[0], bounds(sums, alpha / sums.occupied)[1]
    return Estimate(float(sums.mean[index]), float(np.nanmin(low)), float(np.nanmin(high)), int(sums.sizes[index]))


def worst_difference(first: Sums, second: Sums, paired: Sums) -> Estimate:
    """`first`'s worst mean minus `second`'s. `paired` holds their difference on each sample."""
    if not first.occupied:
        return Estimate()
    alpha = ALPHA / 2
    # A minimum is the negative of a maximum, so the two models change places.
    tops = [_negated(worst(sums, alpha)) for sums in (second, first)]
    candidates = [-_Spans.of(sums, alpha) for sums in (second, first)]
    return _between_maxima(tops, candidates, _Spans.of(paired, alpha), np.hypot)


def disparity(drops: Sums, alpha: float = ALPHA) -> Estimate:
    """Δp: the largest absolute drop of a group minus the smallest, with an interval that holds over all pairs."""
    if drops.occupied < 2:
        return Estimate()
    gaps = abs(_Spans.of(drops, alpha / math.comb(drops.occupied, 2))).gaps()
    low, high = max(0.0, float(gaps.low.max())), min(1.0, float(gaps.high.max()))
    return Estimate(float(gaps.value.max()), low, high, int(drops.sizes.sum()))


def disparity_difference(first: Sums, second: Sums, halved: Sums, alpha: float = ALPHA) -> Estimate:
    """`first`'s Δp minus `second`'s. `halved` holds half the difference of their drops on each sample."""
    if first.occupied < 2:
        return Estimate()
    alpha /= 2
    one, other, half = (_Spans.of(sums, alpha) for sums in (first, second, halved))
    change = _Spans(2 * half.value, 2 * half.low, 2 * half.high)
    # |a| − |b| is a − b where both are losses, and never further from zero than that.
    are_losses, reach = (one.low > 0) & (other.low > 0), abs(change).high
    limits = np.where(are_losses, change.low, -reach), np.where(are_losses, change.high, reach)
    paired = _Spans(abs(one.value) - abs(other.value), *limits)
    tops = [disparity(sums, alpha) for sums in (first, second)]
    # Where the models favour opposite groups, the luck that raises one Δp lowers the other.
    return _between_maxima(tops, [abs(one).gaps(), abs(other).gaps()], paired.gaps(), np.add)


def _between_maxima(
    tops: list[Estimate], candidates: list[_Spans], paired: _Spans, combine: Callable[..., np.ndarray]
) -> Estimate:
    """max A − max B, from those two maxima, every candidate's A and B, and its `paired` A − B.

    At the candidate that is truly A's largest, the result is A − max B, which is at most A − B. So the lower of
    those two upper limits holds there, if each gets half the chance of error. Not knowing which candidate that is,
    take the highest. The lower limit is the same with the roles swapped.
    """
    high = np.minimum(paired.high, candidates[0].minus(tops[1], combine).high).max()
    low = np.maximum(paired.low, -candidates[1].minus(tops[0], combine).high).min()
    value = tops[0].value - tops[1].value
    limits = min(value, max(-1.0, float(low))), max(value, min(1.0, float(high)))
    return Estimate(value, *limits, min(top.count for top in tops))


def _negated(estimate: Estimate) -> Estimate:
    return Estimate(-estimate.value, -estimate.high, -estimate.low, estimate.count)
