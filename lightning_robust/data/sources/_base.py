"""What a DataModule needs from a dataset."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_robust.data.sources._split import Split


@dataclass(frozen=True, kw_only=True)
class SourceData:
    """A dataset's splits, as its publisher defines them. The DataModule holds out any that is None.

    Attributes:
        class_names: Of the classes, the labels or the regression targets. Empty for a task that has none.
        group_attributes: Where groups are intersections, each attribute's value in every group, such as
            ``{"sex": ["f", "f", "m", "m"], "site": ["A", "B", "A", "B"]}``.
        unit_names: What each id in the splits' `units` stands for, by which a person is recognised in other data.
    """

    train: Split
    val: Split | None = None
    test: Split | None = None
    class_names: list[str]
    group_names: list[str] | None = None
    group_attributes: dict[str, list[str]] | None = None
    unit_names: list[str] | None = None


class Source(ABC):
    """Reads one dataset. Its constructor touches no files.

    A subclass can set `mirror_keeps_label` to False if augmentation must not flip its images, `is_benchmark` to True
    if its sets must be used whole, copies included, and `modality` to ``text``, or to ``audio`` with a `sample_rate`.
    """

    #: Whether a mirrored image keeps its label, which decides if the standard augmentation flips.
    mirror_keeps_label: bool = True
    #: Whether scores on it are compared with published ones, so that its sets are used whole, duplicates included.
    is_benchmark: bool = False
    #: ``text`` or ``audio``, where the inputs are that. Images and tables are told by their shape.
    modality: str | None = None
    #: Of audio, in Hz.
    sample_rate: int | None = None

    def download(self) -> None:  # noqa: B027
        """Fetch missing files where the publisher allows it. Runs in one process per machine."""

    @abstractmethod
    def load(self) -> SourceData:
        """Read the labels. Inputs may stay on disk."""

    def fit(self, train: Split) -> None:  # noqa: B027
        """Fit encoders on the final training samples, unless `load_state_dict` has restored them."""

    def was_fitted_on(self, train: Split) -> bool | None:
        """Whether the encoders are those that `fit` would learn from `train`. None if they cannot tell."""
        return None

    def load_unlabelled(self, path: Path) -> Split:
        """New samples to predict, prepared like the training ones. Their `targets` are -1."""
        raise ValueError(f"{type(self).__name__} cannot read new samples from {path}.")

    def state_dict(self) -> dict[str, Any]:
        """What `fit` learned, as plain values. It travels with the checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore `state_dict`. May come before or after `load`, and must take effect either way."""
