"""Who is in the data: the names of classes and groups, and how often training saw each class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lightning_robust._checks import indices_in_range
from lightning_robust.facts import DataFacts
from lightning_robust.methods._discovery import declared_facts
from lightning_robust.methods._same_data import check_class_names, check_class_order, same_classes
from lightning_robust.metrics._long_tail import shot_masks
from lightning_robust.tasks import Multiclass
from lightning_robust.workflows._subject import Subject
from lightning_robust.workflows.audit._held_out import HeldOut
from lightning_robust.workflows.audit._scorecards import built_in_scorecard

# Below this ratio of the largest class to the smallest, "head" and "tail" would only name noise.
LEAST_IMBALANCE = 1.5
MOST_GROUPS = 1_000
MOST_CELLS = 5_000_000


@dataclass(frozen=True)
class Population:
    """`why_no_counts` is the sentence that stands in for missing `class_counts`."""

    class_names: list[str]
    group_names: list[str] = field(default_factory=list)
    class_counts: np.ndarray | None = None
    why_no_counts: str = ""
    group_attributes: Mapping[str, list[str]] = field(default_factory=dict)
    #: How many groups the data or the training is known to have, if they have no names.
    least_groups: int = 0
    #: Training samples by group and class, where they are known and public.
    cell_counts: np.ndarray | None = None
    #: The groups of the training data that the audited data does not even name.
    lost_groups: Sequence[str] = ()

    def with_groups(self, groups: np.ndarray | None) -> "Population":
        """With the groups that the samples turned out to have, which are numbered if they have no names."""
        if groups is None:
            return replace(self, group_names=[], group_attributes={})
        size = len(self.group_names) or max(self.least_groups, int(groups.max()) + 1)
        if size > MOST_GROUPS or size * len(self.class_names) > MOST_CELLS:
            raise ValueError(
                f"The batches' third item runs to {size:,} groups, and an audit takes at most {MOST_GROUPS:,} groups "
                f"and {MOST_CELLS:,} pairs of group and class. Merge groups; or, if that item is a sample's index, "
                "leave it out."
            )
        indices_in_range("group", torch.from_numpy(groups), size)
        return replace(self, group_names=self.group_names or [str(index) for index in range(size)])

    @cached_property
    def ends(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The commonest third of the classes and the rarest third, if training was imbalanced."""
        counts = self.class_counts
        if counts is None or counts.max() < LEAST_IMBALANCE * counts.min():
            return None
        head, _, tail = shot_masks(counts.tolist(), by="rank").values()
        return head.numpy(), tail.numpy()

    @cached_property
    def attributes(self) -> dict[str, list[int]]:
        """The groups that share each value, where groups are intersections: declared, or named ``young & north``."""
        declared = [list(values) for values in zip(*self.group_attributes.values(), strict=True)]
        parts = declared or [name.split(" & ") for name in self.group_names]
        if len({len(values) for values in parts}) != 1 or len(parts[0]) < 2:
            return {}
        members: dict[str, list[int]] = {}
        for position, column in enumerate(zip(*parts, strict=True)):
            elsewhere = {value for values in parts for value in values[:position] + values[position + 1 :]}
            for group, value in enumerate(column):
                members.setdefault(f"{value} (attribute {position + 1})" if value in elsewhere else value, []).append(
                    group
                )
        return members

    @property
    def why_no_ends(self) -> str | None:
        if self.ends is not None:
            return None
        return self.why_no_counts or "The training classes are about equal in size, so there is no head or tail."


def read_population(subjects: Sequence[Subject], data: HeldOut, given: Mapping[str, Any]) -> Population:
    """What the caller has `given` wins; names then come from the data, and counts from the model."""
    is_private = any(subject.is_private for subject in subjects)
    declared = DataFacts(declared_facts(data.datamodule, private=is_private)).known()
    given = DataFacts(given).known()
    if (first := next(data.batches(), None)) is None:
        raise ValueError("There are no samples to audit. Hold some out, or choose the other `split`.")
    inputs, task = first[0].select(slice(2)).inputs, subjects[0].task
    trained_groups = () if "group_names" in given else subjects[0].facts.get("group_names", ())
    numbered = max((record.numbered_groups for record in subjects[0].records), default=0)
    groups = {
        "group_names": given.get("group_names") or declared.get("group_names", []),
        "group_attributes": {} if "group_names" in given else declared.get("group_attributes", {}),
        "least_groups": declared.get("num_groups") or subjects[0].facts.get("num_groups", numbered),
        "lost_groups": _lost_groups(trained_groups, declared.get("group_names", ())),
    }
    if not isinstance(task, Multiclass) and not getattr(built_in_scorecard(task), "by_class", ()):
        return Population([], **groups)
    num_classes, *others = (_count_logits(subject, inputs) for subject in subjects)
    sizes = {"The baseline": others[0] if others else None, "The data": declared.get("num_classes")}
    sizes |= {f"`{name}`": len(given[name]) for name in ("class_names", "class_counts") if name in given}
    for owner, size in sizes.items():
        if size not in (None, num_classes):
            raise ValueError(
                f"{owner} has {size:,} classes, but the model returns {num_classes:,} logits. Audit a model on the "
                "classes that it was trained for. Data that lacks some can be the `test_source` of the training "
                "DataModule, which matches classes by name."
            )
    trained = subjects[0].facts
    known = (facts.get("class_names") for facts in (declared, *(subject.facts for subject in subjects)))
    names = check_class_names(next(filter(None, known), None), data.view.loader)
    names = names if names and len(names) == num_classes else None
    for subject in subjects:
        if names and not same_classes(subject.facts.get("class_names", names), names):
            raise ValueError(
                f"{subject.title} was trained on the classes {subject.facts['class_names'][:12]}, but is audited on "
                f"{names[:12]}, so labels would not mean the same. Use data with the same classes in the same order."
            )
        check_class_order(subject.configured_classes, names or given.get("class_names", ()), "the model's config")
    check_class_order(given.get("class_names", ()), names or (), "`class_names`")
    counts = given.get("class_counts")
    if counts is not None and not all(isinstance(count, int) and count >= 0 for count in counts):
        raise ValueError("`class_counts` must be whole numbers of at least 0, one per class.")
    why_no_counts = "Training counts are unknown, so there is no head or tail. Pass `class_counts`."
    if is_private:
        why_no_counts = "Training counts are private, so they were not read and there is no head or tail."
    elif counts is None:
        counts = trained.get("class_counts") or declared.get("class_counts")
        counts = counts or (data.training_counts(num_classes) if isinstance(task, Multiclass) else None)
    cells = declared.get("group_class_counts") or trained.get("group_class_counts")
    return Population(
        given.get("class_names") or names or [str(index) for index in range(num_classes)],
        class_counts=None if counts is None else np.array(counts),
        why_no_counts=why_no_counts if counts is None else "",
        cell_counts=None if is_private or cells is None else np.array(cells),
        **groups,
    )


def _lost_groups(trained: Sequence[str], audited: Sequence[str]) -> list[str]:
    """Empty if the data is grouped in another way, which shows in its having mostly other names."""
    # A table puts the column before its values only where some value says little by itself.
    lost = [name for name in trained if name not in audited and name.partition(" = ")[2] not in audited]
    return lost if len(trained) - len(lost) > len(audited) / 2 else []


@torch.no_grad()
def _count_logits(subject: Subject, inputs: Any) -> int:
    try:
        return subject(inputs).shape[1]
    except NotImplementedError as error:
        raise ValueError(
            f"{subject.title} cannot be called: {error}. Give it a `forward` that returns logits."
        ) from error
    except RuntimeError as error:
        if not isinstance(inputs, torch.Tensor):
            raise
        trained = subject.facts.get("input_shape")
        raise ValueError(
            f"{subject.title} fails on samples of shape {list(inputs.shape[1:])}: {error}. Audit it on data like that "
            f"of its training{f', whose samples have shape {trained}' if trained else ''}."
        ) from error
