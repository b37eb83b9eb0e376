"""The targets and groups of a view's samples, without reading their inputs where that can be helped."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from lightning_robust.batch import Batch
from lightning_robust.evaluation._tally import Tally
from lightning_robust.evaluation._view import LoaderView

#: Targets, and groups if there are any.
Labels = tuple[Tensor, Tensor | None]
Unpack = Callable[[Any], Batch]
_SPOT_CHECKS = 32


def read_labels(view: LoaderView, prepare: Unpack, batch_size: int | None = None) -> Labels:
    """In one pass over the samples."""
    tally = Tally()
    for _, target, group in map(prepare, view.dataloader(batch_size)):
        tally.add({"target": target, **({} if group is None else {"group": group})})
    if not (columns := tally.columns()):
        raise ValueError("The dataloader is empty. Give it at least one sample.")
    return columns["target"], columns.get("group")


def stored_labels(
    view: LoaderView, unpack: Unpack, *, with_groups: bool = True, prepare: Unpack | None = None
) -> Labels | None:
    """Those that the dataset keeps, if they are what its batches hold after `prepare`, which is `unpack` by default."""
    stored = _kept_by(view.samples("Reading labels"), unpack) if view.is_indexed else None
    if stored is None or not len(stored[0]):
        return stored
    target, groups = stored
    # One sample of each label, since a dataset or a hook may merge or renumber classes.
    rows = list({label: row for row, label in enumerate(target.tolist())}.values()) if target.ndim == 1 else [0]
    # In the loader's own batches: images may differ in size, and a collate function that mixes samples needs two.
    rows, size = rows[:_SPOT_CHECKS], min(view.loader.batch_size or 2, _SPOT_CHECKS)
    for start in range(0, len(rows), size):
        some = rows[start : start + size]
        some = some * 2 if len(some) == 1 < size else some
        served = (prepare or unpack)(view.collate(some))
        is_comparable = served.target.ndim == target.ndim == 1
        if len(served.target) != len(some) or (is_comparable and not _same(served.target, target[some])):
            return None
        if served.group is not None and (with_groups if groups is None else not _same(served.group, groups[some])):
            return None
    return stored


def _same(served: Tensor, stored: Tensor) -> bool:
    return torch.equal(served.cpu(), stored.cpu())


def _kept_by(dataset: Any, unpack: Unpack) -> Labels | None:
    if isinstance(dataset, Subset):
        if (whole := _kept_by(dataset.dataset, unpack)) is None:
            return None
        rows = torch.as_tensor(dataset.indices, dtype=torch.long)
        return whole[0][rows], None if whole[1] is None else whole[1][rows]
    if getattr(dataset, "task", None) in ("multilabel", "regression", "segmentation"):
        targets = getattr(dataset, "targets", None)
        return (targets, getattr(dataset, "groups", None)) if isinstance(targets, Tensor) else None
    try:
        if type(dataset) is TensorDataset:
            return unpack(dataset.tensors)[1:]
        target = getattr(dataset, "targets", getattr(dataset, "labels", None))
        if target is None or getattr(dataset, "target_transform", None) is not None:
            return None
        target, groups = torch.as_tensor(target), getattr(dataset, "groups", None)
        groups = None if groups is None else torch.as_tensor(groups).long()
    except (TypeError, ValueError, RuntimeError):
        return None
    fits = target.shape == (len(dataset),) and (groups is None or groups.shape == target.shape)
    return (target.long(), groups) if fits else None
