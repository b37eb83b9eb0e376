"""ε for a series of Poisson-subsampled Gaussian steps, from Opacus' accountants."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from lightning_robust._checks import number, whole_number
from lightning_robust.privacy._numerical import numerical_epsilon
from lightning_robust.privacy._renyi import SMALLEST_NOISE, Phase, renyi_epsilon

_LARGEST_NOISE = 1e6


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


@lru_cache(maxsize=1024)
def _spent(phases: tuple[Phase, ...], delta: float) -> Spent:
    if not phases:
        return Spent(0.0, "PRV")
    bounds = Spent(renyi_epsilon(phases, delta), "RDP"), Spent(numerical_epsilon(phases, delta), "PRV")
    return min(bounds, key=lambda bound: bound.epsilon)


def _rate(sample_rate: float) -> float:
    return number("sample_rate", sample_rate, above=0, at_most=1)
