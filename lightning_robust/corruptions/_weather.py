"""Weather, and liquid on the lens."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust.corruptions._draws import Draws
from lightning_robust.corruptions._filters import centre_zoom, constant, gaussian, luminance, smear

_WATER, _MUD, _ICE = (175 / 255, 238 / 255, 238 / 255), (63 / 255, 42 / 255, 20 / 255), (-0.07, 0.015, 0.055)
_FROST_BITS = 9
_FARTHEST = 20


def snow(
    images: Tensor,
    draws: Draws,
    mean: float,
    std: float,
    size: float,
    threshold: float,
    radius: int,
    sigma: float,
    kept: float,
) -> Tensor:
    flakes = centre_zoom(draws.normal((1, *images.shape[-2:]), std).add_(mean), size)
    flakes = smear(F.threshold(flakes, threshold, 0).clamp_(max=1), draws.uniform((), -135, -45), radius, sigma)
    whitened = torch.maximum(images, luminance(images) * 1.5 + 0.5).mul_(1 - kept)
    return whitened.add_(images, alpha=kept).add_(flakes + flakes.flip(-2, -1))


def fog(images: Tensor, draws: Draws, density: float, decay: float) -> Tensor:
    height, width = images.shape[-2:]
    clouds = _plasma(draws, 1 << (max(height, width) - 1).bit_length(), decay)[:, None, :height, :width]
    brightest = images.amax((1, 2, 3), keepdim=True)
    return (images + density * clouds).mul_(brightest / (brightest + density))


def frost(images: Tensor, draws: Draws, kept: float, amount: float) -> Tensor:
    corners = draws.bits((2, 1), _FROST_BITS)
    rows, columns = (
        (corners[:, axis] + torch.arange(size, device=images.device)) % 2**_FROST_BITS
        for axis, size in enumerate(images.shape[-2:])
    )
    strips = F.embedding(rows, _frost_texture(images.device))
    crystals = strips.gather(2, columns[:, None].expand(-1, rows.shape[1], -1))[:, None]
    # These ranges give the brightness and contrast of the photographs that the original blends in.
    ice = crystals * draws.uniform((1, 1, 1), 0.07, 0.15) + draws.uniform((1, 1, 1), 0.31, 0.87)
    return (ice + _colour(_ICE, images)).clamp_(0, 1).mul_(amount).add_(images, alpha=kept)


def spatter(
    images: Tensor, draws: Draws, mean: float, std: float, sigma: float, threshold: float, strength: float, is_mud: int
) -> Tensor:
    liquid = F.threshold(gaussian(draws.normal((1, *images.shape[-2:]), std), sigma).add_(mean), threshold, 0)
    if is_mud:
        cover = F.threshold(gaussian(liquid.sign(), strength), 0.8, 0)
        return (_colour(_MUD, images) - images).mul_(cover).add_(images)
    shine = liquid * _relief(liquid.sign())
    shine *= strength / shine.amax((1, 2, 3), keepdim=True).clamp_(min=1e-6)
    return (shine * _colour(_WATER, images)).add_(images)


def _colour(rgb: tuple[float, float, float], images: Tensor) -> Tensor:
    colour = images.new_tensor(rgb).view(1, 3, 1, 1)
    return colour if images.shape[1] == 3 else luminance(colour)


def _plasma(draws: Draws, side: int, decay: float) -> Tensor:
    """A diamond-square fractal that wraps around, ``(B, side, side)``, scaled to [0, 1]."""
    noise = draws.uniform((side, side), -1, 1)
    field, amplitude = torch.zeros_like(noise[:, :1, :1]), 1.0
    while (size := field.shape[-1]) < side:
        stride = side // (2 * size)
        finer = noise[:, ::stride, ::stride] * amplitude
        right, below = field + field.roll(-1, 2), field + field.roll(-1, 1)
        centres = finer[:, 1::2, 1::2].add_(right + right.roll(-1, 1), alpha=0.25)
        finer[:, ::2, 1::2].add_(right + centres + centres.roll(1, 1), alpha=0.25)
        finer[:, 1::2, ::2].add_(below + centres + centres.roll(1, 2), alpha=0.25)
        finer[:, ::2, ::2] = field
        field, amplitude = finer, amplitude / decay**2
    field -= field.amin((1, 2), keepdim=True)
    return field.div_(field.amax((1, 2), keepdim=True))


@lru_cache(maxsize=4)
def _frost_texture(device: torch.device) -> Tensor:
    """A tile of feathery needles over uneven haze, with mean 0 and standard deviation 1."""
    side, stems, barbs = 2**_FROST_BITS, 700, 10
    draws = Draws(0, "frost texture", np.arange(stems), torch.device("cpu"))

    def uniform(count: int, low: float, high: float) -> np.ndarray:
        return draws.uniform((count, 1), low, high).double().numpy()

    # Points of the plane are complex numbers. Barbs leave their stem at 60°, on alternate sides.
    roots = uniform(1, 0, side) + 1j * uniform(1, 0, side)
    stem = uniform(1, 15, 70) * np.exp(1j * uniform(1, 0, 2 * math.pi))
    turns = np.exp(1j * math.pi / 3 * (-1) ** np.arange(barbs))[:, None]
    along = np.linspace(0, 1, 70)
    twigs = roots + stem * uniform(barbs, 0, 1) + stem * turns * uniform(barbs, 0.1, 0.3) * along[::4]
    points = np.concatenate([(roots + stem * along).ravel(), twigs.ravel()])
    needles = np.zeros((side, side))
    np.add.at(needles, (points.real.astype(int) % side, points.imag.astype(int) % side), 1)
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side))
    grain = Draws(0, "frost haze", np.arange(1), torch.device("cpu")).normal((side, side))[0].double().numpy()
    layers = [
        np.fft.irfft2(np.fft.rfft2(np.sqrt(needles)) * np.exp(-5 * frequency**2)),
        np.fft.irfft2(np.fft.rfft2(grain) / (frequency + 0.005) ** 1.5),
    ]
    texture = sum((layer - layer.mean()) / layer.std() for layer in layers)
    return constant(texture / np.std(texture), device)


def _relief(drops: Tensor) -> Tensor:
    """Light on drops, given as 0 and 1: the rank of the distance to the nearest rim, embossed."""
    near = _neighbours(drops)
    rims = drops * (1 - near[0][1] * near[1][0] * near[1][2] * near[2][1])
    distances = _box_blur(_distance_to(rims)).add_(1e-3).long().flatten(1)
    counts = torch.zeros(len(drops), _FARTHEST + 1, dtype=torch.long, device=drops.device)
    below = counts.scatter_add_(1, distances, torch.ones_like(distances)).cumsum(1)
    lowest = below.gather(1, distances.amin(1, keepdim=True))
    ranks = (below - lowest) / (distances.shape[1] - lowest).clamp_(min=1)
    near = _neighbours(ranks.gather(1, distances).view(drops.shape))
    slope = 2 * (near[2][2] - near[0][0]) + near[2][1] - near[0][1] + near[1][2] - near[1][0]
    return _box_blur((near[1][1] + slope).clamp_(0, 1))


def _distance_to(marks: Tensor) -> Tensor:
    """The Euclidean distance to the nearest 1, up to `_FARTHEST`."""
    squares = ((1 - marks) * _FARTHEST**2).short()
    for _ in range(2):
        source, squares = squares, squares.clone()
        for step in range(1, min(_FARTHEST, source.shape[-2])):
            moved = source + step**2
            squares[..., step:, :].clamp_max_(moved[..., :-step, :])
            squares[..., :-step, :].clamp_max_(moved[..., step:, :])
        squares = squares.mT.contiguous()
    return squares.float().sqrt_()


def _neighbours(layer: Tensor) -> list[list[Tensor]]:
    height, width = layer.shape[-2:]
    padded = F.pad(layer, (1, 1, 1, 1), "reflect")
    return [[padded[..., row : row + height, column : column + width] for column in range(3)] for row in range(3)]


def _box_blur(layer: Tensor) -> Tensor:
    padded = F.pad(layer, (1, 1, 1, 1), "reflect")
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]).div_(9)
