"""Labelled samples whose inputs are read only when a batch needs them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from lightning_robust._checks import one_of
from lightning_robust._splits import Fingerprinted, Fingerprints, name_fingerprints, value_fingerprints

#: The label of a mask's pixels that have no class.
IGNORED = -100
# The number of axes that each task's targets may have.
_TARGET_AXES = {
    "multiclass": (1,),
    "multilabel": (2,),
    "regression": (1, 2),
    "segmentation": (3,),
    "causal_lm": (1,),
    "preference": (1,),
}


class Inputs(Protocol):
    """Anything indexed like a tensor's first axis. A tensor is one; so is a lazy reader of image files."""

    def __getitem__(self, rows: Any, /) -> Any:
        """The stacked inputs of `rows`, an int64 tensor. uint8 means pixels from 0 to 255. Text is a list."""
        ...

    def __len__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Split(Dataset):
    """A set of samples. An item is ``(inputs, target)``, or ``(inputs, target, group)`` if it has groups.

    Attributes:
        inputs: The inputs of all rows; several splits may share them.
        targets: Labels ``(N,)``. For other tasks: 0 or 1 ``(N, L)``, amounts ``(N,)`` or ``(N, T)``, masks
            ``(N, H, W)`` in which -100 is ignored, or zeros ``(N,)`` where the text is its own target.
        groups: Group ids ``(N,)``, or None.
        units: An id ``(N,)`` per person or patient, whose samples must stay on one side of any split.
        rows: Each sample's row in `inputs`, ``(N,)``. By default all rows, in order.
        names: A name per row of `inputs`, such as a file name.
        transform: Applied to each batch of float inputs. With masks, it maps both to both.
        task: ``multiclass``, ``multilabel``, ``regression``, ``segmentation``, ``causal_lm`` or ``preference``.
    """

    inputs: Inputs
    targets: Tensor
    groups: Tensor | None = None
    units: Tensor | None = None
    rows: Tensor | None = None
    names: Sequence[str] | None = None
    transform: Callable[..., Any] | None = None
    task: str = field(default="multiclass", kw_only=True)

    def __post_init__(self) -> None:
        size = len(self.inputs if self.rows is None else self.rows)
        one_of("task", self.task, _TARGET_AXES)
        object.__setattr__(self, "targets", _checked_targets(self.targets, self.task, size))
        for name in ("groups", "units"):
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
        if isinstance(inputs, Tensor) and inputs.dtype in (torch.uint8, torch.float64):
            inputs = inputs.float().div_(255) if inputs.dtype == torch.uint8 else inputs.float()
        targets = self.targets[indices]
        if self.transform is not None and self.task == "segmentation":
            inputs, targets = self.transform(inputs, targets)
        elif self.transform is not None:
            inputs = self.transform(inputs)
        return inputs, targets, *(() if self.groups is None else (self.groups[indices],))

    def select(self, indices: Tensor) -> "Split":
        """The samples at `indices`. Copies no inputs."""
        return replace(
            self,
            targets=self.targets[indices] if isinstance(self.targets, Tensor) else self.targets.select(indices),
            groups=None if self.groups is None else self.groups[indices],
            units=None if self.units is None else self.units[indices],
            rows=self._rows(indices),
        )

    def transformed(self, transform: Callable[..., Any] | None) -> "Split":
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


def sample_shape(split: Split) -> tuple[int, ...]:
    """The shape of the first sample's inputs. Text has none."""
    inputs = split[0][0]
    return tuple(inputs.shape) if isinstance(inputs, Tensor) else ()


def collate_stacked(samples: Sequence[Any]) -> Any:
    if isinstance(samples, StackedSamples):
        return samples.columns
    samples = list(samples)
    if isinstance(samples[0][0], str | tuple):
        return [sample[0] for sample in samples], *default_collate([sample[1:] for sample in samples])
    return default_collate(samples)


def _chain(first: Callable[..., Any], second: Callable[..., Any], inputs: Any, *masks: Tensor) -> Any:
    return second(*first(inputs, *masks)) if masks else second(first(inputs))


def _checked_targets(values: Any, task: str, size: int) -> Any:
    if task not in ("multilabel", "regression", "segmentation"):
        return _one_integer_each("targets", values, size)
    if task == "segmentation" and not isinstance(values, Tensor) and hasattr(values, "select"):
        return values  # Files, which are checked as they are read.
    tensor = torch.as_tensor(values)
    is_valid = tensor.ndim in _TARGET_AXES[task] and len(tensor) == size and bool(tensor.isfinite().all())
    if not is_valid or (task == "multilabel" and not (tensor.eq(0) | tensor.eq(1)).all()):
        wanted = {"multilabel": "a row of 0 and 1", "regression": "finite amounts", "segmentation": "a mask (H, W)"}
        raise ValueError(
            f"The split's `targets` are {tensor.dtype} of shape {tuple(tensor.shape)}. "
            f"For {task}, give {wanted[task]} for each of its {size} samples."
        )
    return tensor.long() if task == "segmentation" else tensor.float()


def _one_integer_each(name: str, values: Any, size: int) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.tensor(values)
    if tensor.shape != (size,) or (tensor.is_floating_point() and not tensor.eq(tensor.round()).all()):
        raise ValueError(
            f"The split's `{name}` are {tensor.dtype} of shape {tuple(tensor.shape)}. "
            f"Give one integer for each of its {size} samples."
            + " For other targets, set its `task`."
            * (name == "targets")
        )
    return tensor.long()
