"""Linear filters for tensors whose last two axes are height and width. All work on images smaller than a kernel."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# As numpy.pad names them: ``edge`` is aaa|abc, ``reflect`` is cb|abc and ``symmetric`` is ba|abc.
Border = Literal["edge", "reflect", "symmetric"]
LUMA = (0.299, 0.587, 0.114)
_BLOCK = 64
# From this many pixels on, a CPU adds up shifted copies of an image sooner than it transforms it.
_MANY_PIXELS = 2**14


class AxisMap(Protocol):
    """A linear map along one axis."""

    def down(self, images: Tensor) -> Tensor: ...

    def across(self, images: Tensor) -> Tensor: ...


def axis_map(sources: np.ndarray, weights: np.ndarray, device: torch.device) -> AxisMap:
    """The banded map whose output i is ``Σ_t weights[i, t] · input[sources[i, t]]``.

    Its cost per pixel does not grow with the image.
    """
    is_sparse = device.type == "cpu" and sources.shape[1] <= _BLOCK < len(sources)
    return (_RowSums if is_sparse else _Blocks)(sources, np.broadcast_to(weights, sources.shape), device)


class _Blocks:
    """A few small dense products."""

    def __init__(self, sources: np.ndarray, weights: np.ndarray, device: torch.device) -> None:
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


class _RowSums:
    """Weighted sums of whole rows. They multiply no zeros, which makes them several times quicker on a CPU."""

    def __init__(self, sources: np.ndarray, weights: np.ndarray, device: torch.device) -> None:
        used = weights != 0
        self._sources, self._weights = constant(sources[used], device, torch.long), constant(weights[used], device)
        self._starts = constant(used.sum(1).cumsum() - used.sum(1), device, torch.long)

    def down(self, images: Tensor) -> Tensor:
        *leading, height, width = images.shape
        planes = torch.arange(math.prod(leading), device=images.device)[:, None]
        sums = F.embedding_bag(
            (self._sources + planes * height).flatten(),
            images.contiguous().view(-1, width),
            (self._starts + planes * len(self._sources)).flatten(),
            mode="sum",
            per_sample_weights=self._weights.repeat(len(planes)),
        )
        return sums.view(*leading, -1, width)

    def across(self, images: Tensor) -> Tensor:
        return self.down(images.mT).mT


def constant(values: np.ndarray, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor that may be cached: one made in inference mode would be of no use outside it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def luminance(images: Tensor) -> Tensor:
    """``(B, 1, H, W)`` from grey or RGB images."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, 1)
    return (LUMA[0] * red).add_(LUMA[1] * green).add_(LUMA[2] * blue)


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


def for_many_zooms(images: Tensor) -> Tensor:
    """The same images, stored by columns where each `centre_zoom` would otherwise begin by copying them so."""
    return images.mT.contiguous().mT if images.device.type == "cpu" and images.shape[-1] > _BLOCK else images


def correlate(images: Tensor, kernels: Tensor, origin: tuple[int, int], border: Border) -> Tensor:
    """Slide `kernels`, ``(h, w)`` or one per image ``(B, 1, h, w)``, whose entry `origin` lies on the pixel."""
    if images.shape[:2] == (1, 1):
        # FFT libraries round a lone transform differently from one in a batch.
        return correlate(images.expand(2, -1, -1, -1), kernels, origin, border)[:1]
    height, width = images.shape[-2:]
    size = [_fast_length(side + extent - 1) for side, extent in zip((height, width), kernels.shape[-2:], strict=True)]
    spectrum = torch.fft.rfft2(_extend(images, size, origin, border)).mul_(torch.fft.rfft2(kernels, size).conj())
    return torch.fft.irfft2(spectrum, size)[..., :height, :width]


def smear(images: Tensor, degrees: Tensor, radius: int, sigma: float) -> Tensor:
    """Blur each image along its own direction, with a one-sided Gaussian of ``2·radius + 1`` taps."""
    # Taps beyond 4σ hold less than 1e-4 of the weight.
    reach = min(2 * radius, math.ceil(4 * sigma))
    steps = torch.arange(reach + 1, device=images.device)
    weights = (-0.5 * (steps / sigma) ** 2).softmax(0)
    angles = degrees.deg2rad()[:, None]
    down, across = ((steps * part - 0.5).ceil().long() for part in (angles.sin(), angles.cos()))
    if images.device.type == "cpu" and images.shape[-2:].numel() >= _MANY_PIXELS:
        return _shifted_sum(images, down + reach, across + reach, weights, reach)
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


def _extend(images: Tensor, size: Sequence[int], origin: tuple[int, int], border: Border) -> Tensor:
    """Pad to `size`, with the first pixel at `origin`."""
    sides = images.shape[-2:]
    margins = [(before, length - side - before) for side, length, before in zip(sides, size, origin, strict=True)]
    if border == "edge" or (border == "reflect" and max(map(max, margins)) < min(sides)):
        return F.pad(images, (*margins[1], *margins[0]), "replicate" if border == "edge" else border)
    for axis, side, margin in zip((-2, -1), sides, margins, strict=True):
        images = images.index_select(axis, torch.from_numpy(np.pad(np.arange(side), margin, border)).to(images.device))
    return images


def _shifted_sum(images: Tensor, tops: Tensor, lefts: Tensor, weights: Tensor, margin: int) -> Tensor:
    """Weigh and add windows of the padded images, whose corners are `tops` and `lefts` ``(B, taps)``."""
    height, width = images.shape[-2:]
    padded = _extend(images, (height + 2 * margin, width + 2 * margin), (margin, margin), "edge")
    result = torch.zeros_like(images)
    for total, image, rows, columns in zip(result, padded, tops.tolist(), lefts.tolist(), strict=True):
        for top, left, weight in zip(rows, columns, weights.tolist(), strict=True):
            total.add_(image[:, top : top + height, left : left + width], alpha=weight)
    return result


@lru_cache(maxsize=128)
def _gaussian_map(size: int, sigma: float, truncate: float, border: Border, device: torch.device) -> AxisMap:
    radius = int(truncate * sigma + 0.5)
    sources = np.lib.stride_tricks.sliding_window_view(np.pad(np.arange(size), radius, border), 2 * radius + 1)
    return axis_map(sources, gaussian_taps(sigma, radius) if radius else np.ones(1), device)


@lru_cache(maxsize=256)
def _zoom_map(size: int, factor: float, device: torch.device) -> AxisMap:
    kept = math.ceil(size / factor)
    places = (size - kept) // 2 + np.arange(size) * (kept - 1) / (round(kept * factor) - 1)
    below = np.floor(places).astype(int)
    sources = np.stack([below, np.minimum(below + 1, size - 1)], 1)
    return axis_map(sources, np.stack([1 - (places - below), places - below], 1), device)


def _fast_length(least: int) -> int:
    """The next length with no prime factor but 2 and at most one 3 or 5."""
    return min(odd << max(1, math.ceil(math.log2(least / odd))) for odd in (1, 3, 5))


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
