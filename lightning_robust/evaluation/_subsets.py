"""Subsets that keep the rare classes and groups."""

import numpy as np
import torch
from torch import Tensor

# Up to half of a subset is shared out equally, until every stratum has this many samples.
_ENOUGH = 100


def stratified_subset(target: Tensor, groups: Tensor | None, size: int, seed: int) -> tuple[Tensor, Tensor]:
    """The sorted positions of `size` samples, and how many samples each stands for.

    Every pair of class and group is drawn from, if there is room. Means under these weights are unbiased.

    >>> stratified_subset(torch.tensor([0] * 9 + [1]), None, 4, seed=0)[1]
    tensor([3., 3., 3., 1.], dtype=torch.float64)
    """
    generator, size = np.random.default_rng(seed), min(size, len(target))
    strata = _strata(target.cpu().numpy(), None if groups is None else groups.cpu().numpy(), size)
    strata = generator.permutation(strata.max() + 1)[strata]
    counts = np.bincount(strata)
    ends = np.floor(np.round(_shares(counts, size).cumsum(), 6) + generator.random())
    taken = np.diff(ends, prepend=0)
    order = np.lexsort((generator.random(len(strata)), strata))
    ranks = np.arange(len(order)) - (counts.cumsum() - counts)[strata[order]]
    positions = np.sort(order[ranks < taken[strata[order]]])
    return torch.from_numpy(positions), torch.from_numpy(counts[strata[positions]] / taken[strata[positions]])


def _strata(target: np.ndarray, groups: np.ndarray | None, size: int) -> np.ndarray:
    """The finest division that `size` samples can cover: by both, by whichever is rarer, or else by class."""
    classes = np.unique(target, return_inverse=True)[1]
    if groups is not None:
        groups = np.unique(groups, return_inverse=True)[1]
        is_rarer = np.bincount(groups)[groups] < np.bincount(classes)[classes]
        for keys in (classes * (groups.max() + 1) + groups, np.where(is_rarer, -1 - groups, classes)):
            found, strata = np.unique(keys, return_inverse=True)
            if len(found) <= size:
                return strata
    return classes


def _shares(counts: np.ndarray, size: int) -> np.ndarray:
    """Each stratum's expected number of samples: in proportion to its count, but for a floor."""
    even = size / len(counts)
    floor = np.minimum(counts, max(min(1.0, even), min(even / 2, _ENOUGH)))
    shares, is_floored = floor.astype(float), np.zeros(len(counts), dtype=bool)
    while not is_floored.all():
        shares = np.where(is_floored, floor, counts * (size - floor[is_floored].sum()) / counts[~is_floored].sum())
        if not (shares < floor).any():
            break
        is_floored |= shares < floor
    return np.maximum(shares, floor)
