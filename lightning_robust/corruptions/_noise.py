"""Sensor noise. Like every corruption, these take float32 ``(B, C, H, W)``, leave it unchanged and need not clip."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_robust.corruptions._draws import Draws
from lightning_robust.corruptions._filters import constant

_QUANTILE_BITS = 12


def gaussian_noise(images: Tensor, draws: Draws, std: float) -> Tensor:
    return draws.normal(images.shape[1:], std).add_(images)


def speckle_noise(images: Tensor, draws: Draws, std: float) -> Tensor:
    return draws.normal(images.shape[1:], std).add_(1).mul_(images)


def impulse_noise(images: Tensor, draws: Draws, share: float) -> Tensor:
    # The floor is -1 or 1 for `share` of the values and 0 for the rest; clipping makes that black or white.
    return draws.uniform(images.shape[1:], -share / (2 - 2 * share), 1 + share / (2 - 2 * share)).floor_().add_(images)


def shot_noise(images: Tensor, draws: Draws, photons: int) -> Tensor:
    levels = (images * 255).round_().int()
    cells = draws.bits(images.shape[1:], _QUANTILE_BITS).add_(levels, alpha=2**_QUANTILE_BITS)
    counts = _poisson_quantiles(photons, images.device).index_select(0, cells.flatten())
    return counts.view(images.shape).float().div_(photons)


@lru_cache(maxsize=10)
def _poisson_quantiles(photons: int, device: torch.device) -> Tensor:
    """For each of the 256 grey levels, evenly spaced quantiles of the photon count, capped at white."""
    means = np.linspace(0, photons, 256)[:, None]
    ratios = np.concatenate([np.exp(-means), means / np.arange(1, photons)], 1)
    cumulative = ratios.cumprod(1).cumsum(1)
    probabilities = (np.arange(2**_QUANTILE_BITS) + 0.5) / 2**_QUANTILE_BITS
    return constant(np.concatenate([row.searchsorted(probabilities) for row in cumulative]), device, torch.int16)
