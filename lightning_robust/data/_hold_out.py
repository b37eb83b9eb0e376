"""Dividing samples into those to train on and those held out."""

import torch
from torch import Tensor

from lightning_robust.data._targets import strata
from lightning_robust.data.sources import Split

#: Data is imbalanced when its largest class is at least this many times its smallest.
IMBALANCED_FROM = 2


def is_balanced(counts: Tensor) -> bool:
    return bool(counts.max() < IMBALANCED_FROM * counts.min())


def random_ranks(buckets: Tensor, generator: torch.Generator) -> Tensor:
    """Number the samples of each bucket 0, 1, 2, … in a random order."""
    order = torch.randperm(len(buckets), generator=generator)
    return _ranks(buckets, order)


def held_out(split: Split, fraction: float, seed: int, *, same_per_class: bool = False) -> Tensor:
    """Which samples to hold out, as a mask.

    Each class gives up its share (or that of the smallest class, if `same_per_class`): at least one sample,
    but never its last. Groups give in proportion. A unit goes whole to one side. For other tasks, `strata` stand in
    for the classes.
    """
    generator = torch.Generator().manual_seed(seed)
    if fraction == 0 or not len(split):
        return torch.zeros(len(split), dtype=torch.bool)
    if split.units is not None and len(split.units.unique()) < len(split):
        return _choose_units(split.units, strata(split), fraction, generator)
    return _choose_samples(split, fraction, generator, same_per_class)


def _choose_samples(split: Split, fraction: float, generator: torch.Generator, same_per_class: bool) -> Tensor:
    classes = strata(split)
    counts = classes.bincount()
    shares = fraction * (counts.min().expand_as(counts) if same_per_class else counts).double()
    quotas = shares.round().long().clamp(min=1).minimum(counts - 1)
    groups = torch.zeros_like(classes) if split.groups is None else split.groups
    _, cells, cell_sizes = (groups * len(counts) + classes).unique(return_inverse=True, return_counts=True)
    # Spreading each group's samples evenly over (0, 1) makes any prefix of a class proportional.
    places = (random_ranks(cells, generator) + 0.5).double() / cell_sizes[cells]
    return _ranks(classes, places.argsort(stable=True)) < quotas[classes]


def _choose_units(units: Tensor, targets: Tensor, fraction: float, generator: torch.Generator) -> Tensor:
    ids, units = units.unique(return_inverse=True)
    units = torch.randperm(len(ids), generator=generator)[units]
    sizes = units.bincount()
    is_held = sizes.cumsum(0) - sizes / 2 <= fraction * len(units)
    is_held[0] = True
    classes = targets.unique()
    # Each class's first unit is held out, so that the class can be scored, unless it is the last unit of a class.
    ends = torch.zeros(int(classes[-1]) + 1, dtype=torch.long)
    is_held[ends.scatter_reduce(0, targets, units, "amin", include_self=False)[classes]] = True
    is_held[ends.scatter_reduce(0, targets, units, "amax", include_self=False)[classes]] = False
    return is_held[units]


def _ranks(buckets: Tensor, order: Tensor) -> Tensor:
    """Each sample's place within its bucket when the samples are taken in `order`."""
    order = order[buckets[order].argsort(stable=True)]
    counts = buckets.bincount()
    ranks = torch.empty_like(order)
    ranks[order] = torch.arange(len(order)) - (counts.cumsum(0) - counts)[buckets[order]]
    return ranks
