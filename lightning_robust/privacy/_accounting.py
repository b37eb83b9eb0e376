"""ε for a series of Poisson-subsampled Gaussian steps, from Opacus' accountants."""

import math
import warnings
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from lightning_robust._checks import number, whole_number

RENYI_ORDERS = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 80, 96, 128, 192, 256, 384, 512, 1024)
# Any orders give a valid bound. These few are quick, and enough to size the PRV accountant's grid.
_COARSE_ORDERS = (1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_LARGEST_GRID = 2**21
_LARGEST_NOISE = 1e6
SMALLEST_NOISE = 1e-2


class Phase(NamedTuple):
    """Steps taken at one sampling rate and noise multiplier."""

    sample_rate: float
    noise_multiplier: float
    steps: int


class Spent(NamedTuple):
    """An upper bound on ε, and the accountant that gave it."""

    epsilon: float
    accountant: str


def compute_epsilon(*, sample_rate: float, noise_multiplier: float, steps: int, delta: float) -> float:
    """The ε of `steps` steps, as :class:`DPSGD` reports it: an upper bound, infinite without noise.

    >>> round(compute_epsilon(sample_rate=1 / 8, noise_multiplier=1.0, steps=24, delta=1e-5), 1)
    4.7
    """
    noise = number("noise_multiplier", noise_multiplier, at_least=0)
    phase = Phase(_rate(sample_rate), noise, whole_number("steps", steps, at_least=0))
    return spent((phase,), number("delta", delta, above=0, below=1)).epsilon


def calibrate_noise(*, target_epsilon: float, sample_rate: float, steps: int, delta: float) -> float:
    """The noise multiplier with which `steps` steps end just under `target_epsilon`."""
    target = number("target_epsilon", target_epsilon, above=0)
    return noise_for(
        target, (), _rate(sample_rate), whole_number("steps", steps), number("delta", delta, above=0, below=1)
    )


def default_delta(records: int) -> float:
    """min(1e-5, 10^−⌈log₁₀ N⌉), which is never above 1/N."""
    return float(f"1e-{max(5, len(str(max(0, records - 1))))}")


def spent(phases: Sequence[Phase], delta: float) -> Spent:
    """The ε of all `phases` together."""
    steps: dict[tuple[float, float], int] = {}
    for rate, noise, count in phases:
        steps[rate, noise] = steps.get((rate, noise), 0) + count
    return _spent(tuple(Phase(*key, count) for key, count in steps.items() if count), delta)


def noise_for(target: float, history: Sequence[Phase], sample_rate: float, steps: int, delta: float) -> float:
    """The noise with which `history` and `steps` further steps end within 0.5% below `target`."""
    aim = 0.9975 * target
    noise = max(0.6, sample_rate * math.sqrt(2 * steps * math.log(1 / delta)) / target)
    too_little, enough, previous = 0.0, math.inf, None
    for _ in range(40):
        noise = min(max(noise, SMALLEST_NOISE), _LARGEST_NOISE)
        epsilon = spent([*history, Phase(sample_rate, noise, steps)], delta).epsilon
        if epsilon <= target:
            if epsilon >= 0.995 * target or noise == SMALLEST_NOISE:
                return noise
            enough = noise
        elif noise == _LARGEST_NOISE:
            break
        else:
            too_little = noise
        # log ε is nearly linear in log σ, so follow the secant, and halve the bracket where that leaves it.
        point = (math.log(noise), math.log(max(epsilon, 1e-9) / aim))
        slope = (
            -1.5 if previous is None or previous[0] == point[0] else (point[1] - previous[1]) / (point[0] - previous[0])
        )
        noise, previous = noise * math.exp(max(-1.0, min(2.0, -point[1] / min(slope, -1e-3)))), point
        if not too_little < noise < enough:
            noise = math.sqrt(too_little * enough)
    if math.isinf(enough):
        raise ValueError(f"No amount of noise can be shown to keep ε within {target:g}. Raise `target_epsilon`.")
    return enough


def steps_within(target: float, history: Sequence[Phase], planned: Phase, delta: float) -> int:
    """How many of the `planned` steps can follow `history` before ε passes `target`."""

    def fits(steps: int) -> bool:
        return spent([*history, planned._replace(steps=steps)], delta).epsilon <= target

    low, high = 0, 1
    while high < planned.steps and fits(high):
        low, high = high, min(4 * high, planned.steps)
    if fits(high):
        return min(high, planned.steps)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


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
    return np.maximum(compute_rdp(q=sample_rate, noise_multiplier=noise, steps=1, orders=list(orders)), 0)


@lru_cache(maxsize=1024)
def _spent(phases: tuple[Phase, ...], delta: float) -> Spent:
    if not phases:
        return Spent(0.0, "PRV")
    coarse = renyi_to_epsilon(renyi_curve(phases, _COARSE_ORDERS), delta, _COARSE_ORDERS)
    # Beyond these limits the numerical accountant overflows, or its rounding errors come near δ.
    if coarse < 300 and delta >= 1e-10 and (numerical := _by_convolution(phases, delta, coarse)) <= coarse:
        return Spent(max(0.0, numerical), "PRV")
    return Spent(min(coarse, renyi_to_epsilon(renyi_curve(phases), delta)), "RDP")


def _by_convolution(phases: tuple[Phase, ...], delta: float, coarse: float) -> float:
    """Gopi et al.'s upper bound, or infinity where it cannot be computed."""
    from scipy.fft import next_fast_len

    steps, delta_error = sum(phase.steps for phase in phases), delta / 1000
    tails = [(phases, delta_error / 4), *(([phase._replace(steps=1)], delta_error / (8 * steps)) for phase in phases)]
    reach = 3 + max(renyi_to_epsilon(renyi_curve(part, _COARSE_ORDERS), tail, _COARSE_ORDERS) for part, tail in tails)
    cells_per_error = math.sqrt(steps * math.log(12 / delta_error) / 2)
    error = max(min(0.01, 0.005 * coarse), 0.001 * coarse, 0.001, 2 * reach * cells_per_error / _LARGEST_GRID)
    mesh = error / cells_per_error
    # Widen the grid to a length whose Fourier transform is quick.
    reach = mesh * (next_fast_len(math.ceil(reach / mesh) + 2, real=True) - 1.5)
    accountant = _accountant_on_grid()(reach, mesh)
    accountant.history = [(noise, rate, count) for rate, noise, count in phases]
    try:
        with warnings.catch_warnings(action="ignore"):
            epsilon = float(accountant.get_epsilon(delta, eps_error=error, delta_error=delta_error))
    except (RuntimeError, ValueError):
        return math.inf
    return epsilon if math.isfinite(epsilon) else math.inf


@cache
def _accountant_on_grid() -> Any:
    from opacus.accountants import PRVAccountant
    from opacus.accountants.analysis.prv import Domain

    class OnGrid(PRVAccountant):
        """Opacus spends most of each call on sizing its grid, by the same rule but from 151 Rényi orders."""

        def __init__(self, reach: float, mesh: float) -> None:
            super().__init__()
            self.domain = Domain.create_aligned(-reach, reach, mesh)

        def _get_domain(self, *_: Any, **__: Any) -> Any:
            return self.domain

    return OnGrid


def _rate(sample_rate: float) -> float:
    return number("sample_rate", sample_rate, above=0, at_most=1)
