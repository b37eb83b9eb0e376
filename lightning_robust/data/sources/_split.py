"""Labelled samples whose inputs are read only when a batch needs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import Dataset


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

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(column[0] for column in self.batch(torch.tensor([index])))

    def __getitems__(self, indices: Sequence[int]) -> "StackedSamples":
        return StackedSamples(self.batch(torch.as_tensor(indices, dtype=torch.long)))

    def batch(self, indices: Tensor) -> tuple[Tensor, ...]:
        """The stacked samples at `indices`, with pixels in [0, 1]."""
        inputs = self.inputs[self._rows(indices)]
        inputs = inputs / 255 if inputs.dtype == torch.uint8 else inputs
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

    def sample_names(self) -> list[str]:
        """What to call each sample in a table: its name, else its row."""
        rows = self._rows(torch.arange(len(self))).tolist()
        return [str(row) if self.names is None else self.names[row] for row in rows]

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
