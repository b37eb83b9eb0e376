"""The features that penalties read, which may have a value for each position of a padded sequence."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust.models._head import find_head


def feature_reader(model: nn.Module, name: str | None) -> nn.Module:
    """The network's head. That of a network without linear layers, such as a segmenter, is its last convolution."""
    convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    has_linear = any(isinstance(layer, nn.Linear) for layer in model.modules())
    if name is None and convolutions and not has_linear and not hasattr(model, "get_classifier"):
        return convolutions[-1]
    return find_head(model, name)


def real_positions(values: Tensor, inputs: Any) -> Tensor | None:
    """The attention or pixel mask of `inputs`, shaped to go with `values`. None if these do not run along it."""
    if isinstance(inputs, Mapping) and values.ndim == 4 and isinstance(pixels := inputs.get("pixel_mask"), Tensor):
        fits = pixels.shape == (len(values), *values.shape[2:])
        return pixels.ne(0)[:, None].to(values.device) if fits else None
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if not isinstance(mask, Tensor) or mask.ndim < 2:
        return None
    # A task may have folded each sample's sequences into the first axis.
    for own in (mask, mask.flatten(0, -2)):
        # Pooled features can be as many as the positions by chance.
        is_sequence = values.ndim > own.ndim or any(values is given for given in inputs.values())
        if is_sequence and values.shape[: own.ndim] == own.shape:
            return own.ne(0).view(*own.shape, *[1] * (values.ndim - own.ndim)).to(values.device)
    return None


def channels_last(values: Tensor, inputs: Any, layout: str) -> tuple[Tensor, Tensor]:
    """A sequence or a feature map as ``(B, ..., C)``, and which of its positions are real, ``(B, ..., 1)``.

    A mask is resized to a map that strides have made smaller.
    """
    values = values.movedim(1, -1) if layout == "channels_first" else values
    key = {3: "attention_mask", 4: "pixel_mask"}.get(values.ndim)
    if not isinstance(inputs, Mapping) or not isinstance(mask := inputs.get(key), Tensor):
        return values, values.new_ones(*values.shape[:-1], 1, dtype=torch.bool)
    # A task may have folded each sample's sequences into the first axis.
    mask = mask.reshape(len(values), 1, *mask.shape[2 - values.ndim :]).ne(0).to(values.device, torch.float32)
    return values, F.interpolate(mask, values.shape[1:-1], mode="nearest-exact").movedim(1, -1).bool()


def without_padding(values: Tensor, inputs: Any) -> Tensor:
    """`values` with zeros at padded positions."""
    is_real = real_positions(values, inputs)
    return values if is_real is None else values.masked_fill(~is_real, 0)


def mean_over_positions(values: Tensor, inputs: Any) -> Tensor:
    """The mean of a sequence ``(B, T, D)`` over its real positions. Anything else stays as it is."""
    if values.ndim != 3 or (is_real := real_positions(values, inputs)) is None:
        return values
    return values.masked_fill(~is_real, 0).sum(1) / is_real.sum(1).clamp(min=1)


def last_position(values: Tensor, mask: Tensor | None) -> Tensor:
    """A sequence ``(B, T, D)`` at the last position that `mask` has. Anything else is flattened to ``(B, D)``."""
    if values.ndim != 3:
        return values.flatten(1)
    if mask is None:
        return values[:, -1]
    return values.take_along_dim(mask.ne(0).cumsum(1).argmax(1)[:, None, None], 1)[:, 0]


def capped(penalty: Tensor, cap: float | None, task_loss: Tensor | None) -> Tensor:
    """`penalty`, scaled down to at most `cap` times the task loss."""
    if cap is None or task_loss is None:
        return penalty
    # A detached factor keeps the gradient's direction, where `min` would have none while it binds.
    limit, size = cap * task_loss.detach().abs(), penalty.detach()
    return penalty * torch.where(size > limit, limit / size, 1.0)
