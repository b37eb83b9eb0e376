"""The records behind an ordinary DataLoader, or the reason why it has none that can be kept apart."""

import copy
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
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
    TensorDataset,
    default_collate,
)

from lightning_robust.privacy._ledger import Caveat
from lightning_robust.privacy._padding import mask_in, padded_to
from lightning_robust.privacy._randomness import Randomness

_CPU = torch.device("cpu")
_OWN_DATA = "lightning_robust.data."
_REMEDY = "Private training draws its own batches: pass one DataLoader(dataset, batch_size) over an indexed dataset."


class Draw(NamedTuple):
    """Which part of a step a batch is, and how many rows it holds. The size is as secret as the draw."""

    part: int
    size: int


@runtime_checkable
class _Described(Protocol):
    """A dataset that says where its samples come from, as `data.sources.Split` does."""

    inputs: Any
    rows: Tensor | None
    units: Tensor | None
    names: Sequence[str] | None


class Records(Dataset):
    """The records behind a DataLoader, read so that none can affect another.

    Attributes:
        rows: Each record's index in `dataset`, which is what lies under any `Subset`.
        views: How often a drawn record is read, each time with its own augmentation. Its rows stand together.
    """

    def __init__(self, loader: Any, views: int = 1) -> None:
        _refuse_loader(loader)
        self.dataset, self.rows = _under_subsets(loader.dataset, _sampled_rows(loader))
        self.collate, self.views = loader.collate_fn, views
        if len(self.rows) == 0:
            raise ValueError("The dataloader is empty. Give it at least one sample.")
        if _has_repeats(self.dataset, self.rows):
            raise ValueError(
                "The training data lists a record twice, as it is or as a changed copy, which doubles its influence. "
                "Drop the repeats; to train under a shift, apply it as an augmentation."
            )
        self._stacks = self.collate is default_collate or _is_own(self.collate)
        self._reads_batches = self._stacks and _is_own(type(self.dataset)) and hasattr(self.dataset, "__getitems__")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, request: tuple[int, list[int], Randomness]) -> tuple[Draw, Any]:
        part, indices, randomness = request
        # With a known seed, one more record would visibly shift the augmentation of all that follow it.
        randomness.seed_everything(_CPU)
        indices = [index for index in indices for _ in range(self.views)]
        return Draw(part, len(indices)), self.read(indices)

    @property
    def is_plain(self) -> bool:
        """Whether no code of the user's sees more than one record at a time."""
        return self._stacks and not (self._reads_batches and getattr(self.dataset, "transform", None))

    def known_repeats(self) -> dict[Caveat, int]:
        """The most records that share a file name, and a unit, as far as the source knows. Absent if none do."""
        files: Counter[tuple[int, Any]] = Counter()
        units: Counter[tuple[int, Any]] = Counter()
        for dataset, rows in _leaves(self.dataset, self.rows):
            if isinstance(dataset, _Described):
                origin, stored = _storage(dataset, rows)
                if (names := dataset.names) is not None:
                    files.update((origin, os.path.normpath(str(names[row]))) for row in stored.tolist())
                if dataset.units is not None:
                    units.update((origin, unit) for unit in dataset.units[rows].tolist())
        most_files, most_units = (max(counts.values(), default=1) for counts in (files, units))
        # A source that is given no units takes each file for one.
        found = {
            Caveat.REPEATED_FILES: most_files,
            Caveat.REPEATED_UNITS: 1 if most_units == most_files else most_units,
        }
        return {caveat: most for caveat, most in found.items() if most > 1}

    def read(self, indices: Sequence[int]) -> Any:
        """A batch in the loader's own format, which has no rows if there are no `indices`."""
        if not indices:
            return _map_rows(_without_rows, self.read([0]))
        rows = self.rows[list(indices)]
        if self._reads_batches:
            return self.collate(self.dataset.__getitems__(rows.tolist()))
        if type(self.dataset) is TensorDataset and self.collate is default_collate:
            return [column[rows] for column in self.dataset.tensors]
        return self._collate_apart(self.samples(indices))

    def samples(self, indices: Sequence[int]) -> list[Any]:
        return [self.dataset[row] for row in self.rows[list(indices)].tolist()]

    def collated(self, indices: Sequence[int], samples: Sequence[Any], *, as_given: bool) -> Any:
        """A batch of these records, whose `samples` were read before: as the user's loader makes it, or as a draw."""
        if self._reads_batches:
            return self.read(indices)
        return (self.collate if as_given else self._collate_apart)(copy.deepcopy(list(samples)))

    def _collate_apart(self, samples: list[Any]) -> Any:
        if self._stacks:
            return self.collate(samples)
        batches = [self.collate([sample]) for sample in samples]
        masks = [mask for mask in map(mask_in, batches) if mask is not None]
        if len(widths := {mask.shape[-1] for mask in masks}) > 1:
            batches = [padded_to(batch, mask, max(widths)) for batch, mask in zip(batches, masks, strict=True)]
        return _map_rows(_join, *batches)


def _refuse_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        raise ValueError(f"The training data is a {type(loader).__name__}, which cannot be Poisson-sampled. {_REMEDY}")
    if isinstance(loader.dataset, IterableDataset) or not hasattr(loader.dataset, "__len__"):
        raise ValueError(f"An iterable dataset, or one without a length, cannot be Poisson-sampled. {_REMEDY}")
    if type(loader.batch_sampler) is not BatchSampler:
        raise ValueError(f"A DataLoader that does not batch by `batch_size` cannot be Poisson-sampled. {_REMEDY}")
    if getattr(loader.collate_fn, "couples_records", False):
        raise ValueError("Mixing couples records, so clipping cannot bound a record's influence. Leave out `mixing`.")


def _sampled_rows(loader: Any) -> Tensor:
    sampler, size = loader.batch_sampler.sampler, len(loader.dataset)
    if type(sampler) in (SubsetRandomSampler, list, range):
        return torch.as_tensor(getattr(sampler, "indices", sampler), dtype=torch.long) % max(1, size)
    if type(sampler) is DistributedSampler:
        covers_all = len(sampler.dataset) == size  # type: ignore[arg-type]
    else:
        is_plain = type(sampler) in (SequentialSampler, RandomSampler) and not getattr(sampler, "replacement", False)
        covers_all = is_plain and len(sampler) == len(sampler.data_source) == size
    if not covers_all:
        raise ValueError(
            f"The {type(sampler).__name__} decides how often records come, and Poisson sampling would ignore it. "
            f"{_REMEDY} Use a Subset to train on some of the records."
        )
    return torch.arange(size)


def _under_subsets(dataset: Any, rows: Tensor) -> tuple[Any, Tensor]:
    while type(dataset) is Subset:
        dataset, rows = _under_subset(dataset, rows)
    return dataset, rows


def _under_subset(subset: Any, rows: Tensor) -> tuple[Any, Tensor]:
    return subset.dataset, torch.as_tensor(subset.indices)[rows].long() % max(1, len(subset.dataset))


def _leaves(dataset: Any, rows: Tensor) -> Iterator[tuple[Any, Tensor]]:
    """The datasets under any `Subset` and `ConcatDataset`, each with its share of the `rows`."""
    if isinstance(dataset, Subset) and len(dataset) == len(dataset.indices):
        yield from _leaves(*_under_subset(dataset, rows))
    elif isinstance(dataset, ConcatDataset):
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            start = end - len(part)  # type: ignore[arg-type]
            yield from _leaves(part, rows[(start <= rows) & (rows < end)] - start)
    else:
        yield dataset, rows


def _storage(dataset: Any, rows: Tensor) -> tuple[int, Tensor]:
    """What holds these samples, and where. Selections and transforms of a split share its inputs."""
    if not isinstance(dataset, _Described):
        return id(dataset), rows
    return id(dataset.inputs), rows if dataset.rows is None else dataset.rows[rows]


def _has_repeats(dataset: Any, rows: Tensor) -> bool:
    """Whether two of the `rows` lead to one stored sample."""
    found = defaultdict(list)
    for leaf, own in _leaves(dataset, rows):
        if getattr(getattr(leaf, "inputs", None), "repeats_records", False):
            return True
        origin, stored = _storage(leaf, own)
        found[origin].append(stored)
    return any(len(rows.unique()) < len(rows) for rows in map(torch.cat, found.values()))


def _is_own(code: Any) -> bool:
    return hasattr(code, "__name__") and getattr(code, "__module__", "").startswith(_OWN_DATA)


def _is_column(value: Any) -> bool:
    """Whether `value` is a list with a plain item per record, such as file names."""
    return isinstance(value, list | tuple) and not _holds_tensors(value)


def _holds_tensors(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))


def _map_rows(function: Callable[..., Any], *batches: Any) -> Any:
    """Apply `function` to each tensor and column of batches that are alike, also inside a UserDict or a dataclass."""

    def visit(*parts: Any) -> Any:
        if isinstance(parts[0], Tensor) or _is_column(parts[0]):
            return function(*parts)
        if not _holds_tensors(getattr(parts[0], "__dict__", None)):
            return parts[0]
        batch = copy.copy(parts[0])
        vars(batch).update(_map_rows(function, *map(vars, parts)))
        return batch

    return tree_map(visit, *batches, is_leaf=_is_column)


def _join(*parts: Any) -> Any:
    if not isinstance(parts[0], Tensor):
        return [item for part in parts for item in part]
    if parts[0].ndim == 0 or len({part.shape for part in parts}) > 1:
        raise ValueError(
            "`collate_fn` must give each tensor one row per record, of a shape that is the same for all records: "
            "padding to a batch's longest would couple them. Pad every record to one fixed size, or return "
            "the inputs as a dict whose `attention_mask` marks the padding."
        )
    return torch.cat(parts)


def _without_rows(rows: Any) -> Any:
    return rows[:0].clone() if isinstance(rows, Tensor) else rows[:0]
