"""The one form of a batch that methods and callbacks work with."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

__all__ = ["Batch", "unpack_batch", "unpack_inputs"]

_INPUT_KEYS = ("inputs", "input", "image", "images", "img", "pixel_values", "features", "x", "data")
_TARGET_KEYS = ("target", "targets", "label", "labels", "y")
_GROUP_KEYS = ("group", "groups", "sensitive", "sensitive_features")
# Fewer samples than this may well each be of another group.
_FEWEST_INDICES = 8
_REMEDY = (
    "Yield (inputs, target), (inputs, target, group) or a dict with the keys 'inputs', 'target' and "
    "'group', or override `unpack_batch` on the module."
)


class Batch(NamedTuple):
    """Inputs ``(B, ...)``, targets such as labels ``(B,)``, and group ids ``(B,)`` or None."""

    inputs: Tensor
    target: Tensor
    group: Tensor | None = None

    def select(self, rows: Tensor | slice) -> "Batch":
        """The batch made of `rows` alone."""
        inputs = map_inputs(lambda values: values[rows], self.inputs)
        return Batch(inputs, self.target[rows], None if self.group is None else self.group[rows])


def map_inputs(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """`function` of `inputs`, or of each tensor in a mapping or a sequence of them."""
    if isinstance(inputs, Mapping):
        return {key: map_inputs(function, value) for key, value in inputs.items()}
    if type(inputs) in (list, tuple):
        return type(inputs)(map_inputs(function, value) for value in inputs)
    return function(inputs) if isinstance(inputs, Tensor) else inputs


def without_sample_index(groups: Tensor | None) -> Tensor | None:
    """The `groups` of a whole dataset, or None, with a warning, if nearly every sample has one to itself."""
    if groups is None or len(groups) < _FEWEST_INDICES or len(groups.unique()) < 0.9 * len(groups):
        return groups
    warnings.warn(
        "The third element of each batch differs for nearly every sample, so it is taken for a sample index and not "
        "for a group. Leave it out of the batch; if these are groups, declare `num_groups` on a DataModule.",
        stacklevel=2,
    )
    return None


def unpack_batch(batch: Any) -> Batch:
    """Read a tuple, or a dict with the usual keys, as a :class:`Batch` with int64 labels and groups.

    >>> import torch
    >>> unpack_batch({"image": torch.zeros(2, 4), "label": torch.tensor([1, 0])}).target
    tensor([1, 0])
    """
    inputs, target, group = split_batch(batch)
    is_soft = isinstance(target, Tensor) and target.is_floating_point() and target.ndim == 2
    return Batch(inputs, target if is_soft and target.shape[1] > 1 else _as_indices("labels", target), group)


def split_batch(batch: Any) -> Batch:
    """As :func:`unpack_batch`, but with the target as it comes."""
    if isinstance(batch, Mapping):
        inputs, target, group = (_first(batch, keys) for keys in (_INPUT_KEYS, _TARGET_KEYS, _GROUP_KEYS))
        if inputs is None or target is None:
            raise ValueError(f"Found no inputs or no labels among the batch's keys {list(batch)}. {_REMEDY}")
    elif isinstance(batch, Sequence) and len(batch) in (2, 3):
        inputs, target, group = (*batch, None)[:3]
    else:
        size = f" of length {len(batch)}" if isinstance(batch, Sequence) else ""
        raise ValueError(f"Cannot read a batch that is a {type(batch).__name__}{size}. {_REMEDY}")
    return Batch(inputs, target, None if group is None else _as_indices("groups", group))


def unpack_inputs(batch: Any) -> Tensor:
    """The inputs of a batch that may have no labels."""
    if isinstance(batch, Mapping):
        inputs = _first(batch, _INPUT_KEYS)
        if inputs is None:
            raise ValueError(f"Found no inputs among the batch's keys {list(batch)}. {_REMEDY}")
        return inputs
    return batch[0] if isinstance(batch, Sequence) else batch


def _first(batch: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((batch[key] for key in keys if key in batch), None)


def _as_indices(kind: str, values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        raise ValueError(f"The batch's {kind} are a {type(values).__name__}, not integer tensors. {_REMEDY}")
    remedy = "Give one integer per sample" + (", or pass another `task=`." if kind == "labels" else ".")
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"The batch's {kind} have shape {tuple(values.shape)}. {remedy}")
    if values.is_floating_point() and not values.eq(values.round()).all():
        raise ValueError(f"The batch's {kind} are not whole numbers. {remedy}")
    return values.long()
