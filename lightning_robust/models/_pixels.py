"""The steps of image preprocessing that pretrained networks share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._precision import at_least_fp32


def register_statistics(network: nn.Module, config: Mapping[str, Any], channels: int) -> None:
    """Give `network` the buffers ``mean`` and ``std`` of a timm `config`, averaged if its channels are others."""
    for statistic in ("mean", "std"):
        values = torch.tensor(config[statistic])
        values = values if len(values) == channels else values.mean().repeat(channels)
        network.register_buffer(statistic, values.view(-1, 1, 1))


def resize_pixels(images: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    """`images` at `size`, in float32 or better."""
    precise = at_least_fp32(images)
    resized = F.interpolate(precise, size, mode=mode, antialias=True)
    # Bicubic interpolation overshoots the range of pixels, which the published transforms cut off.
    low, high = precise.detach().amin((1, 2, 3), True), precise.detach().amax((1, 2, 3), True)
    return resized.clamp(low.clamp(max=0), high.clamp(min=1))
