"""What a user's own dataset shows of its samples and classes, without being iterated."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils import data

from lightning_robust._splits import (
    Fingerprinted,
    Fingerprints,
    file_fingerprints,
    value_fingerprints,
)
from lightning_robust.evaluation import LoaderView

_PLAIN_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler, data.SubsetRandomSampler)
# A dataset that shows nothing of its samples is recognised as the same object, for as long as it lives.
_TOKENS: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def loader_fingerprints(loader: Any) -> Fingerprints | None:
    """Of the samples that `loader` can draw. None for a stream, or a sampler that does not say which they are."""
    if isinstance(loader, Iterator) or not (view := LoaderView(loader)).is_indexed:
        return None
    sampler = loader.batch_sampler.sampler if type(loader.batch_sampler) is data.BatchSampler else None
    if type(sampler) is data.WeightedRandomSampler:
        rows = sampler.weights.nonzero()[:, 0]
    elif type(sampler) in _PLAIN_SAMPLERS or isinstance(sampler, Sequence):
        rows = torch.tensor(view.rows, dtype=torch.long)
    else:
        return None
    return _fingerprints(loader.dataset, rows) if len(rows) else None


def loader_classes(loader: Any) -> list[dict[int, str]]:
    """The name of each label, for every dataset behind `loader` that names them as torchvision's do."""
    return _classes(getattr(loader, "dataset", loader))


def loader_encodings(loader: Any) -> Any:
    """How the columns were encoded, if `loader` serves the rows of one of this library's tables."""
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    inputs = getattr(dataset, "inputs", None) if isinstance(dataset, Fingerprinted) else None
    return getattr(inputs, "encodings", None)


def _fingerprints(dataset: Any, rows: Tensor) -> Fingerprints | None:
    rows = rows % len(dataset)  # An index may count from the end.
    if isinstance(dataset, data.Subset):
        return _fingerprints(dataset.dataset, torch.as_tensor(dataset.indices, dtype=torch.long)[rows])
    if isinstance(dataset, data.ConcatDataset):
        spans = zip(dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes, strict=False)
        shares = [(part, rows[(rows >= start) & (rows < end)] - start) for part, start, end in spans]
        parts: list[Any] = [_fingerprints(part, own) for part, own in shares if len(own)]
        return None if None in parts else Fingerprints.joined(parts)
    if isinstance(dataset, Fingerprinted):
        return dataset.fingerprints(rows)
    stored = dataset.tensors[0] if isinstance(dataset, data.TensorDataset) else getattr(dataset, "data", None)
    if isinstance(stored, Tensor) and len(stored) == len(dataset):
        return value_fingerprints(lambda chosen: stored.index_select(0, chosen.to(stored.device)), rows)
    if isinstance(stored, np.ndarray) and stored.dtype.kind in "biuf" and len(stored) == len(dataset):
        return value_fingerprints(lambda chosen: stored[chosen.numpy()].astype(stored.dtype.newbyteorder("=")), rows)
    if _lists_tensors(dataset):
        return value_fingerprints(lambda chosen: torch.stack([dataset[row][0] for row in chosen.tolist()]), rows)
    if _lists_files(dataset):
        return file_fingerprints([dataset.samples[row][0] for row in rows.tolist()])
    try:
        token = _TOKENS.setdefault(dataset, secrets.randbits(62))
    except TypeError:
        return None
    keys = value_fingerprints(lambda chosen: chosen + token, rows).keys
    return Fingerprints(keys, True, np.empty((len(keys), 0), np.uint64))


def _lists_tensors(dataset: Any) -> bool:
    """Whether it is a plain list of (inputs, ...), with inputs of one shape."""
    if type(dataset) is not list or not all(isinstance(sample, tuple | list) and sample for sample in dataset):
        return False
    return all(isinstance(sample[0], Tensor) and sample[0].shape == dataset[0][0].shape for sample in dataset)


def _lists_files(dataset: Any) -> bool:
    """Whether it has `samples` of (path, label), as torchvision's folders do."""
    listed = getattr(dataset, "samples", None)
    if not isinstance(listed, list) or len(listed) != len(dataset) or not isinstance(listed[0], tuple):
        return False
    return isinstance(listed[0][0], str | os.PathLike) and os.path.isfile(listed[0][0])  # noqa: PTH113


def _classes(dataset: Any) -> list[dict[int, str]]:
    # A subclass may relabel what it serves.
    if type(dataset) is data.Subset:
        return _classes(dataset.dataset)
    if type(dataset) is data.ConcatDataset:
        return [names for part in dataset.datasets for names in _classes(part)]
    labels, names = getattr(dataset, "class_to_idx", None), getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        return []
    if not isinstance(labels, Mapping) or labels.keys() != set(names):
        labels = {name: label for label, name in enumerate(names)}
    relabel = getattr(dataset, "target_transform", None) or int
    try:
        served = {int(relabel(label)): name for name, label in labels.items()}
    except (TypeError, ValueError, LookupError, RuntimeError):
        return []
    # Classes that were merged have no name.
    return [served] if len(served) == len(labels) else []
