"""Per-sample outcomes of an evaluation loop, without the samples that a DistributedSampler repeats."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, SequentialSampler

from lightning_robust._distributed import gather_objects
from lightning_robust.evaluation import Tally, named_loaders
from lightning_robust.evaluation._tally import merge
from lightning_robust.tasks._base import Columns


class Records:
    """Collects a few numbers per sample and per dataloader, and joins them over ranks at the end.

    Nothing needs to be sized in advance, and ranks may see different classes, groups or numbers of batches.
    """

    def __init__(self) -> None:
        self._seen: dict[int, int] = defaultdict(int)
        self._tallies: dict[int, Tally] = defaultdict(Tally)

    def positions(self, loaders: Any, loader_index: int, size: int) -> Tensor:
        """Where the next `size` samples stand in the whole dataloader, over all ranks.

        Padding always comes last and is left out, so keep the first ``len(result)`` samples of the batch.
        """
        start = self._seen[loader_index]
        self._seen[loader_index] += size
        local = torch.arange(start, start + size)
        sampler = _distributed_sampler(list(named_loaders(loaders).values())[loader_index])
        if sampler is None:
            return local
        positions = local * sampler.num_replicas + sampler.rank
        return positions[positions < len(sampler.dataset)]

    def add(self, loader_index: int, columns: Mapping[str, Tensor]) -> None:
        """Keep `columns`, whose first axis runs over the samples of one batch."""
        self._tallies[loader_index].add(columns)

    def gather(self) -> dict[int, Columns]:
        """Every rank's columns on the CPU, by dataloader. All ranks must call this."""
        ranks = gather_objects({index: tally.columns() for index, tally in self._tallies.items()})
        indices = sorted({index for own in ranks for index in own})
        return {index: merge(own[index] for own in ranks if index in own) for index in indices}


def log_key(stage: str, metric: str, loaders: Any, loader_index: int) -> str:
    """``val/accuracy`` for the first dataloader, ``val/shifted_accuracy`` for a further one with a name."""
    if loader_index == 0:
        return f"{stage}/{metric}"
    name = list(named_loaders(loaders))[loader_index]
    return f"{stage}/{name}_{metric}" if isinstance(name, str) else f"{stage}/{metric}/dataloader_idx_{name}"


def is_in_order(loader: Any) -> bool:
    """Whether a sample's position in the loop is its row in the dataset."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return type(sampler) is SequentialSampler or (type(sampler) is DistributedSampler and not sampler.shuffle)


def _distributed_sampler(loader: Any) -> Any:
    batch_sampler = getattr(loader, "batch_sampler", None)
    candidates = (getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None))
    return next((sampler for sampler in candidates if isinstance(sampler, DistributedSampler)), None)
