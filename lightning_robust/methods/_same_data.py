"""Whether the data at hand means to a module what its training data did, and is new to it."""

import re
import warnings
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, Literal

import numpy as np

from lightning_robust._splits import TEST, TRAIN, VAL, Fingerprints, SampleRecord, combined
from lightning_robust.checkpoint import RunRecord
from lightning_robust.evaluation import named_loaders
from lightning_robust.methods._user_datasets import loader_classes, loader_encodings, loader_fingerprints
from lightning_robust.protocols import SourceBacked, source_backed

_DIFFERENT_ENCODINGS = (
    "The two models were trained on data that was encoded differently, so one set of inputs cannot serve both. "
    "Audit each alone, or train both with the same data settings."
)
_ENCODED_AFRESH = (
    "This dataloader's table was encoded and divided afresh, and not as for the model's training, so the scores are "
    "wrong and may include training samples. Pass the DataModule itself, which takes both from the model."
)
#: The facts that describe one training set, and not the network.
TALLIES = ("class_counts", "group_counts", "group_class_counts", "num_groups", "group_names", "group_attributes")


def restore_data(records: Sequence[RunRecord], datamodule: Any, *, training: bool = False) -> None:
    """Have `datamodule` encode inputs as in training, and hold out only what none of these models has seen.

    With `training`, data that is new to them is divided as usual. Otherwise all of it is tested.
    """
    if (data := source_backed(datamodule)) is not None:
        _restore(data, [record.source_state for record in records], [record.split for record in records], training)


def restore_states(states: Sequence[Any], datamodule: Any) -> None:
    """As `restore_data`, from the states that Lightning saved for two models' DataModules. A missing one is None."""
    states = [state for state in states if state]
    if (data := source_backed(datamodule)) is not None:
        _restore(data, states, [state.get("split") for state in states], False)
    elif any(state != states[0] for state in states):
        raise ValueError(_DIFFERENT_ENCODINGS)


def held_out_notes(
    records: Sequence[RunRecord], datamodule: Any, loaders: Any, split: Literal["val", "test"]
) -> list[str]:
    """What to say of scores on `loaders`, which come from `datamodule` unless that is None."""
    is_fitted = split == "val" and any("val" in own["fitted_on"] for record in records for own in record.repairs)
    notes = ["A repair fitted this model on validation data, so scores on the same data are too high."] * is_fitted
    data = source_backed(datamodule)
    return notes + (_overlap_notes(records, loaders, split) if data is None else data.split_notes(split))


def _overlap_notes(records: Sequence[RunRecord], loaders: Any, split: Literal["val", "test"]) -> list[str]:
    trained = [own for record in records if (own := (record.source_state or {}).get("source", {}).get("encodings"))]
    served = filter(None, map(loader_encodings, named_loaders(loaders).values()))
    if any(not _agree(theirs, ours) for theirs in served for ours in trained):
        # No row would be recognised either.
        return [_ENCODED_AFRESH]
    stored = [part["samples"] for record in records for part in (record.split or {}).values() if "samples" in part]
    if not stored or (samples := _fingerprints(loaders)) is None:
        return []
    seen = map(SampleRecord.from_dict, stored)
    role, name = (VAL, "trained") if split == "val" else (TEST, "trained or validated")
    count = np.any([record.copies(samples, record.roles < role) for record in seen], axis=0).sum()
    note = (
        f"The model was {name} on {count:,} of these {len(samples):,} samples, so they are not held out and the "
        "scores are too high. Leave them out of the dataloader, and seed any `random_split` with its own generator."
    )
    return [note] if count else []


def record_loaders(earlier: Mapping[str, Any] | None, train: Any, val: Any) -> dict[str, Any] | None:
    """The split of a module that goes on to train and validate on the user's own dataloaders."""
    if (trained := _fingerprints(train)) is None:
        return None if earlier is None else dict(earlier)
    samples = Fingerprints.joined([part for part in (trained, _fingerprints(val)) if part is not None])
    roles = np.where(np.arange(len(samples)) < len(trained), TRAIN, VAL)
    record = SampleRecord.of(samples, np.zeros(len(samples)), roles, divided=len(trained))
    return combined(earlier or {}, {"source": {"samples": record.to_dict(), "from_loaders": True}})


def check_class_names(names: Sequence[str] | None, loaders: Any) -> list[str] | None:
    """Refuse a dataset whose labels stand for other classes than `names`, or than those of the first dataset.

    Returns the names that hold, if there are any.
    """
    for theirs in (found for loader in named_loaders(loaders).values() for found in loader_classes(loader)):
        if names is None and sorted(theirs) == list(range(len(theirs))):
            names = [theirs[label] for label in range(len(theirs))]
        if names is not None and (label := _first_mismatch(names, theirs)) is not None:
            raise ValueError(
                f"Label {label} means {names[label]!r} to the model and {theirs[label]!r} in this dataset. The model's "
                f"classes are {list(names[:12])}. Give the dataset a `target_transform` that maps its labels to "
                "these, or use a SourceDataModule with `test_source`, which matches classes by name. If these are "
                "two names for one class, set the dataset's `classes` to the model's."
            )
    return None if names is None else list(names)


def check_same_data(trained: Mapping[str, Any], declared: Mapping[str, Any], stage: str) -> None:
    """Refuse other classes, and warn where counts from a checkpoint are about to be used on other data."""
    differing = [name for name in trained if name in declared and trained[name] != declared[name]]
    ours, theirs = (facts.get("class_names", []) for facts in (trained, declared))
    if stage != "predict" and "class_names" in differing and not same_classes(ours, theirs):
        raise ValueError(
            f"The module was trained on the classes {trained['class_names'][:12]}, but this data has "
            f"{declared['class_names'][:12]}, so labels would not mean the same. Give the new data as `test_source` "
            "of the training DataModule, which matches classes by name, or start a new module."
        )
    if "input_shape" in differing:
        warnings.warn(
            f"The module was trained on samples of shape {tuple(trained['input_shape'])}, but this data has "
            f"{tuple(declared['input_shape'])}. Check that the DataModule has the right source and size.",
            stacklevel=1,
        )
    if stage == "fit" and (stale := [name for name in differing if name in TALLIES]):
        warnings.warn(
            f"This data has other `{stale[0]}` than the checkpoint, whose values are kept. To use this data's, "
            "pass the restored module's `.model` to a new module.",
            stacklevel=1,
        )


def check_class_order(ours: Sequence[str], theirs: Sequence[str], owner: str) -> None:
    """Refuse a class that has one label in `ours` and another in the data. Other names may be mere captions."""
    labels = {_spelling(name): label for label, name in enumerate(theirs) if name != str(label)}
    for label, name in enumerate(ours):
        if label < len(theirs) and _spelling(theirs[label]) != _spelling(name) and _spelling(name) in labels:
            raise ValueError(
                f"{name!r} is class {label} in {owner} and class {labels[_spelling(name)]} in the data, so labels "
                "would not mean the same. Put the classes in one order."
            )


def same_classes(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether each label has one name in both, apart from letter case and the like."""
    return list(map(_spelling, first)) == list(map(_spelling, second))


def _restore(data: SourceBacked, states: Sequence[Any], splits: Sequence[Any], training: bool) -> None:
    # An empty state matters too, to a source that may have one.
    fitted = {state["source_class"] for state in states if state and state["source"]}
    states = [state for state in states if state and (not fitted or state["source_class"] in fitted)]
    if any(not _agree(state["source"], states[0]["source"]) for state in states):
        raise ValueError(_DIFFERENT_ENCODINGS)
    if states:
        data.load_state_dict(states[0])
    if splits := [split for split in splits if split]:
        data.keep_split(reduce(combined, splits), training=training)


def _agree(first: Any, second: Any) -> bool:
    """Whether two states of encoders are equal, but for the categories that a private model has withheld."""
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return all(_agree(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        return all(one is None or other is None or _agree(one, other) for one, other in zip(first, second, strict=True))
    return bool(first == second)


def _first_mismatch(names: Sequence[str], theirs: Mapping[int, str]) -> int | None:
    ours = dict(enumerate(map(_spelling, names)))
    theirs = {label: _spelling(name) for label, name in theirs.items()}
    is_numbered = [all(name == str(label) for label, name in side.items()) for side in (ours, theirs)]
    if any(is_numbered) and not all(name.isdecimal() for name in (*ours.values(), *theirs.values())):
        # Classes that are called by their labels have no names to compare.
        return None
    return next((label for label in sorted(theirs) if ours.get(label, theirs[label]) != theirs[label]), None)


def _spelling(name: str) -> str:
    # torchvision calls MNIST's digits "0 - zero" and so on.
    return re.sub(r"^(\d) - [a-z]+$", r"\1", " ".join(name.replace("_", " ").casefold().split()))


def _fingerprints(loaders: Any) -> Fingerprints | None:
    found = [samples for loader in named_loaders(loaders).values() if (samples := loader_fingerprints(loader))]
    return Fingerprints.joined(found) if found else None
