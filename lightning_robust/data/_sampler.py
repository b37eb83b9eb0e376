"""Drawing classes or groups equally often."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from lightning_robust._checks import one_of
from lightning_robust._distributed import rank, world_size
from lightning_robust.data._targets import WITH_CLASSES, strata
from lightning_robust.data.sources import Split

BALANCED_SAMPLINGS = ("class_balanced", "group_balanced", "group_class_balanced")


class BalancedSampler(DistributedSampler):
    """Draws a bucket uniformly and then one of its samples, with replacement. An epoch has the length of the split.

    Each rank draws its own share. Being a DistributedSampler keeps Lightning from dividing that again.
    """

    def __init__(self, split: Split, sampling: str) -> None:
        super().__init__(split, num_replicas=world_size(), rank=rank())
        buckets = strata(split)
        if split.task not in WITH_CLASSES and sampling != "group_balanced":
            raise ValueError(f"`sampling` is {sampling!r}, but {split.task} has no classes. Try 'group_balanced'.")
        if one_of("sampling", sampling, BALANCED_SAMPLINGS) != "class_balanced":
            if split.groups is None:
                raise ValueError(f"`sampling` is {sampling!r}, but the source has no groups. Try 'class_balanced'.")
            by_both = split.groups * (int(buckets.max()) + 1) + buckets
            buckets = split.groups if sampling == "group_balanced" else by_both
        self._members = buckets.argsort(stable=True).numpy()
        self._sizes = buckets.unique(return_counts=True)[1].numpy()

    def __iter__(self) -> Iterator[int]:
        # As with ordinary shuffling the seed comes from torch's stream, so it follows the run's seed and a resume.
        random = np.random.default_rng([int(torch.randint(2**62, ())), self.epoch, self.rank])
        buckets = random.integers(len(self._sizes), size=self.num_samples)
        starts = self._sizes.cumsum() - self._sizes
        yield from self._members[starts[buckets] + random.integers(self._sizes[buckets])].tolist()


def seed_worker(process_rank: int, worker: int) -> None:
    """Ranks share the seed that workers start from, and would otherwise all augment alike."""
    torch.manual_seed(int(np.random.default_rng([torch.initial_seed(), process_rank]).integers(2**62)))
