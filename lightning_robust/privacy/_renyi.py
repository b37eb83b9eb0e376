"""Rényi accounting, from Opacus: looser than the numerical accountant, but sound over any range."""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

RENYI_ORDERS = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 80, 96, 128, 192, 256, 384, 512, 1024)
# Any orders give a valid bound. These few are quick, and enough to size the PRV accountant's grid.
_COARSE_ORDERS = (1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
SMALLEST_NOISE = 1e-2
# Opacus ends a step's series at terms of e⁻³⁰, which is more than the whole cost of a step at a tiny sampling rate.
_SERIES_ERROR = 1e-12


class Phase(NamedTuple):
    """Steps taken at one sampling rate and noise multiplier."""

    sample_rate: float
    noise_multiplier: float
    steps: int


def renyi_epsilon(phases: Sequence[Phase], delta: float) -> float:
    """The least ε over the orders. They are slow to compute, so only those around the best coarse one are tried."""
    coarse = zip(renyi_curve(phases, _COARSE_ORDERS)[:, None], _COARSE_ORDERS, strict=True)
    epsilon, best = min((renyi_to_epsilon(cost, delta, [order]), index) for index, (cost, order) in enumerate(coarse))
    low, _, high = (1, *_COARSE_ORDERS, math.inf)[best : best + 3]
    orders = [order for order in RENYI_ORDERS if low < order < high]
    return min(epsilon, renyi_to_epsilon(renyi_curve(phases, orders), delta, orders))


def coarse_epsilon(phases: Sequence[Phase], delta: float) -> float:
    return renyi_to_epsilon(renyi_curve(phases, _COARSE_ORDERS), delta, _COARSE_ORDERS)


def renyi_curve(phases: Sequence[Phase], orders: Sequence[float] = RENYI_ORDERS) -> np.ndarray:
    """The Rényi ε of all `phases` at each of the `orders`."""
    curves = (steps * _step_curve(rate, noise, tuple(orders)) for rate, noise, steps in phases if steps)
    return sum(curves, np.zeros(len(orders)))


def renyi_to_epsilon(curve: np.ndarray, delta: float, orders: Sequence[float] = RENYI_ORDERS) -> float:
    from opacus.accountants.analysis.rdp import get_privacy_spent

    with warnings.catch_warnings(action="ignore"):
        return max(0.0, float(get_privacy_spent(orders=list(orders), rdp=list(curve), delta=delta)[0]))


@lru_cache(maxsize=256)
def _step_curve(sample_rate: float, noise: float, orders: tuple[float, ...]) -> np.ndarray:
    from opacus.accountants.analysis.rdp import compute_rdp

    if noise < SMALLEST_NOISE:
        return np.full(len(orders), math.inf)
    curve = np.maximum(compute_rdp(q=sample_rate, noise_multiplier=noise, steps=1, orders=list(orders)), 0)
    return curve if sample_rate == 1 else curve + _SERIES_ERROR / np.minimum(1, np.array(orders) - 1)
