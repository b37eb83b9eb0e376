"""Opacus' numerical accountant (Gopi et al., 2021), kept inside the range in which float64 can carry it."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np

from lightning_robust.privacy._renyi import Phase, coarse_epsilon

_LARGEST_GRID = 2**21
_SMALLEST_DELTA = 1e-10
# The accountant takes e to the power of the privacy loss, which overflows above 709.
_LARGEST_EPSILON, _LARGEST_LOSS = 300, 700
# Composition raises a Fourier transform to the power of the steps, which multiplies its rounding error by as much.
# So much of δ is set aside for each step: over four times the largest error seen against extended precision.
_ROUNDING_PER_STEP = 2.0**-49
# Step counts are rounded up by at most this share of themselves, so that jitter cannot lower ε from one to the next.
_FINEST_RUNG = 2.0**-13


def numerical_epsilon(phases: Sequence[Phase], delta: float) -> float:
    """An upper bound on ε, or infinity outside the accountant's range."""
    rounding = _ROUNDING_PER_STEP * (64 + sum(phase.steps for phase in phases if phase.sample_rate < 1))
    if delta < _SMALLEST_DELTA or rounding > delta / 4:
        return math.inf
    rung = max(_FINEST_RUNG, rounding / delta / 2)
    phases = [phase._replace(steps=_rounded_up(phase.steps, rung)) for phase in phases]
    if (coarse := coarse_epsilon(phases, delta)) >= _LARGEST_EPSILON:
        return math.inf
    # Full batches compose exactly, into one Gaussian mechanism.
    precision = sum(steps / noise**2 for rate, noise, steps in phases if rate == 1)
    phases = [phase for phase in phases if phase.sample_rate < 1] + (
        [Phase(1, precision**-0.5, 1)] if precision else []
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            epsilon = _by_convolution(phases, delta, coarse)
    except (RuntimeError, ValueError):
        return math.inf
    return max(0.0, epsilon) if math.isfinite(epsilon) else math.inf


def _by_convolution(phases: Sequence[Phase], delta: float, coarse: float) -> float:
    from opacus.accountants.analysis import prv
    from scipy.fft import next_fast_len

    # Opacus sizes its grid by the same rule, but from 151 Rényi orders, which takes most of its time.
    steps, delta_error = sum(phase.steps for phase in phases), delta / 1000
    tails = [(phases, delta_error / 4), *(([phase._replace(steps=1)], delta_error / (8 * steps)) for phase in phases)]
    reach = 3 + max(coarse_epsilon(part, tail) for part, tail in tails)
    if reach > _LARGEST_LOSS:
        return math.inf
    cells_per_error = math.sqrt(steps * math.log(12 / delta_error) / 2)
    error = max(min(0.01, 0.005 * coarse), 0.001 * coarse, 0.001, 2 * reach * cells_per_error / _LARGEST_GRID)
    mesh = error / cells_per_error
    # Widen the grid to a length whose Fourier transform is quick.
    reach = mesh * (next_fast_len(math.ceil(reach / mesh) + 2, real=True) - 1.5)
    grid, losses = prv.Domain.create_aligned(-reach, reach, mesh), []
    for rate, noise, _ in phases:
        loss = prv.TruncatedPrivacyRandomVariable(prv.PoissonSubsampledGaussianPRV(rate, noise), grid.t_min, grid.t_max)
        losses.append(prv.discretize(SimpleNamespace(cdf=loss.cdf, mean=partial(_mean_loss, rate, noise)), grid))
    total = prv.compose_heterogeneous(losses, [phase.steps for phase in phases])
    return float(total.compute_epsilon(delta - _ROUNDING_PER_STEP * (64 + steps), delta_error, error)[2])


def _mean_loss(rate: float, noise: float) -> float:
    """One step's mean privacy loss. Opacus integrates it to within 10⁻⁸, an error that every step repeats."""
    if rate == 1:
        return 0.5 / noise**2
    spacing = min(0.25, noise / 4)
    points = np.arange(-12, 12 + 1 / noise, spacing)
    log_ratio = np.logaddexp(math.log1p(-rate), math.log(rate) + points / noise - 0.5 / noise**2)
    # r·log r − r + 1 has the mean of r·log r, and no large terms that cancel.
    shifted = np.exp(log_ratio - points**2 / 2)
    terms = shifted * (log_ratio + np.expm1(-log_ratio))
    return float(terms.sum() * spacing / math.sqrt(2 * math.pi))


def _rounded_up(steps: int, share: float) -> int:
    """The next multiple of the largest power of two that is at most `share` of `steps`."""
    unit = 2 ** max(0, int(steps * share).bit_length() - 1)
    return -(-steps // unit) * unit
