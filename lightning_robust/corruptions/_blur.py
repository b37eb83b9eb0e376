"""Blurs."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_robust.corruptions._draws import Draws
from lightning_robust.corruptions._filters import (
    centre_zoom,
    constant,
    correlate,
    for_many_zooms,
    gaussian,
    gaussian_taps,
    smear,
)


def gaussian_blur(images: Tensor, draws: Draws, sigma: float) -> Tensor:
    return gaussian(images, sigma)


def defocus_blur(images: Tensor, draws: Draws, radius: float, softness: float) -> Tensor:
    kernel = _soft_disk(radius, softness, images.device)
    return correlate(images, kernel, (len(kernel) // 2, len(kernel) // 2), "reflect")


def motion_blur(images: Tensor, draws: Draws, radius: int, sigma: float) -> Tensor:
    return smear(images, draws.uniform((), -45, 45), radius, sigma)


def zoom_blur(images: Tensor, draws: Draws, largest: float, step: float) -> Tensor:
    count = round((largest - 1) / step)
    # The image counts twice: as itself, and as the zoom by a factor of 1.
    total = 2 * images
    images = for_many_zooms(images)
    for index in range(1, count + 1):
        total += centre_zoom(images, 1 + index * step)
    return total.div_(count + 2)


def glass_blur(images: Tensor, draws: Draws, sigma: float, reach: int, sweeps: int) -> Tensor:
    height, width = images.shape[-2:]
    pixels = gaussian(images, sigma).flatten(2)
    origins = _sweep(draws, height, width, reach, images.device)
    for _ in range(sweeps - 1):
        origins = _take(origins, _sweep(draws, height, width, reach, images.device))
    origins = (origins - origins[:, :1]).long()
    return gaussian(pixels.gather(2, origins[:, None].expand_as(pixels)).view(images.shape), sigma)


def _sweep(draws: Draws, height: int, width: int, reach: int, device: torch.device) -> Tensor:
    """Where each pixel's value comes from once every inner pixel, last to first, has copied a random neighbour.

    Pixels are numbered through the whole batch. An image's first pixel never moves.
    """
    is_inner = torch.zeros(height, width, dtype=torch.int32, device=device)
    is_inner[reach + 1 : height - reach + 1, reach + 1 : width - reach + 1] = 1
    shifts = torch.arange(-reach, reach, dtype=torch.int32, device=device)
    offsets = (shifts[:, None] * width + shifts).flatten()
    choices = draws.bits((height * width,), 20).mul_(len(offsets)).bitwise_right_shift_(20)
    moves = _take(offsets, choices).mul_(is_inner.flatten())
    own = torch.arange(moves.numel(), dtype=torch.int32, device=device).view(moves.shape)
    # A later neighbour has had its turn, so follow it. That happens less than half of the time, and five
    # doublings resolve chains of 32.
    follows = moves.clamp(min=0).add_(own)
    for _ in range(5 if reach > 1 else 0):
        follows = _take(follows, follows)
    return _take(moves.add_(own), follows)


def _take(values: Tensor, places: Tensor) -> Tensor:
    """As `torch.take`, with int32 places, which are twice as quick."""
    return values.flatten().index_select(0, places.flatten()).view(places.shape)


@lru_cache(maxsize=20)
def _soft_disk(radius: float, softness: float, device: torch.device) -> Tensor:
    # The published kernel is softened inside a window of at least 17 pixels, mirrored at its edge. A disk that
    # fills the window so sums to about 1.01, which the benchmark's images show and this keeps.
    rim = 1 if radius <= 8 else 2
    half = min(int(radius) + 2 * rim, max(8, int(radius)))
    offsets = np.arange(-half, half + 1)
    disk = (np.hypot(offsets[:, None], offsets) <= radius).astype(float)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(disk / disk.sum(), rim, "reflect"), (2 * rim + 1,) * 2)
    taps = gaussian_taps(softness, rim)
    return constant(windows @ taps @ taps, device)
