"""What a method or a piece may know about the training data."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_robust._files import valid_text

__all__ = ["DataFacts"]


class DataFacts:
    """Sizes, counts and names of the training data, each worked out only when somebody asks for it.

    A method hands this to the ``prepare`` hook of its criterion and penalties. A DataModule declares a fact
    by having an attribute of the same name.

    Args:
        known: Facts given outright, by the names of this class's properties.
        discover: Called with the name of a missing fact. Returns the facts it found, or raises.

    >>> DataFacts({"class_counts": [5, 2]}).num_classes
    2
    """

    NAMES = (
        "num_classes",
        "input_shape",
        "class_counts",
        "num_groups",
        "group_counts",
        "group_class_counts",
        "class_names",
        "group_names",
        "group_attributes",
    )

    def __init__(
        self,
        known: Mapping[str, Any] | None = None,
        *,
        discover: Callable[[str], Mapping[str, Any]] | None = None,
    ) -> None:
        self._known: dict[str, Any] = {}
        self._discover = discover
        self._learn(known or {})

    @property
    def num_classes(self) -> int:
        """The number of classes, K. For a task without classes, the number of outputs."""
        return self._require("num_classes")

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample, without the batch axis."""
        return tuple(self._require("input_shape"))

    @property
    def class_counts(self) -> Tensor:
        """Training samples per class, ``(K,)``."""
        return torch.tensor(self._require("class_counts"))

    @property
    def num_groups(self) -> int:
        """The number of groups, G. Raises if the data has no groups."""
        return self._require("num_groups")

    @property
    def group_counts(self) -> Tensor:
        """Training samples per group, ``(G,)``. Raises if the data has no groups."""
        return torch.tensor(self._require("group_counts"))

    @property
    def group_class_counts(self) -> Tensor:
        """Training samples per group and class, ``(G, K)``. Raises if the data has no groups."""
        return torch.tensor(self._require("group_class_counts"))

    @property
    def class_names(self) -> list[str]:
        """The declared names, else the indices as text."""
        return self._known.get("class_names") or [str(index) for index in range(self.num_classes)]

    @property
    def group_names(self) -> list[str]:
        """The declared names, else the indices as text."""
        return self._known.get("group_names") or [str(index) for index in range(self.num_groups)]

    @property
    def group_attributes(self) -> dict[str, list[str]]:
        """Where groups are intersections, each attribute's value in every group. Otherwise empty."""
        return self._known.get("group_attributes", {})

    def known(self) -> dict[str, Any]:
        """The facts established so far, as plain values. Reads no data."""
        return dict(self._known)

    def updated(self, known: Mapping[str, Any]) -> "DataFacts":
        """These facts, with `known` in place of any that differ."""
        return DataFacts({**self._known, **known}, discover=self._discover)

    def __getstate__(self) -> dict[str, Any]:
        # `discover` holds on to a trainer and its data, which a copy of the module must not drag along.
        return {"_known": self._known, "_discover": None}

    def _require(self, name: str) -> Any:
        if name not in self._known and self._discover is not None:
            self._learn(self._discover(name))
        if name in self._known:
            return self._known[name]
        if "group" in name:
            raise ValueError(
                "This method needs each sample's group, and the training data has no groups. Yield batches of "
                "(inputs, target, group), or use DemographicDataModule with a source that has groups."
            )
        raise ValueError(f"`{name}` is not known yet. Pass it as an argument, or fit on data first.")

    def _learn(self, found: Mapping[str, Any]) -> None:
        for name, value in found.items():
            if value is not None:
                self._known.setdefault(name, _plain(name, value))
        for size, sources in _SIZES.items():
            for source in sources:
                if source in self._known:
                    self._known.setdefault(size, len(self._known[source]))


_SIZES = {
    "num_classes": ("class_counts", "class_names"),
    "num_groups": ("group_class_counts", "group_counts", "group_names"),
}


def _plain(name: str, value: Any) -> Any:
    if name.endswith("_names"):
        return [valid_text(str(item)) for item in value]
    if name == "group_attributes":
        return {str(attribute): [str(item) for item in values] for attribute, values in value.items()}
    return torch.as_tensor(value).tolist()


def declares_groups(datamodule: Any) -> bool:
    """Whether the DataModule says that it has groups, which are then never taken for sample indices."""
    values = (getattr(datamodule, name, None) for name in ("num_groups", "group_names"))
    return any(value is not None and not callable(value) for value in values)
