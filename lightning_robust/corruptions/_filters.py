"""Linear filters for tensors whose last two axes are height and width. All work on images smaller than a kernel."""

import math
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# As numpy.pad names them: ``edge`` is aaa|abc, ``reflect`` is cb|abc and ``symmetric`` is ba|abc.
Border = Literal["edge", "reflect", "symmetric"]
LUMA = (0.299, 0.587, 0.114)
_BLOCK = 64


class AxisMap:
    """A banded linear map along one axis: output i is ``Σ_t weights[i, t] · input[sources[i, t]]``.

    It is applied as a few small dense products, so its cost per pixel does not grow with the image.
    """

    def __init__(self, sources: np.ndarray, weights: np.ndarray, device: torch.device) -> None:
        weights = np.broadcast_to(weights, sources.shape)
        self._blocks = []
        for outputs in np.array_split(np.arange(len(sources)), math.ceil(len(sources) / _BLOCK)):
            own = sources[outputs]
            low, high = int(own.min()), int(own.max()) + 1
            matrix = np.zeros((len(own), high - low))
            np.add.at(matrix, (np.arange(len(own))[:, None], own - low), weights[outputs])
            self._blocks.append((slice(low, high), constant(matrix, device)))

    def down(self, images: Tensor) -> Tensor:
        return _join([matrix @ images[..., span, :] for span, matrix in self._blocks], -2)

    def across(self, images: Tensor) -> Tensor:
        return _join([images[..., span] @ matrix.T for span, matrix in self._blocks], -1)


def constant(values: np.ndarray, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor that may be cached: one made in inference mode would be of no use outside it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def luminance(images: Tensor) -> Tensor:
    """``(B, 1, H, W)`` from grey or RGB images."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


def gaussian_taps(sigma: float, radius: int) -> np.ndarray:
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return taps / taps.sum()


def gaussian(
    images: Tensor, sigma: float | tuple[float, float], *, truncate: float = 4.0, border: Border = "edge"
) -> Tensor:
    """Blur with the standard deviation `sigma`, or with one for the height and one for the width."""
    sigmas = sigma if isinstance(sigma, tuple) else (sigma, sigma)
    rows, columns = (
        _gaussian_map(size, own, truncate, border, images.device)
        for size, own in zip(images.shape[-2:], sigmas, strict=True)
    )
    return rows.down(columns.across(images))


def centre_zoom(images: Tensor, factor: float) -> Tensor:
    """Enlarge the middle of each image by `factor`, bilinearly, keeping the size."""
    rows, columns = (_zoom_map(size, factor, images.device) for size in images.shape[-2:])
    return rows.down(columns.across(images))


def correlate(images: Tensor, kernels: Tensor, origin: tuple[int, int], border: Border) -> Tensor:
    """Slide `kernels`, ``(h, w)`` or one per image ``(B, 1, h, w)``, whose entry `origin` lies on the pixel."""
    if images.shape[:2] == (1, 1):
        # FFT libraries round a lone transform differently from one in a batch.
        return correlate(images.expand(2, -1, -1, -1), kernels, origin, border)[:1]
    height, width = images.shape[-2:]
    size = [_fast_length(side + extent - 1) for side, extent in zip((height, width), kernels.shape[-2:], strict=True)]
    for axis, side, length, before in zip((-2, -1), (height, width), size, origin, strict=True):
        sources = np.pad(np.arange(side), (before, length - side - before), border)
        index = torch.from_numpy(sources).to(images.device)
        shape = list(images.shape)
        shape[axis] = length
        images = images.gather(axis, (index[:, None] if axis == -2 else index).expand(shape))
    spectrum = torch.fft.rfft2(images).mul_(torch.fft.rfft2(kernels, size).conj())
    return torch.fft.irfft2(spectrum, size)[..., :height, :width]


def smear(images: Tensor, degrees: Tensor, radius: int, sigma: float) -> Tensor:
    """Blur each image along its own direction, with a one-sided Gaussian of ``2·radius + 1`` taps."""
    # Taps beyond 4σ hold less than 1e-4 of the weight.
    reach = min(2 * radius, math.ceil(4 * sigma))
    steps = torch.arange(reach + 1, device=images.device)
    weights = (-0.5 * (steps / sigma) ** 2).softmax(0)
    angles = degrees.deg2rad()[:, None]
    down, across = ((steps * part - 0.5).ceil().long() for part in (angles.sin(), angles.cos()))
    side = 2 * reach + 1
    kernels = images.new_zeros(len(images), side * side)
    kernels.scatter_add_(1, (down + reach) * side + across + reach, weights.expand(len(images), -1))
    return correlate(images, kernels.view(-1, 1, side, side), (reach, reach), "edge")


def warp(images: Tensor, rows: Tensor, columns: Tensor, border: Literal["reflect", "symmetric"]) -> Tensor:
    """Read each image bilinearly at the pixel coordinates `rows` and `columns`, both ``(B, H, W)``."""
    on_corners = border == "reflect"
    grid = [
        coordinates * (2 / (size - 1)) - 1 if on_corners else (coordinates + 0.5) * (2 / size) - 1
        for coordinates, size in ((columns, images.shape[-1]), (rows, images.shape[-2]))
    ]
    return F.grid_sample(images, torch.stack(grid, -1), padding_mode="reflection", align_corners=on_corners)


@lru_cache(maxsize=128)
def _gaussian_map(size: int, sigma: float, truncate: float, border: Border, device: torch.device) -> AxisMap:
    radius = int(truncate * sigma + 0.5)
    sources = np.lib.stride_tricks.sliding_window_view(np.pad(np.arange(size), radius, border), 2 * radius + 1)
    return AxisMap(sources, gaussian_taps(sigma, radius) if radius else np.ones(1), device)


@lru_cache(maxsize=256)
def _zoom_map(size: int, factor: float, device: torch.device) -> AxisMap:
    kept = math.ceil(size / factor)
    places = (size - kept) // 2 + np.arange(size) * (kept - 1) / (round(kept * factor) - 1)
    below = np.floor(places).astype(int)
    sources = np.stack([below, np.minimum(below + 1, size - 1)], 1)
    return AxisMap(sources, np.stack([1 - (places - below), places - below], 1), device)


def _fast_length(least: int) -> int:
    """The next length with no prime factor but 2 and at most one 3 or 5."""
    return min(odd << max(1, math.ceil(math.log2(least / odd))) for odd in (1, 3, 5))


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
