"""Intervals for proportions, paired differences and their worst cases, from running sums alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

ALPHA = 0.05


@dataclass(frozen=True)
class Estimate:
    """A figure, its interval, and the number of samples behind it. With no samples it is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    count: int = 0


@dataclass(frozen=True)
class Sums:
    """The count, sum and sum of squares of a per-sample score, for each stratum.

    `lowest` is the least that the score can be: 0 for a hit, -1 for the difference of two. The most is 1.
    """

    count: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    lowest: float = 0.0

    def __getitem__(self, strata: Any) -> "Sums":
        return Sums(self.count[strata], self.total[strata], self.squares[strata], self.lowest)

    def __len__(self) -> int:
        return len(self.count)

    def reshape(self, *shape: int) -> "Sums":
        return Sums(self.count.reshape(shape), self.total.reshape(shape), self.squares.reshape(shape), self.lowest)

    def pooled(self, axis: int | None = None) -> "Sums":
        """Strata merged along `axis`, or all into one."""
        parts = (np.atleast_1d(part.sum(axis)) for part in (self.count, self.total, self.squares))
        return Sums(next(parts), next(parts), next(parts), self.lowest)

    def others(self) -> "Sums":
        """For each stratum, all the others along the first axis merged."""
        parts = (part.sum(0) - part for part in (self.count, self.total, self.squares))
        return Sums(next(parts), next(parts), next(parts), self.lowest)

    @property
    def mean(self) -> np.ndarray:
        return np.divide(self.total, self.count, out=np.full(self.count.shape, np.nan), where=self.count > 0)

    @property
    def occupied(self) -> int:
        """How many strata have samples."""
        return int(np.count_nonzero(self.count))


def bounds(sums: Sums, alpha: float = ALPHA) -> tuple[np.ndarray, np.ndarray]:
    """Each stratum's two-sided interval: Clopper–Pearson for hits, Bonett–Price for paired differences.

    A share between 0 and 1 varies no more than a hit does, so the first is also safe for those.
    """
    from scipy.special import betaincinv  # Slow to import.

    if sums.lowest == 0:
        hits, misses = sums.total, sums.count - sums.total
        low = np.where(hits > 0, betaincinv(np.maximum(hits, 1e-9), misses + 1, alpha / 2), 0.0)
        high = np.where(misses > 0, betaincinv(hits + 1, np.maximum(misses, 1e-9), 1 - alpha / 2), 1.0)
    else:
        centre, variance = _padded(sums, 1.0)
        reach = _quantile(alpha) * np.sqrt(variance)
        low, high = (
            np.fmin(np.maximum(centre - reach, -1), sums.mean),
            np.fmax(np.minimum(centre + reach, 1), sums.mean),
        )
    return np.where(sums.count > 0, low, np.nan), np.where(sums.count > 0, high, np.nan)


def each(sums: Sums, alpha: float = ALPHA) -> list[Estimate]:
    """The mean of each stratum."""
    columns = (sums.mean, *bounds(sums, alpha), sums.count.astype(int))
    return [Estimate(*row) for row in zip(*(column.ravel().tolist() for column in columns), strict=True)]


def overall(sums: Sums, alpha: float = ALPHA) -> Estimate:
    """The mean over all samples."""
    return each(sums.pooled(), alpha)[0]


def balanced(sums: Sums) -> Estimate:
    """The mean of the strata's means, with Price and Bonett's interval for a sum of independent proportions."""
    if not sums.occupied:
        return Estimate()
    seen = sums[sums.count > 0]
    centre, variance = _padded(seen, (2.0 if seen.lowest == 0 else 1.0) / len(seen))
    # With a few samples in each of many strata, the plain variance would be too small by (n - 1) / n.
    variance = np.where(seen.count > 1, variance * seen.count / np.maximum(seen.count - 1, 1), _widest_variance(seen))
    value, reach = float(seen.mean.mean()), _quantile(ALPHA) * math.sqrt(variance.sum()) / len(seen)
    low, high = max(seen.lowest, float(centre.mean()) - reach), min(1.0, float(centre.mean()) + reach)
    return Estimate(value, min(low, value), max(high, value), int(seen.count.sum()))


def worst(sums: Sums) -> Estimate:
    """The smallest mean. Its interval is for the truly worst stratum, which need not be the one seen to be."""
    if not sums.occupied:
        return Estimate()
    index = int(np.nanargmin(sums.mean))
    # The lower limit fails only if the truly worst stratum's own does; the upper one fails if any stratum's does.
    low, high = bounds(sums)[0], bounds(sums, ALPHA / sums.occupied)[1]
    return Estimate(float(sums.mean[index]), float(np.nanmin(low)), float(np.nanmin(high)), int(sums.count[index]))


def difference(first: Estimate, second: Estimate) -> Estimate:
    """`first` minus `second`, by Newcombe's square-and-add. Too wide rather than too narrow if they move together."""
    value = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, value - below, value + above, min(first.count, second.count))


def disparity(drops: Sums) -> Estimate:
    """Δp: the largest absolute drop of a group minus the smallest, with an interval that holds over all pairs."""
    if drops.occupied < 2:
        return Estimate()
    pairs = math.comb(drops.occupied, 2)
    sizes = [_absolute(drop) for drop in each(drops[drops.count > 0], ALPHA / pairs)]
    value, low, high = (np.array([getattr(size, name) for size in sizes]) for name in ("value", "low", "high"))
    gaps, is_pair = value[:, None] - value, ~np.eye(len(sizes), dtype=bool)
    least = (gaps - np.hypot((value - low)[:, None], high - value))[is_pair].max()
    most = (gaps + np.hypot((high - value)[:, None], value - low))[is_pair].max()
    return Estimate(float(gaps.max()), max(0.0, float(least)), min(1.0, float(most)), int(drops.count.sum()))


def ratio(count: int, sums: Sequence[float], products: np.ndarray) -> Estimate:
    """The ratio of the means of two positive scores, by the delta method on the log scale.

    `sums` holds the two scores' sums, and `products` the 2×2 sums of their products.
    """
    if count < 2 or not sums[1] > 0 or not np.isfinite(products).all():
        return Estimate()
    if sums[0] == 0:
        return Estimate(0.0, 0.0, 0.0, count)
    slope = np.array([1 / sums[0], -1 / sums[1]])
    reach = _quantile(ALPHA) * math.sqrt(max(0.0, slope @ products @ slope) * count / (count - 1))
    value = float(sums[0] / sums[1])
    return Estimate(value, value * math.exp(-reach), value * math.exp(reach), count)


def lag_p_values(part: Sums, rest: Sums) -> np.ndarray:
    """Fisher's exact one-sided p-value that each `part` is hit less often than its `rest`; 1 if either is empty."""
    from scipy.stats import hypergeom  # Slow to import.

    lags = part.mean < rest.mean
    values = np.ones(part.count.shape)
    samples, hits = (part.count + rest.count)[lags], (part.total + rest.total)[lags]
    values[lags] = hypergeom.cdf(part.total[lags], samples, hits, part.count[lags])
    return values


def _padded(sums: Sums, extra: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean and its variance with `extra` samples at each end of the range, so that no interval is a point."""
    count = sums.count + 2 * extra
    mean = (sums.total + extra * (1 + sums.lowest)) / count
    second_moment = (sums.squares + extra * (1 + sums.lowest**2)) / count
    return mean, np.maximum(second_moment - mean**2, 0) / count


def _widest_variance(sums: Sums) -> float:
    return (1 - sums.lowest) ** 2 / 4


def _absolute(estimate: Estimate) -> Estimate:
    ends = abs(estimate.low), abs(estimate.high)
    return Estimate(
        abs(estimate.value), 0.0 if estimate.low <= 0 <= estimate.high else min(ends), max(ends), estimate.count
    )


def _quantile(alpha: float) -> float:
    return NormalDist().inv_cdf(1 - alpha / 2)
