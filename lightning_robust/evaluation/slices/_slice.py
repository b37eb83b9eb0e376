"""A frozen slice: which samples belong to it, how it reads, and its form as plain values."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

FORMAT_VERSION = 1
_ORDERINGS: dict[str, Any] = {"<": np.less, "≤": np.less_equal, ">": np.greater, "≥": np.greater_equal}

#: A table's columns by name, as numbers with NaN for gaps or as texts with "" for gaps; or features ``(N, D)``.
Samples = Mapping[str, np.ndarray] | np.ndarray


class Condition(NamedTuple):
    """A test of one column. A gap satisfies only ``is missing``."""

    column: str
    operator: Literal["<", "≤", ">", "≥", "=", "≠", "is missing"]
    value: float | str = ""

    def holds(self, values: np.ndarray) -> np.ndarray:
        is_numeric = values.dtype.kind in "fiu"
        gaps = np.isnan(values) if is_numeric else values == ""
        if self.operator == "is missing":
            return gaps
        if is_numeric == isinstance(self.value, str):
            raise ValueError(
                f"The slice asks whether {self}, but that column now holds {'numbers' if is_numeric else 'texts'}. "
                "Read the table as when the slice was found, or search again."
            )
        return {**_ORDERINGS, "=": np.equal, "≠": np.not_equal}[self.operator](values, self.value) & ~gaps

    def __str__(self) -> str:
        value = self.value if isinstance(self.value, str) else np.format_float_positional(self.value, trim="-")
        return f"{self.column} {self.operator} {value}".rstrip()


@dataclass(frozen=True, eq=False)
class Slice(ABC):
    """A set of samples, fixed by their inputs and labels. `label` is its class, or None if it spans all classes."""

    label: int | None

    @abstractmethod
    def covers(self, samples: Samples, labels: np.ndarray) -> np.ndarray:
        """Which samples ``(N,)`` look like the slice's, whether or not they are of its class."""

    @abstractmethod
    def coordinates(self, samples: Samples, labels: np.ndarray) -> list[np.ndarray]:
        """The numbers, each ``(N,)``, whose thresholds bound the slice."""

    @abstractmethod
    def _definition(self) -> dict[str, Any]: ...

    def members(self, samples: Samples, labels: np.ndarray) -> np.ndarray:
        """Which samples ``(N,)`` belong to the slice."""
        labels = np.asarray(labels)
        return self.in_class(self.covers(samples, labels), labels)

    def in_class(self, covered: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The members among the samples that the slice covers."""
        return covered if self.label is None else covered & (labels == self.label)

    def locate(self, samples: Samples, labels: np.ndarray) -> np.ndarray:
        """`covers`, then the `coordinates`, as columns: all that testing the slice needs to know of the inputs."""
        return np.column_stack([self.covers(samples, labels), *self.coordinates(samples, labels)]).astype(float)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, which `from_dict` reads."""
        return {"format_version": FORMAT_VERSION, "label": self.label, **self._definition()}

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "Slice":
        if stored.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"The slice has the format {stored.get('format_version')!r}, and this release reads {FORMAT_VERSION}. "
                "Pass the slices of an audit, or upgrade lightning-robust."
            )
        if stored["kind"] == "rule":
            return Rule(stored["label"], tuple(Condition(*condition) for condition in stored["conditions"]))
        return Region(stored["label"], stored["kind"], np.array(stored["normals"]), np.array(stored["offsets"]))


@dataclass(frozen=True, eq=False)
class Rule(Slice):
    """The rows of a table that meet every condition.

    >>> rule = Rule(None, (Condition("age", "≥", 60.0), Condition("town", "=", "Bath")))
    >>> print(rule)
    age ≥ 60 and town = Bath
    >>> rule.members({"age": np.array([59, 60]), "town": np.array(["Bath", "Bath"])}, np.array([0, 1])).tolist()
    [False, True]
    """

    conditions: tuple[Condition, ...]

    def covers(self, samples: Samples, labels: np.ndarray) -> np.ndarray:
        return np.all([one.holds(self._column(samples, one.column)) for one in self.conditions], axis=0)

    def coordinates(self, samples: Samples, labels: np.ndarray) -> list[np.ndarray]:
        names = dict.fromkeys(one.column for one in self.conditions if one.operator in _ORDERINGS)
        return [self._column(samples, name) for name in names]

    def _column(self, samples: Samples, name: str) -> np.ndarray:
        if not isinstance(samples, Mapping) or name not in samples:
            raise ValueError(f"The slice “{self}” needs a table with the column {name!r}. Pass one, or search again.")
        return np.asarray(samples[name])

    def _definition(self) -> dict[str, Any]:
        return {"kind": "rule", "conditions": [list(condition) for condition in self.conditions]}

    def __str__(self) -> str:
        return " and ".join(map(str, self.conditions))


@dataclass(frozen=True, eq=False)
class Region(Slice):
    """The samples whose features x satisfy ``normals @ x + offsets ≥ 0`` in every row.

    It means something only in the features of the network that it was found with.

    Attributes:
        normals: ``(M, D)``: one for a direction, and one per rival centre for a cluster.
        offsets: ``(1, M)``, or ``(K, M)`` where the region lies at the same place relative to each class's mean.
    """

    kind: Literal["cluster", "direction"]
    normals: np.ndarray
    offsets: np.ndarray

    def covers(self, samples: Samples, labels: np.ndarray) -> np.ndarray:
        return self.coordinates(samples, labels)[0] >= 0

    def coordinates(self, samples: Samples, labels: np.ndarray) -> list[np.ndarray]:
        width = self.normals.shape[1]
        if isinstance(samples, Mapping) or np.shape(samples)[1:] != (width,):
            raise ValueError(
                f"The slice was found in {width} features of a network. Pass that network's features, or search again."
            )
        # The last row of offsets serves every class that has none of its own.
        offsets = self.offsets[np.minimum(labels, len(self.offsets) - 1)]
        with np.errstate(invalid="ignore"):
            return [(np.asarray(samples, np.float32) @ self.normals.T.astype(np.float32) + offsets).min(1)]

    def _definition(self) -> dict[str, Any]:
        return {"kind": self.kind, "normals": self.normals.tolist(), "offsets": self.offsets.tolist()}

    def __str__(self) -> str:
        return f"a {self.kind} in the network's features"


def membership(slices: Sequence[Slice], samples: Samples, labels: np.ndarray) -> np.ndarray:
    """Which samples belong to which slices, ``(N, S)``. Slices may overlap."""
    return np.array([one.members(samples, labels) for one in slices], bool).reshape(len(slices), len(labels)).T


def select(samples: Samples, rows: np.ndarray) -> Samples:
    if isinstance(samples, Mapping):
        return {name: np.asarray(values)[rows] for name, values in samples.items()}
    return np.asarray(samples)[rows]
