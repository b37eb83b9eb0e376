"""One split as the head of a network sees it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from lightning_robust.data._hold_out import random_ranks

FOLDS = 5
# What one fit may hold in memory. Beyond it, the largest cells are thinned.
_FIT_BYTES = 2**30


@dataclass(frozen=True)
class Shifted:
    """The features of corrupted or attacked copies, each of the sample at its entry of `rows`."""

    features: Tensor
    rows: Tensor


@dataclass(frozen=True)
class Samples:
    """Features ``(N, D)``, which may be mapped from disk, and what is known of each row.

    Attributes:
        target: Classes ``(N,)``, or else labels or values ``(N, num_classes)``.
        group: All zeros if there are no groups.
        units: An id per person, numbered from 0. Without people, each row has its own.
        slices: Which rows belong to which weak slices, ``(N, S)``.
        shifted: Under ``corrupted`` or ``attacked``.
    """

    features: Tensor
    target: Tensor
    group: Tensor
    units: Tensor
    num_classes: int
    slices: Tensor | None = None
    shifted: dict[str, Shifted] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.target)

    @property
    def has_classes(self) -> bool:
        return self.target.ndim == 1

    @cached_property
    def cells(self) -> Tensor:
        """Each row's pair of group and class, or its group if it has no class."""
        return self.group * self.num_classes + self.target if self.has_classes else self.group

    @cached_property
    def _is_finite(self) -> Tensor:
        return self.features.sum(1).isfinite()

    def with_features(self, features: Tensor) -> "Samples":
        """The same rows in another network."""
        return replace(self, features=features, shifted={})

    def thinned(self, rows: Tensor, seed: int) -> Tensor:
        """Those of `rows` that a fit can use: finite, and thinned in the largest cells to fit its memory."""
        rows = rows[self._is_finite[rows]]
        most = _FIT_BYTES // (4 * (3 * self.features.shape[1] + 4 * self.num_classes))
        if len(rows) <= most:
            return rows
        ranks = random_ranks(self.cells[rows], torch.Generator().manual_seed(seed))
        return rows[ranks.argsort(stable=True)[:most].sort().values]


def assign_folds(cells: Tensor, units: Tensor, count: int, seed: int) -> Tensor:
    """A fold for each row. Each cell is spread over all folds, and a unit's rows stay together."""
    # A unit counts for its rarest cell, which is the one that most needs spreading.
    rarity = cells.bincount()[cells] * (cells.max() + 1) + cells
    rarest = torch.zeros(int(units.max()) + 1, dtype=torch.long)
    strata = rarest.scatter_reduce_(0, units, rarity, "amin", include_self=False).unique(return_inverse=True)[1]
    turns = strata.bincount().cumsum(0)[strata] + random_ranks(strata, torch.Generator().manual_seed(seed))
    return (turns % count)[units]
