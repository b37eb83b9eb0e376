"""Labelled samples whose inputs are read only when a batch needs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_robust._splits import Fingerprinted, Fingerprints, name_fingerprints, value_fingerprints


class Inputs(Protocol):
    """Anything indexed like a tensor's first axis. A tensor is one; so is a lazy reader of image files."""

    def __getitem__(self, rows: Any, /) -> Tensor:
        """The stacked inputs of `rows`, an int64 tensor. uint8 means pixels from 0 to 255."""
        ...

    def __len__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Split(Dataset):
    """A set of samples. An item is ``(inputs, target)``, or ``(inputs, target, group)`` if it has groups.

    Attributes:
        inputs: The inputs of all rows; several splits may share them.
        targets: Labels ``(N,)``.
        groups: Group ids ``(N,)``, or None.
        units: An id ``(N,)`` per person or patient, whose samples must stay on one side of any split.
        rows: Each sample's row in `inputs`, ``(N,)``. By default all rows, in order.
        names: A name per row of `inputs`, such as a file name.
        transform: Applied to each batch of float inputs.
    """

    inputs: Inputs
    targets: Tensor
    groups: Tensor | None = None
    units: Tensor | None = None
    rows: Tensor | None = None
    names: Sequence[str] | None = None
    transform: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        size = len(self.inputs if self.rows is None else self.rows)
        for name in ("targets", "groups", "units"):
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, _one_integer_each(name, values, size))

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(column[0] for column in self.batch(torch.tensor([range(len(self))[index]])))

    def __getitems__(self, indices: Sequence[int]) -> "StackedSamples":
        return StackedSamples(self.batch(torch.as_tensor(indices, dtype=torch.long)))

    def batch(self, indices: Tensor) -> tuple[Tensor, ...]:
        """The stacked samples at `indices`, with pixels in [0, 1]."""
        rows = self._rows(indices)
        # `index_select` copies whole rows at once, several times faster than indexing.
        inputs = self.inputs.index_select(0, rows) if isinstance(self.inputs, Tensor) else self.inputs[rows]
        if inputs.dtype == torch.uint8:
            inputs = inputs.float().div_(255)
        elif inputs.dtype == torch.float64:
            inputs = inputs.float()
        inputs = inputs if self.transform is None else self.transform(inputs)
        return inputs, self.targets[indices], *(() if self.groups is None else (self.groups[indices],))

    def select(self, indices: Tensor) -> "Split":
        """The samples at `indices`. Copies no inputs."""
        return replace(
            self,
            targets=self.targets[indices],
            groups=None if self.groups is None else self.groups[indices],
            units=None if self.units is None else self.units[indices],
            rows=self._rows(indices),
        )

    def transformed(self, transform: Callable[[Tensor], Tensor] | None) -> "Split":
        """The same samples, with `transform` applied to each batch after any transform they already have."""
        if transform is None:
            return self
        return replace(
            self, transform=transform if self.transform is None else partial(_chain, self.transform, transform)
        )

    def sample_names(self) -> list[str]:
        """What to call each sample in a table: its name, else its row."""
        rows = self._rows(torch.arange(len(self))).tolist()
        return [str(row) if self.names is None else self.names[row] for row in rows]

    def fingerprints(self, indices: Tensor | None = None) -> Fingerprints:
        """What the samples are recognised by: their inputs, or their names where inputs may be costly to read."""
        rows = self._rows(torch.arange(len(self)) if indices is None else indices)
        if isinstance(self.inputs, Fingerprinted):
            return self.inputs.fingerprints(rows)
        if isinstance(self.inputs, Tensor) or self.names is None:
            return value_fingerprints(self.inputs.__getitem__, rows)
        return name_fingerprints(self.names[row] for row in rows.tolist())

    def _rows(self, indices: Tensor) -> Tensor:
        return indices if self.rows is None else self.rows[indices]


class StackedSamples(Sequence):
    """A list of samples, to any collate function, that `collate_stacked` need not take apart and restack."""

    def __init__(self, columns: tuple[Tensor, ...]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: Any) -> Any:
        return tuple(column[index] for column in self.columns)


def collate_stacked(samples: Sequence[Any]) -> Any:
    return samples.columns if isinstance(samples, StackedSamples) else torch.utils.data.default_collate(list(samples))


def _chain(first: Callable[[Tensor], Tensor], second: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    return second(first(inputs))


def _one_integer_each(name: str, values: Any, size: int) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.tensor(values)
    if tensor.shape != (size,) or (tensor.is_floating_point() and not tensor.eq(tensor.round()).all()):
        raise ValueError(
            f"The split's `{name}` are {tensor.dtype} of shape {tuple(tensor.shape)}. "
            f"Give one integer for each of its {size} samples."
        )
    return tensor.long()
