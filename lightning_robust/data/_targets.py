"""What hold-out, sampling and the declared facts need to know of any task's targets."""

import numpy as np
import torch
from torch import Tensor

from lightning_robust._splits import value_fingerprints
from lightning_robust.data.sources import Split
from lightning_robust.data.sources._masks import MaskFiles, pixel_counts

#: The tasks whose samples can be counted by class.
WITH_CLASSES = ("multiclass", "multilabel", "segmentation")

_MOST_BINS, _SAMPLES_PER_BIN = 10, 50


def class_counts(split: Split, num_classes: int) -> Tensor:
    """``(K,)``: samples per class, positives per label, or pixels per class."""
    if split.task == "multiclass":
        return split.targets.bincount(minlength=num_classes)
    counts = _counts_per_sample(split).sum(0)
    return torch.cat([counts, counts.new_zeros(max(0, num_classes - len(counts)))])


def strata(split: Split) -> Tensor:
    """An id ``(N,)`` to stratify by: the class, the rarest label that a sample has, or a bin of its first target."""
    if split.task == "multiclass":
        return split.targets
    if split.task == "regression" and len(split):
        values = split.targets.reshape(len(split), -1)[:, 0].contiguous()
        bins = max(1, min(_MOST_BINS, len(values) // _SAMPLES_PER_BIN))
        return torch.bucketize(values, values.sort().values[torch.arange(1, bins) * len(values) // bins])
    if split.task in WITH_CLASSES and len(split):
        has = _counts_per_sample(split) > 0
        # A last column that every sample has takes those without any label.
        has = torch.cat([has, has.new_ones(len(has), 1)], 1)
        order = has.sum(0).argsort(stable=True)
        return order[has[:, order].byte().argmax(1)]
    return torch.zeros(len(split), dtype=torch.long)


def label_codes(split: Split) -> np.ndarray:
    """A whole number per sample that depends on its own target alone, for the checkpoint's record of the split."""
    if split.task not in ("multilabel", "regression", "segmentation"):
        return split.targets.numpy()
    values = _counts_per_sample(split) if split.task == "segmentation" else split.targets
    return (value_fingerprints(values.__getitem__, torch.arange(len(split))).keys % 256).astype(np.int64)


def _counts_per_sample(split: Split) -> Tensor:
    if split.task == "multilabel":
        return split.targets.long()
    if isinstance(split.targets, MaskFiles):
        return split.targets.counts
    width = int(split.targets.max()) + 1 if len(split) else 0
    return torch.from_numpy(np.array([pixel_counts(mask.numpy(), width) for mask in split.targets], np.int64)).view(
        len(split), width
    )
