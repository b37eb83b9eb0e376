"""The largest singular value of a matrix without negative entries, at a fraction of an SVD's cost."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_MOST_ROWS_TO_SQUARE = 128
_SQUARINGS = 16
_MOST_LANCZOS_STEPS = 160
_FADED_SHARE_WORTH_A_COPY = 0.15
_SHARPENINGS = 2
# Rows whose overlaps could raise the top eigenvalue by more than this are far from orthogonal.
_MOST_SLACK = 0.25


class SingularTriple(NamedTuple):
    """``value = left @ matrix @ right`` for unit vectors. All three are zero for a matrix of zeros."""

    value: Tensor
    left: Tensor
    right: Tensor


@torch.no_grad()
def top_singular_triple(matrix: Tensor, row_weights: Tensor, *, tolerance: float = 1e-4) -> SingularTriple:
    """The top singular triple of ``row_weights[:, None] * matrix``. Neither may have negative entries.

    Such a matrix has a top vector without negative entries, which a positive start cannot miss. The last
    step's vector could, once another block of the matrix has taken the lead, so there is no warm start.

    >>> top_singular_triple(torch.tensor([[0.0, 2.0], [1.0, 0.0]]), torch.tensor([1.0, 3.0])).value
    tensor(3.)
    """
    with torch.autocast(matrix.device.type, enabled=False):
        tiny = torch.finfo(matrix.dtype).tiny
        lengths = torch.linalg.vector_norm(matrix, dim=1) * row_weights
        # With its longest row of length 1, powers of the matrix neither overflow nor vanish.
        unit = lengths.max().clamp_min(tiny**0.5)
        weights, lengths = row_weights / unit, lengths / unit
        if len(matrix) <= _MOST_ROWS_TO_SQUARE:
            left = _by_squaring(weights[:, None] * matrix)
            right = (left * weights) @ matrix
            right = right / right.norm().clamp_min(tiny)
            left = weights * (matrix @ right)
            value = left.norm()
            return SingularTriple(value * unit, left / value.clamp_min(tiny), right)
        # Most rows of a running average have faded. Together, those left out add at most `tolerance` to AᵀA.
        ascending, order = lengths.sort()
        faded = int((ascending.square().cumsum(0) <= tolerance).sum())
        if faded < _FADED_SHARE_WORTH_A_COPY * len(matrix):
            value, left, right = _by_iteration(matrix, weights, lengths, tolerance)
            return SingularTriple(value * unit, left, right)
        rows = order[faded:]
        value, left, right = _by_iteration(matrix.index_select(0, rows), weights[rows], lengths[rows], tolerance)
        return SingularTriple(value * unit, torch.zeros_like(lengths).index_copy_(0, rows, left), right)


def _by_squaring(matrix: Tensor) -> Tensor:
    """65,536 power iterations in 16 products, without waiting for the device to say when to stop."""
    power = matrix @ matrix.T
    for _ in range(_SQUARINGS):
        # The floor keeps products clear of subnormal numbers, on which a CPU is slow.
        power = (power / power.max().clamp_min(1e-30)).clamp_min_(1e-15)
        power = power @ power
    return power.sum(1)


def _by_iteration(matrix: Tensor, weights: Tensor, lengths: Tensor, tolerance: float) -> SingularTriple:
    """`lengths` are those of the weighted rows, and at most 1."""
    if len(matrix) == 0:
        return SingularTriple(lengths.sum(), lengths, matrix.sum(0))
    transposed = matrix.T

    def times_gram(vector: Tensor) -> Tensor:
        return matrix.mv(transposed.mv(vector * weights)).mul_(weights)

    left = _by_lanczos(times_gram, _sharpened(times_gram, lengths), tolerance)
    right = transposed.mv(left * weights)
    value = torch.linalg.vector_norm(right)
    return SingularTriple(value, left, right / value)


def _sharpened(times_gram: Callable[[Tensor], Tensor], lengths: Tensor) -> Tensor:
    """A positive start. Near ties come from nearly orthogonal rows, and then the diagonal of AAᵀ says where to look.

    For any positive x the top eigenvalue lies between 1 and max (AAᵀx)ᵢ/xᵢ (Collatz and Wielandt). A Jacobi step of
    inverse iteration, shifted past that ceiling by its own slack, enlarges no entry and at worst halves the top
    vector's part, while rows that are shorter by much more than the slack all but vanish.
    """
    start, diagonal = lengths.clamp_min(1e-8), lengths.square()
    for _ in range(_SHARPENINGS):
        image = times_gram(start)
        slack = max(float((image / start).max()) - 1, 1e-4)
        if slack > _MOST_SLACK:
            return image
        start = (image.addcmul_(slack - diagonal, start) / (1 + 2 * slack - diagonal)).clamp_min_(1e-8)
    return start


def _by_lanczos(times_gram: Callable[[Tensor], Tensor], start: Tensor, tolerance: float) -> Tensor:
    """The best vector in the span of the power iterates, which separates near ties far sooner than the last one."""
    steps = min(len(start), _MOST_LANCZOS_STEPS)
    basis = start.new_empty(steps + 1, len(start))
    basis[0] = start / start.norm()
    # Row k holds the image of basis vector k in the basis: the lower half of a symmetric matrix, then the residual.
    projected = start.new_zeros(steps, steps + 1)
    vector = basis[0]
    for size in range(1, steps + 1):
        known, image, row = basis[:size], times_gram(vector), projected[size - 1]
        columns = known.T
        image.addmv_(columns, torch.mv(known, image, out=row[:size]), alpha=-1)
        # Rounding leaves a trace of the known directions, which a second sweep removes.
        image.addmv_(columns, known.mv(image), alpha=-1)
        length = torch.linalg.vector_norm(image, out=row[size])
        # Once the span is complete only rounding is left, and zeros follow.
        vector = torch.div(image, torch.threshold(length, 1e-6, torch.inf), out=basis[size])
        # Each look at the residual waits for the device.
        if size % (4 if size < 32 else 8) == 0 or size == steps:
            small = projected[:size, : size + 1].cpu().double().numpy()
            values, vectors = np.linalg.eigh(small[:, :-1])
            if small[-1, -1] * abs(vectors[-1, -1]) <= tolerance * values[-1]:
                break
    top = columns.mv(start.new_tensor(vectors[:, -1]))
    return top * top.sum().sign()
