"""A change of lighting whose covariance is known exactly."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_robust._checks import number, whole_number
from lightning_robust.nuisance._covariance import LowRankCovariance


class LightingShift(nn.Module):
    """Adds a smooth random brightness field to each image, the same in every channel.

    Args:
        strength: The root mean square change of a pixel, for images of any size.
        components: How many of the lowest-frequency cosines span the field. The first is constant.
        clamp: Keep pixels in [0, 1]. The shift then depends on the image, and is no longer low-rank.

    >>> LightingShift()(torch.zeros(5, 3, 8, 8)).shape
    torch.Size([5, 3, 8, 8])
    """

    def __init__(self, *, strength: float = 0.4, components: int = 8, clamp: bool = False) -> None:
        super().__init__()
        self.strength = number("strength", strength, above=0)
        self.components = whole_number("components", components, at_most=1024)
        self.clamp = clamp

    def forward(self, images: Tensor) -> Tensor:
        """Shift float images ``(B, C, H, W)``."""
        if not images.is_floating_point():
            raise TypeError(f"The images are {images.dtype}. Give float pixels in [0, 1].")
        fields = self._fields(images.shape[1:]).to(images)
        weights = torch.randn(len(images), self.components, device=images.device, dtype=images.dtype)
        shifted = images + (weights @ fields).view(len(images), 1, *images.shape[2:])
        return shifted.clamp(0, 1) if self.clamp else shifted

    def covariance(self, shape: Sequence[int]) -> LowRankCovariance:
        """The exact Σ, before any clamping, for images of `shape` ``(C, H, W)``."""
        return LowRankCovariance(self._fields(shape).repeat(1, shape[0]).T)

    def _fields(self, shape: Sequence[int]) -> Tensor:
        if len(shape) != 3 or shape[1] * shape[2] < self.components:
            raise ValueError(
                f"Lighting needs images (channels, height, width) of at least {self.components} pixels, but a "
                f"sample has shape {tuple(shape)}. Use another shift for this data."
            )
        return _cosines(shape[1], shape[2], self.components) * (self.strength / math.sqrt(self.components))


@functools.lru_cache(maxsize=8)
def _cosines(height: int, width: int, count: int) -> Tensor:
    """The `count` smoothest images of the cosine transform, each of mean square 1, ``(count, H·W)``."""
    frequencies = [(u, v) for u in range(min(height, count)) for v in range(min(width, count))]
    lowest = sorted(frequencies, key=lambda pair: pair[0] ** 2 + pair[1] ** 2)[:count]

    def wave(frequency: int, size: int) -> Tensor:
        return torch.cos(math.pi * frequency * (torch.arange(size) + 0.5) / size)

    with torch.inference_mode(False):
        images = torch.stack([torch.outer(wave(u, height), wave(v, width)).flatten() for u, v in lowest])
        return images / images.square().mean(1, keepdim=True).sqrt()
