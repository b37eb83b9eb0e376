"""Refusing at set-up what a source should not have returned."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_robust._checks import indices_in_range
from lightning_robust.data._targets import WITH_CLASSES, class_counts
from lightning_robust.data.sources import Source, SourceData, Split


def check_source(option: str, source: Any) -> Source:
    if not isinstance(source, Source):
        raise TypeError(
            f"`{option}` is {source!r:.80}, not a Source. Pass one from lightning_robust.data.sources, such as "
            "ImageFolder(root). A Dataset of your own goes into a DataLoader, and that straight to the Trainer."
        )
    return source


def checked_data(source: Source, *, for_training: bool = True) -> SourceData:
    """Load `source`, with a name for every group."""
    data, name = source.load(), type(source).__name__
    splits = [split for split in (data.train, data.val, data.test) if split is not None and len(split)]
    if not splits:
        raise ValueError(f"{name} has no samples. Check its files.")
    groups = [split.groups for split in splits if split.groups is not None]
    if groups and data.group_names is None:
        data = replace(data, group_names=[str(index) for index in range(max(int(ids.max()) for ids in groups) + 1)])
    for split in splits:
        _check_targets(name, split, splits[0].task, len(data.class_names))
    for ids in groups:
        indices_in_range("group", ids, len(data.group_names or ()))
    if for_training and data.train.task == "multiclass":
        if len(data.class_names) < 2:
            raise ValueError(f"{name} has only the classes {data.class_names}. A classifier needs at least two.")
        require_every_class(data.train, data.class_names)
    return data


def require_every_class(train: Split, class_names: Sequence[str]) -> None:
    if train.task not in WITH_CLASSES:
        return
    counts = class_counts(train, len(class_names))
    if empty := [class_names[index] for index in (counts == 0).nonzero()[:, 0].tolist()]:
        cause = f"{len(empty):,} of {len(class_names):,} classes have no training samples: {empty[:12]}."
        if train.task == "multiclass":
            raise ValueError(f"{cause} Add samples for them, or remove them from the dataset.")
        warnings.warn(f"{cause} The model cannot learn them.", stacklevel=2)


def _check_targets(source: str, split: Split, task: str, num_classes: int) -> None:
    if split.task != task:
        raise ValueError(f"{source} has splits for both {task} and {split.task}. Give each the same `task`.")
    if task == "multiclass":
        indices_in_range("label", split.targets, num_classes)
    elif task in ("multilabel", "regression", "segmentation"):
        width = len(class_counts(split, num_classes)) if task == "segmentation" else split.targets[0].numel()
        if width != num_classes:
            raise ValueError(f"{source} has {num_classes} `class_names`, but its targets need {width}. Name each.")
