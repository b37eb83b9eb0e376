"""Ways to hold one parameter's gradient for every record of a batch, most of them without forming it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

# Elements of a temporary tensor that still fit in a CPU's cache.
_CACHE_ELEMENTS = 2**19


class Form(Protocol):
    """The gradients of B records for one parameter of n elements."""

    def squared_norms(self) -> Tensor:
        """``(B,)``, and never below the true value by more than a relative rounding error."""
        ...

    def add_to(self, total: Tensor, weights: Tensor, dropped: Tensor | None) -> None:
        """Add the weighted sum to `total` ``(n,)``. Records marked in `dropped` may hold NaN, and add nothing."""
        ...

    def dense(self) -> Tensor:
        """``(B, n)``."""
        ...


@dataclass
class Dense:
    """The gradients themselves, ``(B, ...)``."""

    values: Tensor

    def squared_norms(self) -> Tensor:
        return _squared_rows(self.dense())

    def add_to(self, total: Tensor, weights: Tensor, dropped: Tensor | None) -> None:
        total.addmv_(_without(self.dense(), dropped).T, weights)

    def dense(self) -> Tensor:
        return self.values.reshape(len(self.values), -1)


@dataclass
class Outer:
    """Σ_t g_t·a_tᵀ over the T positions at which a weight was applied, separately in each of G groups.

    Attributes:
        inputs: The layer's input, with one row per record.
        grads: Output gradients ``(B, G, T, P)``.
        patches: Turns rows of `inputs` into ``(B, G, T, D)``.
        fan_in: D.
    """

    inputs: Tensor
    grads: Tensor
    patches: Callable[[Tensor], Tensor]
    fan_in: int

    def cheapest(self) -> Form:
        """This form if its Gram matrices cost less than the gradients themselves, else those."""
        positions, outputs = self.grads.shape[2:]
        return self if positions * (self.fan_in + outputs) < self.fan_in * outputs else Dense(self.dense())

    def squared_norms(self) -> Tensor:
        return torch.cat(
            [self._ghost_norms(self.patches(self.inputs[rows]), self.grads[rows]) for rows in self._slices()]
        )

    def add_to(self, total: Tensor, weights: Tensor, dropped: Tensor | None) -> None:
        _, groups, _, outputs = self.grads.shape
        grads = _without(self.grads, dropped) * weights.view(-1, 1, 1, 1)
        inputs = _without(self.inputs, dropped)
        for rows in self._slices(8):
            left, right = (part.transpose(0, 1).flatten(1, 2) for part in (grads[rows], self.patches(inputs[rows])))
            if groups == 1:
                total.view(outputs, -1).addmm_(left[0].T, right[0])
            else:
                total.view(groups, outputs, -1).baddbmm_(left.mT, right)

    def dense(self) -> Tensor:
        records, groups, _, outputs = self.grads.shape
        values = self.grads.new_empty(records, groups, outputs, self.fan_in)
        for rows in self._slices():
            torch.matmul(self.grads[rows].mT, self.patches(self.inputs[rows]), out=values[rows])
        return values.flatten(1)

    def _slices(self, scale: int = 1) -> list[slice]:
        records, groups, positions, _ = self.grads.shape
        budget = _CACHE_ELEMENTS * (scale if self.grads.device.type == "cpu" else 128)
        step = max(1, budget // (groups * positions * self.fan_in))
        return [slice(start, start + step) for start in range(0, records, step)]

    @staticmethod
    def _ghost_norms(patches: Tensor, grads: Tensor) -> Tensor:
        limits = torch.finfo(grads.dtype)
        # The squares of one factor may underflow while the other factor is huge.
        lost = limits.tiny * max(patches.shape[-1], grads.shape[-1])
        if grads.shape[2] == 1:
            return ((_squared_rows(patches) + lost) * (_squared_rows(grads) + lost)).sum((1, 2))
        left, right = patches @ patches.mT, grads @ grads.mT
        for gram in (left, right):
            gram.diagonal(dim1=2, dim2=3).add_(lost)
        products = left.mul_(right)
        # Large terms can cancel, which leaves a rounding error in proportion to the terms and not to their sum.
        magnitude = products.diagonal(dim1=2, dim2=3).sqrt().sum(2).square()
        return (products.sum((2, 3)).clamp(min=0) + 4 * limits.eps * magnitude).sum(1)


@dataclass
class Lookup:
    """An embedding's gradient: `grads` ``(B, T, D)`` added to the rows `indices` ``(B, T)`` of the table."""

    indices: Tensor
    grads: Tensor
    table_rows: int

    def squared_norms(self) -> Tensor:
        # Repeats of an index within a record share the slot of its first place in sorted order.
        slots = torch.searchsorted(self.indices.sort(1).values, self.indices)
        return _squared_rows(self._scatter(slots, self.indices.shape[1]))

    def add_to(self, total: Tensor, weights: Tensor, dropped: Tensor | None) -> None:
        grads = _without(self.grads, dropped) * weights.view(-1, 1, 1)
        total.view(self.table_rows, -1).index_add_(0, self.indices.flatten(), grads.flatten(0, 1))

    def dense(self) -> Tensor:
        return self._scatter(self.indices, self.table_rows)

    def _scatter(self, slots: Tensor, count: int) -> Tensor:
        values = self.grads.new_zeros(len(slots), count, self.grads.shape[2])
        return values.scatter_add_(1, slots[..., None].expand_as(self.grads), self.grads).flatten(1)


def _squared_rows(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=-1).square()


def _without(values: Tensor, dropped: Tensor | None) -> Tensor:
    return values if dropped is None else values.masked_fill(dropped.view(-1, *[1] * (values.ndim - 1)), 0)
