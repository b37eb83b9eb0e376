"""Changes of colour, resolution and geometry."""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lightning_robust.corruptions._draws import Draws
from lightning_robust.corruptions._filters import AxisMap, axis_map, constant, gaussian, warp

_TINY = 1e-12


def contrast(images: Tensor, draws: Draws, factor: float) -> Tensor:
    return (images * factor).add_(images.mean((2, 3), keepdim=True) * (1 - factor))


def brightness(images: Tensor, draws: Draws, amount: float) -> Tensor:
    """Raise HSV's value. At a fixed hue and saturation, each channel's distance below the value scales with it."""
    value = images.amax(1, keepdim=True)
    raised = (value + amount).clamp_(max=1)
    return (images - value).mul_(raised / value.clamp(min=_TINY)).add_(raised)


def saturate(images: Tensor, draws: Draws, factor: float, offset: float) -> Tensor:
    """Change HSV's saturation. A grey pixel has the hue of red; a one-channel image has no colour to change."""
    if images.shape[1] == 1:
        return images.clone()
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    wanted = torch.minimum(chroma * factor + value * offset, value)
    result = (images - value).mul_(wanted / chroma.clamp(min=_TINY)).add_(value)
    result[:, 1:] -= wanted * (1 - chroma.sign())
    return result


def pixelate(images: Tensor, draws: Draws, scale: float) -> Tensor:
    (shrink, boxes, _), (*_, columns) = (_pixelation(size, scale, images.device) for size in images.shape[-2:])
    return columns.across(shrink.down(images)).contiguous().index_select(-2, boxes)


def elastic_transform(images: Tensor, draws: Draws, strength: float, smoothing: float, jitter: float) -> Tensor:
    """A random affine map, then a smooth random displacement. All three settings are fractions of a side."""
    height, width = images.shape[-2:]
    rows = torch.arange(height, dtype=images.dtype, device=images.device)[:, None]
    columns = torch.arange(width, dtype=images.dtype, device=images.device)
    if jitter:
        images = warp(images, *_random_affine(draws, rows, columns, jitter * min(height, width)), "reflect")
    if strength:
        field = draws.uniform((2, height, width), -strength * height, strength * height)
        field = gaussian(field, (smoothing * height, smoothing * width), truncate=3, border="symmetric")
        images = warp(images, rows + field[:, 0], columns + field[:, 1], "symmetric")
    return images


def _random_affine(draws: Draws, rows: Tensor, columns: Tensor, jitter: float) -> tuple[Tensor, Tensor]:
    """Source coordinates under the map that moves three corners of a central square by up to `jitter`."""
    half = min(len(rows), len(columns)) // 3
    corner_row, corner_column = len(rows) // 2 - half, len(columns) // 2 + half
    corner, down, left = draws.uniform((3, 2, 1, 1), -jitter, jitter).unbind(1)
    (down_row, down_column), (left_row, left_column) = (down - corner).unbind(1), (left - corner).unbind(1)
    down_row, left_column = down_row + 2 * half, left_column - 2 * half
    rows, columns = rows - corner_row - corner[:, 0], columns - corner_column - corner[:, 1]
    scale = 2 * half / (down_row * left_column - left_row * down_column)
    return (
        corner_row + scale * (rows * left_column - columns * left_row),
        corner_column - scale * (columns * down_row - rows * down_column),
    )


@lru_cache(maxsize=64)
def _pixelation(size: int, scale: float, device: torch.device) -> tuple[AxisMap, Tensor, AxisMap]:
    """A box filter that shrinks, the box that each pixel then repeats, and the two steps as one map.

    Pillow does both, so that ties fall as published.
    """
    small = max(1, int(size * scale))
    # A box is a run of fewer than `period` pixels, so the remainders that it covers identify its members.
    period = 2 * (size // small) + 5
    comb = (np.arange(size) % period == np.arange(period)[:, None]).astype(np.float32)
    weights = np.asarray(Image.fromarray(comb).resize((small, period), Image.Resampling.BOX)).T
    numbers = Image.fromarray(np.arange(small, dtype=np.float32)[None])
    boxes = np.asarray(numbers.resize((size, 1), Image.Resampling.NEAREST))[0].astype(int)
    first = boxes.searchsorted(np.arange(small))[:, None] - period // 2 + 1
    sources = (first + (np.arange(period) - first) % period).clip(0, size - 1)
    both = axis_map(sources[boxes], weights[boxes], device)
    return axis_map(sources, weights, device), constant(boxes, device, torch.long), both
