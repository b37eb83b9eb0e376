"""The lossy steps of baseline JPEG with 4:2:0 chroma, without the entropy coding that changes no pixel."""

import io
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from lightning_robust.corruptions._draws import Draws
from lightning_robust.corruptions._filters import LUMA, AxisMap, axis_map, constant, luminance

_BLUE_SCALE, _RED_SCALE = 2 * (1 - LUMA[2]), 2 * (1 - LUMA[0])


def jpeg_compression(images: Tensor, draws: Draws, quality: int) -> Tensor:
    height, width = images.shape[-2:]
    pixels = (images * 255).round_().sub_(128)
    luma = luminance(pixels)
    decoded = _round_trip(luma.round(), *_transforms(quality, 0, images.device)).add_(128)
    if images.shape[1] == 3:
        chroma = pixels[:, ::2].sub_(luma)
        chroma[:, 0].div_(_RED_SCALE)
        chroma[:, 1].div_(_BLUE_SCALE)
        chroma = _pad_to(chroma.round_(), 2)
        chroma = chroma[..., ::2, :] + chroma[..., 1::2, :]
        chroma = (chroma[..., ::2] + chroma[..., 1::2]).div_(4).round_()
        chroma = _round_trip(chroma, *_transforms(quality, 1, images.device))
        red, blue = _doubling(height, images.device).down(_doubling(width, images.device).across(chroma)).unbind(1)
        torch.add(decoded[:, 0], red, alpha=_RED_SCALE, out=pixels[:, 0])
        torch.add(decoded[:, 0], blue, alpha=_BLUE_SCALE, out=pixels[:, 2])
        green = torch.sub(decoded[:, 0], red, alpha=_RED_SCALE * LUMA[0] / LUMA[1], out=pixels[:, 1])
        green.sub_(blue, alpha=_BLUE_SCALE * LUMA[2] / LUMA[1])
        decoded = pixels.round_()
    return decoded.div_(255)


def _round_trip(planes: Tensor, encode: Tensor, decode: Tensor) -> Tensor:
    height, width = planes.shape[-2:]
    padded = _pad_to(planes, 8)
    blocks = padded.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)
    restored = (blocks.reshape(-1, 64) @ encode).round_() @ decode
    restored = restored.round_().clamp_(-128, 127).view(blocks.shape).transpose(3, 4).reshape(padded.shape)
    return restored[..., :height, :width]


def _pad_to(planes: Tensor, multiple: int) -> Tensor:
    below, right = -planes.shape[-2] % multiple, -planes.shape[-1] % multiple
    return F.pad(planes, (0, right, 0, below), "replicate") if below or right else planes


@lru_cache(maxsize=64)
def _doubling(size: int, device: torch.device) -> AxisMap:
    """Bilinear enlargement from half of `size`."""
    places = np.arange(size)
    sources = np.stack([places // 2, places // 2 + 2 * (places % 2) - 1], 1)
    return axis_map(sources.clip(0, (size - 1) // 2), np.array([0.75, 0.25]), device)


@lru_cache(maxsize=40)
def _transforms(quality: int, table: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Matrices from a block's 64 pixels to its cosine coefficients in quantisation steps, and back."""
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=quality)
    steps = np.array(Image.open(file).quantization[table])  # type: ignore[attr-defined]
    cosines = np.cos(np.arange(8)[:, None] * (np.arange(8) + 0.5) * np.pi / 8) / 2
    cosines[0] /= np.sqrt(2)
    basis = np.kron(cosines, cosines)
    # Coefficients often fall exactly between two steps. The nudge rounds them away from zero, as libjpeg does.
    return constant(basis.T / steps * (1 + 1e-4), device), constant(basis * steps[:, None], device)
