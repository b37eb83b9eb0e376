"""Hugging Face's image processors and feature extractors in torch, so that gradients and exports pass through them."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust.models._pixels import resize_pixels

_BICUBIC = 3  # PIL's number for it.


class ImageProcessor(nn.Module):
    """Resizes, crops and normalises images in [0, 1] as `processor` does.

    Args:
        processor: The model's own.
        input_size: The side that the network sees, in place of the published one.
        whole: Stretch the image to this size and crop nothing, so that every pixel gets an output.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, processor: Any, input_size: int | None, whole: tuple[int, int] | None) -> None:
        super().__init__()
        size, crop = _sides(processor.size), _sides(processor.crop_size) if processor.do_center_crop else None
        self.keeps_ratio = bool(dict(processor.size).get("shortest_edge")) and whole is None
        if self.keeps_ratio and (fraction := getattr(processor, "crop_pct", None)):
            # ConvNeXt's processor crops below 384 pixels, and stretches from there on.
            crop, self.keeps_ratio = size, size[0] < 384
            size = (int(size[0] / fraction),) * 2 if self.keeps_ratio else size
        self.size, self.crop = size, crop or size
        if whole is not None:
            self.size = self.crop = whole
        elif input_size is not None:
            self.size, self.crop = (round(size[0] * input_size / self.crop[0]),) * 2, (input_size, input_size)
        self.mode = "bicubic" if processor.resample == _BICUBIC else "bilinear"
        self.scale = 255 * (processor.rescale_factor if processor.do_rescale else 1)
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        (height, width), (rows, columns) = images.shape[-2:], self.size
        if self.keeps_ratio:
            rows, columns = max(rows, columns * height // width), max(columns, rows * width // height)
        if (height, width) != (rows, columns):
            images = resize_pixels(images, (rows, columns), self.mode).to(images.dtype)
        top, left = (rows - self.crop[0]) // 2, (columns - self.crop[1]) // 2
        # Grey images broadcast to the three channels.
        return (images[..., top : top + self.crop[0], left : left + self.crop[1]] * self.scale - self.mean) / self.std


class LogMel(nn.Module):
    """Whisper's spectrogram of waveforms ``(B, samples)``, padded to `frames` rather than to 30 seconds."""

    waves: Tensor
    filters: Tensor

    def __init__(self, extractor: Any, frames: int) -> None:
        super().__init__()
        self.hop, self.samples, width = extractor.hop_length, frames * extractor.hop_length, extractor.n_fft
        # The Fourier transform as a convolution, which every runtime and precision has.
        angles = torch.outer(torch.arange(width // 2 + 1), torch.arange(width)).double() * 2 * math.pi / width
        waves = torch.cat([angles.cos(), angles.sin()]).float() * torch.hann_window(width)
        self.register_buffer("waves", waves[:, None], persistent=False)
        self.register_buffer("filters", torch.tensor(extractor.mel_filters).float().T.contiguous(), persistent=False)

    def forward(self, waveforms: Tensor) -> Tensor:
        if waveforms.shape[-1] > self.samples:
            raise ValueError(
                f"The network was built for clips of {self.samples} samples, and these have {waveforms.shape[-1]}. "
                "Cut them to the length of the training clips."
            )
        margin = self.waves.shape[-1] // 2
        with torch.autocast(waveforms.device.type, enabled=False):
            padded = F.pad(waveforms.float()[:, None], (0, self.samples - waveforms.shape[-1]))
            parts = F.conv1d(F.pad(padded, (margin, margin), mode="reflect"), self.waves.float(), stride=self.hop)
            real, imaginary = parts[..., :-1].chunk(2, 1)
            levels = (self.filters.float() @ (real.square() + imaginary.square())).clamp(min=1e-10).log10()
        return ((torch.maximum(levels, levels.amax((1, 2), True) - 8) + 4) / 4).to(waveforms.dtype)


class UnitVariance(nn.Module):
    """Standardises each waveform, as wav2vec2's feature extractor does."""

    def forward(self, waveforms: Tensor) -> Tensor:
        return F.layer_norm(waveforms, waveforms.shape[-1:], eps=1e-7)


def _sides(size: Any) -> tuple[int, int]:
    size = dict(size)
    return (size["height"], size["width"]) if size.get("height") else (size["shortest_edge"],) * 2
