"""Intervals for the mean of the `k` worst strata, and for how it differs between two models.

Which strata are truly worst is unknown. A lower limit need hold only for that one set, so it is the least over all
sets. An upper limit must hold for the set that was seen to be worst, so it allows for having searched them all.
"""

import math

import numpy as np

from lightning_robust.evaluation._extremes import worst, worst_difference
from lightning_robust.evaluation._proportions import ALPHA, Estimate, Sums, bounds

_SCALES = np.geomspace(1e-3, 1, 13)
_MIXTURES = np.linspace(0, 1, 5)


def worst_mean(sums: Sums, k: int, alpha: float = ALPHA) -> Estimate:
    """The mean of the `k` smallest means."""
    seen = sums[sums.count > 0]
    if (k := min(k, len(seen))) <= 1:
        return worst(sums, alpha)
    chosen = seen[np.argsort(seen.mean, kind="stable")[:k]]
    value = float(chosen.mean.mean())
    low = float(_mean_of_lowest(_lower_terms(seen, k, alpha), k).max())
    return Estimate(value, max(0.0, min(low, value)), _upper_limit(chosen, len(seen), alpha), int(chosen.sizes.sum()))


def worst_mean_difference(first: Sums, second: Sums, paired: Sums, k: int) -> Estimate:
    """`first`'s `worst_mean` minus `second`'s. `paired` holds their difference on each sample."""
    if (k := min(k, first.occupied)) <= 1:
        return worst_difference(first, second, paired)
    first, second, paired = (sums[sums.count > 0] for sums in (first, second, paired))
    one, other = worst_mean(first, k), worst_mean(second, k)
    value, swapped = one.value - other.value, Sums(paired.count, -paired.total, paired.squares, -1.0)
    low, high = _least_gain(first, second, paired, k), -_least_gain(second, first, swapped, k)
    return Estimate(value, min(value, max(-1.0, low)), max(value, min(1.0, high)), min(one.count, other.count))


def _least_gain(first: Sums, second: Sums, paired: Sums, k: int) -> float:
    """On `first`'s truly worst set, the gain is at least the paired difference, and is its mean less `second`'s figure.

    So any mixture of those two lower limits holds there, if each of the three limits used gets a third of the error.
    """
    alpha = ALPHA / 3
    gains = _lower_terms(paired, k, alpha)[:, None]
    leads = _lower_terms(first, k, alpha) - worst_mean(second, k, alpha).high
    return max(float(_mean_of_lowest(share * gains + (1 - share) * leads, k).max()) for share in _MIXTURES)


def _lower_terms(sums: Sums, k: int, alpha: float) -> np.ndarray:
    """``(scales, strata)``: in every row, the mean over a set of `k` strata is a lower limit of that set's mean.

    The strata's reaches r add as √Σr², which for any t > 0 is at most (Σr²/t + t)/2: a sum with a term for each.
    """
    reach, t = sums.mean - bounds(sums, alpha)[0], math.sqrt(k) * _SCALES[:, None]
    return sums.mean - reach**2 / (2 * t) - t / (2 * k)


def _upper_limit(chosen: Sums, strata: int, alpha: float) -> float:
    """Chernoff's bound, with `alpha` divided among all sets of as many strata."""
    from scipy.optimize import brentq  # Slow to import.
    from scipy.special import rel_entr

    value, count = float(chosen.mean.mean()), len(chosen) ** 2 / (1 / chosen.count).sum()
    allowed = (math.log(math.comb(strata, len(chosen))) - math.log(alpha / 2)) / count

    def excess(rate: float) -> float:
        return rel_entr(value, rate) + rel_entr(1 - value, 1 - rate) - allowed

    highest = 1 - 1e-9
    return brentq(excess, value, highest) if value < highest and excess(highest) > 0 else 1.0


def _mean_of_lowest(terms: np.ndarray, k: int) -> np.ndarray:
    return np.partition(terms, k - 1, axis=-1)[..., :k].mean(-1)
