"""Ways to hold one parameter's gradient for every record of a batch, most of them without forming it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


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
        total.addmv_(without(self.dense(), dropped).T, weights)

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

    def is_ghost_cheaper(self) -> bool:
        """Whether the Gram matrices of a record cost less than its gradient."""
        positions, outputs = self.grads.shape[2:]
        return positions * (self.fan_in + outputs) < self.fan_in * outputs

    def cheapest(self) -> Form:
        return self if self.is_ghost_cheaper() else Dense(self.dense())

    def squared_norms(self) -> Tensor:
        patches, grads = self._patches(self.inputs), self.grads
        if grads.shape[2] > 1:
            return ghost_norms(patches @ patches.mT, grads, self.fan_in)
        lost = _lost_to_underflow(grads, self.fan_in)
        return ((_squared_rows(patches) + lost) * (_squared_rows(grads) + lost)).sum((1, 2))

    def add_to(self, total: Tensor, weights: Tensor, dropped: Tensor | None) -> None:
        _, groups, _, outputs = self.grads.shape
        factors = without(self.grads, dropped) * weights.view(-1, 1, 1, 1), self._patches(without(self.inputs, dropped))
        grads, patches = (factor.transpose(0, 1).flatten(1, 2) for factor in factors)
        if groups == 1:
            total.view(outputs, -1).addmm_(grads[0].T, patches[0])
        else:
            total.view(groups, outputs, -1).baddbmm_(grads.mT, patches)

    def dense(self) -> Tensor:
        return (self.grads.mT @ self._patches(self.inputs)).flatten(1)

    def _patches(self, inputs: Tensor) -> Tensor:
        return self.patches(inputs.to(self.grads.dtype))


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
        grads = without(self.grads, dropped) * weights.view(-1, 1, 1)
        total.view(self.table_rows, -1).index_add_(0, self.indices.flatten(), grads.flatten(0, 1))

    def dense(self) -> Tensor:
        return self._scatter(self.indices, self.table_rows)

    def _scatter(self, slots: Tensor, count: int) -> Tensor:
        values = self.grads.new_zeros(len(slots), count, self.grads.shape[2])
        return values.scatter_add_(1, slots[..., None].expand_as(self.grads), self.grads).flatten(1)


def ghost_norms(gram: Tensor, grads: Tensor, fan_in: int) -> Tensor:
    """‖Σ_t g_t·a_tᵀ‖² = Σ_st (a_s·a_t)(g_s·g_t), from the inputs' `gram` ``(B, G, T, T)``, which is overwritten."""
    products = grads @ grads.mT
    for matrix in (gram, products):
        matrix.diagonal(dim1=2, dim2=3).add_(_lost_to_underflow(grads, fan_in))
    products.mul_(gram)
    # Large terms can cancel, which leaves a rounding error in proportion to the terms and not to their sum.
    magnitude = products.diagonal(dim1=2, dim2=3).sqrt().sum(2).square()
    return (products.sum((2, 3)).clamp(min=0) + 4 * torch.finfo(grads.dtype).eps * magnitude).sum(1)


def _lost_to_underflow(grads: Tensor, fan_in: int) -> float:
    """The squares of one factor may round to zero while the other factor is huge."""
    return torch.finfo(grads.dtype).tiny * max(fan_in, grads.shape[-1])


def _squared_rows(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values, dim=-1).square()


def without(values: Tensor, dropped: Tensor | None) -> Tensor:
    return values if dropped is None else values.masked_fill(dropped.view(-1, *[1] * (values.ndim - 1)), 0)
