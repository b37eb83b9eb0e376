"""The largest singular value of a matrix without negative entries, at a fraction of an SVD's cost."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_MOST_ROWS_TO_SQUARE = 128
_SQUARINGS = 16
_MOST_LANCZOS_STEPS = 160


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
        else:
            # Most rows of a running average have faded. Together, those left out add at most `tolerance` to AᵀA.
            ascending, order = lengths.sort()
            rows = order[ascending.square().cumsum(0) > tolerance]
            if len(rows) > len(matrix) // 2:
                rows, block = torch.arange(len(matrix), device=matrix.device), matrix
            else:
                block = matrix.index_select(0, rows)
            right = (_by_lanczos(block, weights[rows], lengths[rows], tolerance) * weights[rows]) @ block
        right = right / right.norm().clamp_min(tiny)
        left = weights * (matrix @ right)
        value = left.norm()
        return SingularTriple(value * unit, left / value.clamp_min(tiny), right)


def _by_squaring(matrix: Tensor) -> Tensor:
    """65,536 power iterations in 16 products, without waiting for the device to say when to stop."""
    power = matrix @ matrix.T
    for _ in range(_SQUARINGS):
        # The floor keeps products clear of subnormal numbers, on which a CPU is slow.
        power = (power / power.max().clamp_min(1e-30)).clamp_min_(1e-15)
        power = power @ power
    return power.sum(1)


def _by_lanczos(matrix: Tensor, weights: Tensor, start: Tensor, tolerance: float) -> Tensor:
    """The best vector in the span of the power iterates, which separates near ties far sooner than the last one."""
    if len(matrix) == 0:
        return start
    steps = min(len(matrix), _MOST_LANCZOS_STEPS)
    basis = matrix.new_empty(steps + 1, len(matrix))
    basis[0] = start / start.norm()
    diagonal, beside = [], []
    for size in range(1, steps + 1):
        known = basis[:size]
        image = weights * (matrix @ ((known[-1] * weights) @ matrix))
        along = known @ image
        image.addmv_(known.T, along, alpha=-1)
        # Rounding leaves a trace of the known directions, which a second sweep removes.
        image.addmv_(known.T, known @ image, alpha=-1)
        diagonal.append(along[-1])
        beside.append(torch.linalg.vector_norm(image))
        # Once the span is complete only rounding is left, and zeros follow.
        torch.div(image, F.threshold(beside[-1], 1e-6, torch.inf), out=basis[size])
        # Each look at the residual waits for the device.
        if size % (4 if size < 32 else 8) == 0 or size == steps:
            main, lower = torch.stack(diagonal + beside).cpu().double().view(2, size)
            values, vectors = torch.linalg.eigh(main.diag() + lower[:-1].diag(-1))
            if lower[-1] * vectors[-1, -1].abs() <= tolerance * values[-1]:
                break
    top = vectors[:, -1].to(known.dtype).to(known.device) @ known
    return top * top.sum().sign()
