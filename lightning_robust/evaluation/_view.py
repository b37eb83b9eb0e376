"""The one way to read a dataloader outside Lightning's loop."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
)

from lightning_robust._splits import Fingerprinted
from lightning_robust.batch import Batch, unpack_batch

_SHARED_OPTIONS = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")


class UntraceableRowsError(ValueError):
    """A collate function or a hook has dropped or added rows."""


class LoaderView:
    """The samples that a loader draws from, each once and in a fixed order. The loader itself is left as it is.

    A sample's *position* is its place in that order, and stays the same in every selection and shard. A loader
    without an indexed dataset is a *stream*, which is read as it comes and filtered.

    >>> data = torch.utils.data.TensorDataset(torch.zeros(5, 1), torch.arange(5))
    >>> view = LoaderView(DataLoader(data, 2, shuffle=True)).shard(0, 2)
    >>> [(batch.target.tolist(), positions.tolist()) for batch, positions in view.batches()]
    [([0, 2], [0, 2]), ([4], [4])]

    Args:
        loader: A DataLoader, or anything that yields batches each time it is iterated.
        as_stream: Read it as it comes even if it has an indexed dataset.
    """

    def __init__(self, loader: Any, *, as_stream: bool = False) -> None:
        if isinstance(loader, Iterator):
            raise ValueError(
                "The data is an iterator, which reading it here would use up. Use a DataLoader, or a DataModule "
                "with the attributes `num_classes`, `input_shape` and `class_counts`."
            )
        self.loader = loader
        is_batched = isinstance(loader, DataLoader) and loader.batch_sampler is not None
        self.is_indexed = is_batched and not as_stream and not isinstance(loader.dataset, IterableDataset)
        self._chosen: Tensor | None = None
        self._shard = 0, 1

    @classmethod
    def as_served(cls, loader: Any) -> Self:
        """The view for held-out data: a loader whose class or sampler may choose the samples is read as a stream."""
        sampler = getattr(loader, "sampler", None)
        is_plain = type(loader) is DataLoader and type(loader.batch_sampler) is BatchSampler and loader.batch_size
        is_whole = type(sampler) is RandomSampler and len(sampler) == len(loader.dataset)
        is_known = is_whole or type(sampler) in (SequentialSampler, SubsetRandomSampler, DistributedSampler, list)
        return cls(loader, as_stream=not (is_plain and is_known))

    @property
    def positions(self) -> Tensor:
        """Those of this view's samples, in the order of reading. Not known for a whole stream."""
        chosen = torch.arange(len(self._all_rows())) if self._chosen is None else self._chosen
        return chosen[self._shard[0] :: self._shard[1]]

    @property
    def batch_size(self) -> int:
        """Not for a stream."""
        return self.loader.batch_size or 64

    @property
    def rows(self) -> list[int]:
        """Where this view's samples stand in the loader's dataset."""
        rows = self._all_rows()
        return [int(rows[position]) for position in self.positions.tolist()]

    @property
    def units(self) -> Tensor | None:
        """The person or patient behind the sample at each position, if the dataset's `units` has any of them twice."""
        parts = self._parts()
        listed = [_units_of(dataset) for dataset, _, _ in parts]
        if all(units is None for units in listed):
            return None
        numbers, count = np.empty(len(self._all_rows()), np.int64), 0
        by_origin = defaultdict(list)
        for (dataset, rows, positions), units in zip(parts, listed, strict=True):
            # The ids of a source's splits mean something only among those that share its inputs.
            origin = id(dataset.inputs) if isinstance(dataset, Fingerprinted) and hasattr(dataset, "inputs") else 0
            by_origin[None if units is None else origin].append(
                (positions if units is None else units[rows], positions)
            )
        for shares in by_origin.values():
            ids, positions = map(np.concatenate, zip(*shares, strict=True))
            found, own = np.unique(ids, return_inverse=True)
            numbers[positions], count = count + own, count + len(found)
        return torch.from_numpy(numbers) if count < len(numbers) else None

    @property
    def names(self) -> list[str]:
        """What to call the sample at each position: the dataset's `sample_names()`, else its row. Not for a stream."""
        parts, named = self._parts(), {}
        for dataset, rows, positions in parts:
            names = dataset.sample_names() if hasattr(dataset, "sample_names") else None
            # Rows of several datasets would share their numbers.
            for row, position in zip(rows.tolist(), positions.tolist(), strict=True):
                named[position] = str(row if len(parts) == 1 else position) if names is None else names[row]
        return [named[position] for position in range(len(named))]

    def samples(self, purpose: str) -> Dataset:
        """This view as a dataset. `purpose` names what needs one, for the error that a stream raises."""
        if not self.is_indexed:
            raise ValueError(f"{purpose} needs one DataLoader that batches a dataset with a length. Provide one.")
        is_whole = self._chosen is None and self._shard[1] == 1 and self._all_rows() == range(len(self.loader.dataset))
        return self.loader.dataset if is_whole else Subset(self.loader.dataset, self.rows)

    def select(self, positions: Tensor | Sequence[int]) -> Self:
        """The view of `positions` alone. A stream keeps its own order."""
        view = copy.copy(self)
        view._chosen = torch.as_tensor(positions, dtype=torch.long)
        return view

    def shuffled(self, seed: int) -> Self:
        """The same samples in a seeded order. A stream keeps its own."""
        if not self.is_indexed:
            return self
        positions = self.shard(0, 1).positions
        return self.select(positions[torch.randperm(len(positions), generator=torch.Generator().manual_seed(seed))])

    def shard(self, rank: int, world_size: int) -> Self:
        """One rank's share. Shares are not padded, so they may differ by a sample, and none is read twice."""
        view = copy.copy(self)
        view._shard = rank, world_size
        return view

    def dataloader(self, batch_size: int | None = None, **options: Any) -> Any:
        """A loader of this view's raw batches, with any DataLoader `options`. For a stream, the whole stream."""
        if not self.is_indexed:
            return self.loader
        options = {name: getattr(self.loader, name) for name in _SHARED_OPTIONS} | options
        return DataLoader(self.samples("A view"), batch_size or self.batch_size, **options)

    def collate(self, positions: Tensor | Sequence[int]) -> Any:
        """The raw batch of `positions`, read in this process."""
        rows, dataset = self.shard(0, 1).select(positions).rows, self.loader.dataset
        fetch = getattr(dataset, "__getitems__", None)
        return self.loader.collate_fn(fetch(rows) if fetch else [dataset[row] for row in rows])

    def batches(
        self, prepare: Callable[[Any], Batch] = unpack_batch, *, batch_size: int | None = None
    ) -> Iterator[tuple[Batch, Tensor]]:
        """Each raw batch as `prepare` unpacks it, with the positions of its samples."""
        if not self.is_indexed:
            yield from self._filtered(map(prepare, self.loader))
            return
        loader = self.dataloader(batch_size)
        for raw, positions in zip(loader, self.positions.split(loader.batch_size), strict=False):
            batch = prepare(raw)
            if len(batch.target) != len(positions):
                raise UntraceableRowsError(
                    f"{len(positions)} samples became a batch of {len(batch.target)}, so its rows cannot be traced "
                    "to them. Let the collate function and the data hooks keep one row per sample."
                )
            yield batch, positions

    def _filtered(self, batches: Iterator[Batch]) -> Iterator[tuple[Batch, Tensor]]:
        (rank, world_size), start = self._shard, 0
        wanted = None if self._chosen is None else self.positions
        for batch in batches:
            positions = torch.arange(start, start := start + len(batch.target))
            keep = positions % world_size == rank if wanted is None else torch.isin(positions, wanted)
            if keep.any():
                yield (batch, positions) if keep.all() else (batch.select(keep), positions[keep])
            if wanted is not None and not (wanted >= start).any():
                return

    def _parts(self) -> list[tuple[Any, np.ndarray, np.ndarray]]:
        if not self.is_indexed:
            return []
        rows = np.asarray(self._all_rows(), np.int64)
        return list(_leaves(self.loader.dataset, rows, np.arange(len(rows))))

    def _all_rows(self) -> Sequence[int]:
        # A sampler that lists rows may be what keeps validation samples out of training.
        sampler = getattr(self.loader.batch_sampler, "sampler", self.loader.sampler)
        listed = sampler if isinstance(sampler, Sequence) else getattr(sampler, "indices", None)
        if listed is None:
            return range(len(self.loader.dataset))
        return listed if isinstance(listed, Sequence) else listed.tolist()


def named_loaders(loaders: Any) -> Mapping[Any, Any]:
    """What a ``*_dataloader`` method returned, by name or by index, whether that is one loader or several."""
    if isinstance(loaders, Mapping):
        return loaders
    several = isinstance(loaders, Sequence) and all(hasattr(loader, "dataset") for loader in loaders)
    return dict(enumerate(loaders if several and loaders else [loaders]))


def _leaves(dataset: Any, rows: np.ndarray, positions: np.ndarray) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """The datasets under any Subset and ConcatDataset, each with its own rows and the `positions` of those."""
    if isinstance(dataset, Subset):
        yield from _leaves(dataset.dataset, np.asarray(dataset.indices, np.int64)[rows], positions)
    elif isinstance(dataset, ConcatDataset) and not hasattr(dataset, "units") and not hasattr(dataset, "sample_names"):
        rows, ends = rows % max(1, len(dataset)), dataset.cumulative_sizes
        for part, start, end in zip(dataset.datasets, [0, *ends], ends, strict=False):
            inside = (start <= rows) & (rows < end)
            yield from _leaves(part, rows[inside] - start, positions[inside])
    else:
        yield dataset, rows, positions


def _units_of(dataset: Any) -> np.ndarray | None:
    units: Any = getattr(dataset, "units", None)
    if isinstance(units, list | tuple) and all(map(np.isscalar, units)):
        units = np.array(units)
    return np.asarray(units) if getattr(units, "ndim", 0) == 1 and len(units) == len(dataset) else None
