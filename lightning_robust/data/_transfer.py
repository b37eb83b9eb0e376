"""Making a second dataset fit a network trained on the first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust.data.sources import SourceData, Split
from lightning_robust.data.sources._split import sample_shape

_LUMA = (0.299, 0.587, 0.114)


def transfer_split(data: SourceData, trained_on: SourceData, renames: Mapping[str, str | None]) -> Split:
    """The test samples of `data`, in the classes, groups and input shape of `trained_on`."""
    if unused := sorted(renames.keys() - {*data.class_names, *(data.group_names or ())}):
        raise ValueError(
            f"`test_names` has {unused}, but the test source's classes are {data.class_names[:20]} and its groups "
            f"{data.group_names}. Use these as keys."
        )
    test = data.train if data.test is None else data.test
    if test.task != trained_on.train.task:
        raise ValueError(
            f"The test source is for {test.task} and the training source for {trained_on.train.task}. Use one task."
        )
    if test.task == "multiclass":
        targets = _match("class", test.targets, data.class_names, trained_on.class_names, renames)
        is_kept = targets >= 0
    else:
        targets = _match_columns(test, data.class_names, trained_on.class_names, renames)
        is_kept = torch.ones(len(test), dtype=torch.bool)
    groups, group_names = test.groups, trained_on.group_names or data.group_names
    if groups is not None and data.group_names is not None and group_names is not None:
        groups = _match("group", groups, data.group_names, group_names, renames)
        is_kept &= groups >= 0
    if not is_kept.any():
        raise ValueError("The test source has no samples left. Map fewer of `test_names` to null.")
    test = replace(test, targets=targets, groups=groups).select(is_kept.nonzero()[:, 0])
    have, wanted = sample_shape(test), sample_shape(trained_on.train)
    if have == wanted:
        return test
    if test.task == "segmentation":
        raise ValueError(
            f"The test source's images have shape {have}, not {wanted}. Give both the same `size` and `channels`."
        )
    if len(have) != 3 or len(wanted) != 3 or not (have[0] == wanted[0] or {have[0], wanted[0]} == {1, 3}):
        raise ValueError(
            f"The test source's samples have shape {have} and the training source's {wanted}. Only grey and RGB "
            "images are adapted; give other data the same features."
        )
    return test.transformed(partial(_adapt_images, shape=wanted))


def _match(
    kind: str, ids: Tensor, theirs: Sequence[str], ours: Sequence[str], renames: Mapping[str, str | None]
) -> Tensor:
    """`ids` renumbered from `theirs` to `ours`, with -1 for those renamed to None."""
    known = {**{_loosely(name): index for index, name in enumerate(ours)}, **{n: i for i, n in enumerate(ours)}}
    lookup, unmatched = torch.full((len(theirs),), -1), []
    for index in ids.unique().tolist():
        if (name := renames.get(theirs[index], theirs[index])) is not None:
            lookup[index] = known.get(name, known.get(_loosely(name), -1))
            if lookup[index] < 0:
                unmatched.append(theirs[index])
    if unmatched:
        raise ValueError(
            f"The test source's {kind} names {unmatched[:20]} are not among the training source's, "
            f"{list(ours[:20])}. In `test_names`, map each to a training name, or to null to leave it out."
        )
    return lookup[ids]


def _match_columns(
    test: Split, theirs: Sequence[str], ours: Sequence[str], renames: Mapping[str, str | None]
) -> Tensor:
    """The targets of `test`, with their labels or amounts in the order of `ours`."""
    places = _match("class", torch.arange(len(theirs)), theirs, ours, renames).tolist()
    if places == list(range(len(ours))):
        return test.targets
    if test.task == "segmentation" or sorted(place for place in places if place >= 0) != list(range(len(ours))):
        raise ValueError(
            f"The test source has the targets {list(theirs[:20])} and the training source {list(ours[:20])}. "
            "Give them the same `target` or `class_names`."
        )
    columns = test.targets[:, [places.index(place) for place in range(len(ours))]]
    return columns[:, 0] if test.task == "regression" and len(ours) == 1 else columns


def _loosely(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _adapt_images(images: Tensor, *, shape: tuple[int, ...]) -> Tensor:
    """Crop about the centre and scale, as image files are."""
    channels, height, width = shape
    if images.shape[1] == 3 and channels == 1:
        images = (images * images.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)
    scale = min(images.shape[2] / height, images.shape[3] / width)
    for axis, side in ((2, height), (3, width)):
        kept = max(1, round(side * scale))
        images = images.narrow(axis, (images.shape[axis] - kept) // 2, kept)
    images = F.interpolate(images, (height, width), mode="bilinear", antialias=True)
    return images.clamp(0, 1).expand(-1, channels, -1, -1).contiguous()
