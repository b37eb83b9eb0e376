"""Per-record gradients of a convolution's weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from lightning_robust.privacy._forms import Dense, Form, Outer, ghost_norms, without

_WEIGHT_GRADIENT = {1: conv1d_weight, 2: conv2d_weight, 3: conv3d_weight}
# On smaller maps torch's kernel spends its time rearranging the weights, and a matrix product is quicker.
_FEW_POSITIONS = 16
# On maps up to this size a table of every patch's sources is small, and five times quicker than copying windows.
_FEW_PIXELS = 64


@dataclass(frozen=True)
class Geometry:
    """Where a convolution's windows lie. `margins` is the padding before and after each axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    margins: tuple[tuple[int, int], ...]
    groups: int

    @classmethod
    def of(cls, weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1) -> "Geometry":
        kernel = tuple(weight.shape[2:])
        stride, dilation = _per_axis(stride, len(kernel)), _per_axis(dilation, len(kernel))
        if padding == "same":
            spans = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
            margins = [(span // 2, span - span // 2) for span in spans]
        else:
            margins = [(margin, margin) for margin in _per_axis(0 if padding == "valid" else padding, len(kernel))]
        return cls(kernel, stride, dilation, tuple(margins), groups)

    def pad(self, inputs: Tensor) -> Tensor:
        return F.pad(inputs, [side for margin in reversed(self.margins) for side in margin])

    def windows(self, inputs: Tensor) -> Tensor:
        """``(..., *sides)`` as ``(..., *places, *kernel)``, by views that hold in any memory format."""
        first, windows = inputs.ndim - len(self.kernel), self.pad(inputs)
        for axis, (size, stride, step) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
            windows = windows.unfold(first + axis, step * (size - 1) + 1, stride)[..., ::step]
        return windows

    def patches(self, inputs: Tensor) -> Tensor:
        """``(B, k, C, ...)`` as ``(B, G, k·T, D)``."""
        if math.prod(inputs.shape[3:]) > _FEW_PIXELS:
            return self.copied_windows(inputs)
        sources = _patch_sources(self, inputs.shape[1:], inputs.device)
        values = F.pad(inputs.flatten(1), (1, 0)).gather(1, sources.flatten().expand(len(inputs), -1))
        return values.view(len(inputs), *sources.shape)

    def copied_windows(self, inputs: Tensor) -> Tensor:
        """The patches, without a table of their sources."""
        axes, windows = len(self.kernel), self.windows(inputs).unflatten(2, (self.groups, -1))
        ordered = windows.permute(0, 2, 1, *range(4, 4 + axes), 3, *range(4 + axes, 4 + 2 * axes))
        return ordered.reshape(len(inputs), self.groups, -1, windows.shape[3] * math.prod(self.kernel))

    def weight_gradient(self, inputs: Tensor, grads: Tensor, groups: int) -> Tensor:
        padding = [before for before, _ in self.margins]
        if any(before != after for before, after in self.margins):
            inputs, padding = self.pad(inputs), [0] * len(padding)
        shape = (grads.shape[1], inputs.shape[1] // groups, *self.kernel)
        return _WEIGHT_GRADIENT[len(self.kernel)](inputs, shape, grads, self.stride, padding, self.dilation, groups)


@dataclass
class Convolution:
    """A layer's inputs ``(B, k, C, ...)`` and output gradients ``(B, k, G·P, ...)``: a record owns k rows."""

    inputs: Tensor
    grads: Tensor
    geometry: Geometry

    def cheapest(self) -> Form:
        """This form if its Gram matrices cost less than the gradients themselves, else those."""
        return self if self._as_products().is_ghost_cheaper() else Dense(self.dense())

    def squared_norms(self) -> Tensor:
        products, geometry = self._as_products(), self.geometry
        records, rows, _, *sides = self.inputs.shape
        pixels, positions = rows * math.prod(sides), products.grads.shape[2]
        if pixels**2 >= math.prod(geometry.kernel) * positions**2:
            return products.squared_norms()
        # Windows overlap, so the products of all pairs of pixels are fewer than those of all pairs of windows.
        values = self.inputs.to(self.grads.dtype).reshape(records, rows, geometry.groups, -1, math.prod(sides))
        values = values.permute(0, 2, 3, 1, 4).flatten(3).flatten(0, 1)
        table = F.pad((values.mT @ values).flatten(1).T, (0, 0, 0, 1)).contiguous()
        gram = F.embedding_bag(_pixel_pairs(geometry, (rows, *sides), values.device), table, mode="sum")
        gram = gram.T.reshape(records, geometry.groups, positions, positions)
        return ghost_norms(gram, products.grads, products.fan_in)

    def add_to(self, total: Tensor, weights: Tensor, dropped: Tensor | None) -> None:
        if math.prod(self.grads.shape[3:]) < _FEW_POSITIONS:
            return self._as_products().add_to(total, weights, dropped)
        grads = without(self.grads, dropped) * weights.view(-1, *[1] * (self.grads.ndim - 1))
        inputs = without(self.inputs, dropped).to(grads.dtype)
        gradient = self.geometry.weight_gradient(inputs.flatten(0, 1), grads.flatten(0, 1), self.geometry.groups)
        total.view(gradient.shape).add_(gradient)
        return None

    def dense(self) -> Tensor:
        # Each record becomes a group of channels in one wide convolution.
        inputs, grads = (part.transpose(0, 1).flatten(1, 2) for part in (self.inputs.to(self.grads.dtype), self.grads))
        records = len(self.inputs)
        return self.geometry.weight_gradient(inputs, grads, records * self.geometry.groups).reshape(records, -1)

    def _as_products(self) -> Outer:
        groups = self.geometry.groups
        grads = self.grads.flatten(3).unflatten(2, (groups, -1)).permute(0, 2, 1, 4, 3).flatten(2, 3)
        fan_in = self.inputs.shape[2] // groups * math.prod(self.geometry.kernel)
        return Outer(self.inputs, grads, self.geometry.patches, fan_in)


@lru_cache(maxsize=32)
def _patch_sources(geometry: Geometry, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Which of a record's values each entry of its patches is, counting from 1. Padding is 0."""
    return geometry.copied_windows(torch.arange(1, math.prod(shape) + 1, device=device).view(1, *shape))[0].contiguous()


@lru_cache(maxsize=64)
def _pixel_pairs(geometry: Geometry, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """For each pair of windows, the pairs of pixels that meet, ``(T², kernel)``. Padding points past the last."""
    pixels = math.prod(shape)
    numbers = geometry.windows(torch.arange(1, pixels + 1, device=device).view(shape))
    numbers = numbers.reshape(-1, math.prod(geometry.kernel)) - 1
    first, second = numbers[:, None], numbers[None]
    return torch.where((first < 0) | (second < 0), pixels**2, first * pixels + second).flatten(0, 1)


def _per_axis(value: int | Sequence[int], axes: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * (axes // len(values))
