"""Intervals for proportions, ratios and their paired differences, from running sums alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

ALPHA = 0.05
_ROUNDING = 1e-6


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
    Where samples are weighted or related, `count` is the number of independent ones that would tell as much, and
    `samples` is their real number.
    """

    count: np.ndarray
    total: np.ndarray
    squares: np.ndarray
    lowest: float = 0.0
    samples: np.ndarray | None = None

    def __getitem__(self, strata: Any) -> "Sums":
        return self._each(lambda part: part[strata])

    def __len__(self) -> int:
        return len(self.count)

    def reshape(self, *shape: int) -> "Sums":
        return self._each(lambda part: part.reshape(shape))

    def pooled(self, axis: int | None = None) -> "Sums":
        """Strata merged along `axis`, or all into one."""
        return self._each(lambda part: np.atleast_1d(part.sum(axis)))

    def others(self) -> "Sums":
        """For each stratum, all the others along the first axis merged."""
        return self._each(lambda part: part.sum(0) - part)

    def shrunk(self, factor: np.ndarray | float) -> "Sums":
        """The same means, on `factor` times less evidence."""
        return Sums(self.count / factor, self.total / factor, self.squares / factor, self.lowest, self.sizes)

    def _each(self, change: Callable[[np.ndarray], np.ndarray]) -> "Sums":
        return Sums(change(self.count), change(self.total), change(self.squares), self.lowest, change(self.sizes))

    @property
    def sizes(self) -> np.ndarray:
        return self.count if self.samples is None else self.samples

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
    columns = (sums.mean, *bounds(sums, alpha), sums.sizes.astype(int))
    return [Estimate(*row) for row in zip(*(column.ravel().tolist() for column in columns), strict=True)]


def overall(sums: Sums, alpha: float = ALPHA) -> Estimate:
    """The mean over all samples."""
    return each(sums.pooled(), alpha)[0]


def balanced(sums: Sums) -> Estimate:
    """The mean of the strata's means, with Price and Bonett's interval for a sum of independent proportions."""
    if sums.occupied < 2:
        return overall(sums)
    seen = sums[sums.count > 0]
    centre, variance = _padded(seen, (2.0 if seen.lowest == 0 else 1.0) / len(seen))
    # With a few samples in each of many strata, the plain variance would be too small by (n - 1) / n.
    unbiased = variance * seen.count / np.maximum(seen.count - 1, 1)
    variance = np.where(seen.count > 1 + _ROUNDING, unbiased, _widest_variance(seen) / seen.count)
    value, reach = float(seen.mean.mean()), _quantile(ALPHA) * math.sqrt(variance.sum()) / len(seen)
    low, high = max(seen.lowest, float(centre.mean()) - reach), min(1.0, float(centre.mean()) + reach)
    return Estimate(value, min(low, value), max(high, value), int(seen.sizes.sum()))


def difference(first: Estimate, second: Estimate) -> Estimate:
    """`first` minus `second`, by Newcombe's square-and-add. Too wide rather than too narrow if they move together."""
    value = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Estimate(value, value - below, value + above, min(first.count, second.count))


def ratios(count: int, sums: np.ndarray, products: np.ndarray) -> list[Estimate]:
    """Each model's ratio of the means of two positive scores, then the paired difference of two, by the delta method.

    `sums` holds each model's numerator and denominator in turn, and `products` the sums of their products.
    """
    estimates, slopes = [], []
    for start in range(0, len(sums), 2):
        own = slice(start, start + 2)
        if count < 2 or not sums[start + 1] > 0 or not np.isfinite(products[own, own]).all():
            estimates.append(Estimate())
            continue
        value = float(sums[start] / sums[start + 1])
        slopes.append(slope := np.array([1, -value]) / sums[start + 1])
        # On the log scale, so that the interval stays positive.
        factor = math.exp(_reach(slope, products[own, own], count) / value) if value else 1.0
        estimates.append(Estimate(value, value / factor, value * factor, count))
    if len(slopes) < 2:
        return estimates + [Estimate()] * (len(estimates) - 1)
    value = estimates[0].value - estimates[1].value
    reach = _reach(np.concatenate([slopes[0], -slopes[1]]), products, count)
    return [*estimates, Estimate(value, value - reach, value + reach, count)]


def lag_p_values(part: Sums, rest: Sums) -> np.ndarray:
    """Fisher's exact one-sided p-value that each `part` is hit less often than its `rest`; 1 if either is empty."""
    from scipy.stats import hypergeom  # Slow to import.

    lags = part.mean < rest.mean
    values = np.ones(part.count.shape)
    # Effective counts need not be whole, and are rounded towards no lag.
    own, other = (np.floor(sums.count[lags] + _ROUNDING) for sums in (part, rest))
    hits, other_hits = np.ceil(part.mean[lags] * own - _ROUNDING), np.floor(rest.mean[lags] * other + _ROUNDING)
    values[lags] = np.nan_to_num(hypergeom.cdf(hits, own + other, hits + other_hits, own), nan=1.0)
    return values


def _padded(sums: Sums, extra: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean and its variance with `extra` samples at each end of the range, so that no interval is a point."""
    count = sums.count + 2 * extra
    mean = (sums.total + extra * (1 + sums.lowest)) / count
    second_moment = (sums.squares + extra * (1 + sums.lowest**2)) / count
    return mean, np.maximum(second_moment - mean**2, 0) / count


def _reach(slope: np.ndarray, products: np.ndarray, count: int) -> float:
    from scipy.special import stdtrit  # Slow to import.

    return float(stdtrit(count - 1, 1 - ALPHA / 2)) * math.sqrt(
        max(0.0, slope @ products @ slope) * count / (count - 1)
    )


def _widest_variance(sums: Sums) -> float:
    return (1 - sums.lowest) ** 2 / 4


def _quantile(alpha: float) -> float:
    return NormalDist().inv_cdf(1 - alpha / 2)
