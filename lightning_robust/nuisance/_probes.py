"""Draws from Σ, laid out in the shape of a batch."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_robust.nuisance._covariance import Covariance

_LARGEST_BASIS = 1024


class Probes:
    """Fits `covariance` to batches of `shape`, or refuses.

    With `broadcast`, Σ describes the last axes alone, and the positions before them get ``independent`` or
    ``shared`` draws.
    """

    def __init__(self, covariance: Covariance, shape: Sequence[int], broadcast: str | None = None) -> None:
        self._covariance, self._shape = covariance, tuple(shape)
        sizes = {math.prod(shape[axis:]): axis for axis in range(len(shape) - 1, 0, -1)} or {1: 1}
        whole = math.prod(shape[1:])
        self._size = covariance.dimension or (shape[-1] if broadcast else whole)
        if self._size != whole and not (broadcast and self._size in sizes):
            remedy = "Estimate it on data of this shape."
            if self._size in sizes:
                remedy = "If it describes one position of a sequence, set `broadcast`. Else estimate it on this data."
            raise ValueError(
                f"The covariance is over {self._size} values, but it is to be added to samples of shape "
                f"{self._shape[1:]}, which have {whole}. {remedy}"
            )
        axis = sizes[self._size]
        positions = [1] * (axis - 1) if broadcast == "shared" else shape[1:axis]
        self._drawn_shape = (shape[0], *positions, *shape[axis:])

    def draws(self, count: int, generator: torch.Generator | None = None) -> Iterator[Tensor]:
        """Random probes whose outer products sum to Σ in expectation."""
        for _ in range(count):
            rows = self._covariance.sample(math.prod(self._drawn_shape) // self._size, self._size, generator=generator)
            yield (rows if count == 1 else rows / math.sqrt(count)).view(self._drawn_shape).expand(self._shape)

    def basis(self) -> Iterator[Tensor]:
        """Probes whose outer products sum to Σ exactly."""
        self.check_basis()
        deviations = self._covariance.variances.sqrt().expand(self._size)
        coordinates = deviations.nonzero()[:, 0]
        positions = math.prod(self._drawn_shape[1:]) // self._size
        units = torch.arange(self._size, device=coordinates.device) == coordinates[:, None]
        for direction in (*self._covariance.factor.T, *(units * deviations)):
            for position in range(positions):
                probe = direction.new_zeros(positions, self._size)
                probe[position] = direction
                yield probe.view(1, *self._drawn_shape[1:]).expand(self._shape)

    def check_basis(self) -> None:
        """Refuse a `basis` that would take too many passes."""
        directions = self._covariance.rank + int(self._covariance.variances.expand(self._size).count_nonzero())
        if (passes := directions * math.prod(self._drawn_shape[1:]) // self._size) > _LARGEST_BASIS:
            raise ValueError(
                f"probes='all' would take {passes} passes, above the limit of {_LARGEST_BASIS}. "
                "Set `probes` to a number."
            )
