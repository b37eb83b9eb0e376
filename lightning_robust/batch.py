"""The one form of a batch that methods and callbacks work with."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_robust._mismatch import advice_for_targets

__all__ = ["Batch", "unpack_batch", "unpack_inputs"]

#: Starts the keys under which a mapping of inputs holds the same samples in another style.
REWRITTEN = "rewritten_"

_INPUT_KEYS = ("inputs", "input", "image", "images", "img", "pixel_values", "features", "x", "data")
# A dict with one of these is a Hugging Face batch, all of whose other tensors go to the network by name.
_KEYWORD_KEYS = ("input_ids", "inputs_embeds", "input_values", "input_features", "pixel_mask")
_RAW_KEYS = ("text", "texts", "audio")
_TARGET_KEYS = ("target", "targets", "label", "labels", "y")
_GROUP_KEYS = ("group", "groups", "sensitive", "sensitive_features")
# Fewer samples than this may well each be of another group.
_FEWEST_INDICES = 8
_REMEDY = (
    "Yield (inputs, target), (inputs, target, group) or a dict with the keys 'inputs', 'target' and "
    "'group', or override `unpack_batch` on the module."
)


class Batch(NamedTuple):
    """Inputs, targets such as labels ``(B,)``, and group ids ``(B,)`` or None.

    The inputs are a tensor ``(B, ...)``, a mapping of such tensors, or a list of B texts.
    """

    inputs: Any
    target: Tensor
    group: Tensor | None = None

    def select(self, rows: Tensor | slice) -> "Batch":
        """The batch made of `rows` alone."""
        group = None if self.group is None else self.group[rows]
        return Batch(select_inputs(self.inputs, rows), self.target[rows], group)


def is_text(inputs: Any) -> bool:
    """Whether `inputs` are raw: one text per sample, or one tuple of texts."""
    if type(inputs) not in (list, tuple) or not inputs:
        return False
    # A batch that starts with texts goes on with its targets.
    return all(isinstance(item, str) or is_text(item) for item in (inputs[0], inputs[-1]))


def map_inputs(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """`function` of `inputs`, or of each tensor in a mapping or a sequence of them."""
    if isinstance(inputs, Mapping):
        return {key: map_inputs(function, value) for key, value in inputs.items()}
    if type(inputs) in (list, tuple):
        return type(inputs)(map_inputs(function, value) for value in inputs)
    return function(inputs) if isinstance(inputs, Tensor) else inputs


def select_inputs(inputs: Any, rows: Tensor | slice) -> Any:
    """The samples of `inputs` at `rows`, which are indices, a mask or a slice."""
    if isinstance(inputs, Mapping):
        return {key: select_inputs(value, rows) for key, value in inputs.items()}
    if is_text(inputs):
        return [inputs[row] for row in torch.arange(len(inputs))[rows if isinstance(rows, slice) else rows.cpu()]]
    return map_inputs(lambda values: values[rows], inputs)


def count_samples(inputs: Any) -> int:
    """How many samples `inputs` hold."""
    if isinstance(inputs, Tensor) or is_text(inputs):
        return len(inputs)
    return count_samples(next(iter(inputs.values() if isinstance(inputs, Mapping) else inputs)))


def call_network(network: Callable[..., Any], inputs: Any) -> Any:
    """Call `network`, with a mapping as keywords unless its first argument is meant for the mapping as a whole."""
    if not isinstance(inputs, Mapping):
        return network(inputs)
    forward = getattr(getattr(network, "_orig_mod", network), "forward", network)
    if inspect.isfunction(forward) or inspect.ismethod(forward):
        first = next(iter(inspect.signature(forward).parameters.values()))
        if first.kind <= first.POSITIONAL_OR_KEYWORD and first.default is first.empty and first.name not in inputs:
            return network(inputs)
    return network(**inputs)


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

    Inputs go under ``inputs``, ``input``, ``image``, ``images``, ``img``, ``pixel_values``, ``features``, ``x`` or
    ``data``; the target under ``target``, ``targets``, ``label``, ``labels`` or ``y``; and the group under ``group``,
    ``groups``, ``sensitive`` or ``sensitive_features``.

    >>> unpack_batch({"image": torch.zeros(2, 4), "label": torch.tensor([1, 0])}).target
    tensor([1, 0])
    """
    inputs, target, group = split_batch(batch)
    return Batch(inputs, class_labels(target), group)


def class_labels(target: Any) -> Tensor:
    """Int64 labels ``(B,)``, or soft labels ``(B, K)`` as they are."""
    is_soft = isinstance(target, Tensor) and target.is_floating_point() and target.ndim == 2
    return target if is_soft and target.shape[1] > 1 else as_indices("labels", target)


def split_batch(batch: Any, *, needs_target: bool = True) -> Batch:
    """As :func:`unpack_batch`, but with the target as it comes. Unless it is needed, a missing one is None."""
    if isinstance(batch, Mapping):
        inputs, target, group = _inputs_in(batch), _first(batch, _TARGET_KEYS), _first(batch, _GROUP_KEYS)
        if inputs is None or (target is None and needs_target):
            tokens = getattr(batch.get("input_ids"), "ndim", 0)
            advice = {2: " To predict the tokens, pass task='causal_lm'.", 3: " For pairs, pass task='preference'."}
            raise ValueError(
                f"Found no inputs or no labels among the batch's keys {list(batch)}. {_REMEDY}{advice.get(tokens, '')}"
            )
    elif not needs_target and (isinstance(batch, Tensor) or is_text(batch) or len(batch) == 1):
        inputs, target, group = unpack_inputs(batch), None, None
    elif isinstance(batch, Sequence) and len(batch) in (2, 3):
        inputs, target, group = (*batch, None)[:3]
    else:
        size = f" of length {len(batch)}" if isinstance(batch, Sequence) else ""
        raise ValueError(f"Cannot read a batch that is a {type(batch).__name__}{size}. {_REMEDY}")
    return Batch(_listed(inputs), target, None if group is None else as_indices("groups", group))


def unpack_inputs(batch: Any) -> Any:
    """The inputs of a batch that may have no labels."""
    if isinstance(batch, Mapping):
        inputs = _inputs_in(batch)
        if inputs is None:
            raise ValueError(f"Found no inputs among the batch's keys {list(batch)}. {_REMEDY}")
        return _listed(inputs)
    is_bare = not isinstance(batch, Sequence) or (is_text(batch) and (isinstance(batch[0], str) or len(batch) > 1))
    return _listed(batch if is_bare else batch[0])


def as_indices(kind: str, values: Any, *, task: str = "multiclass") -> Tensor:
    """One integer per sample, as int64. `kind` is ``labels`` or ``groups``."""
    if not isinstance(values, Tensor):
        raise ValueError(f"The batch's {kind} are a {type(values).__name__}, not integer tensors. {_REMEDY}")
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim == 1 and not (values.is_floating_point() and values.ne(values.round()).any()):
        return values.long()
    fault = "are not whole numbers" if values.ndim == 1 else f"have shape {tuple(values.shape)}"
    advice = advice_for_targets(values, task) if kind == "labels" else ""
    raise ValueError(f"The batch's {kind} {fault}. Give one integer per sample.{advice}")


def _inputs_in(batch: Mapping[str, Any]) -> Any:
    key = next((key for key in _INPUT_KEYS if key in batch), None)
    if key in (None, "pixel_values") and any(key in batch for key in _KEYWORD_KEYS):
        others = _TARGET_KEYS + _GROUP_KEYS
        return {key: value for key, value in batch.items() if key not in others and isinstance(value, Tensor)}
    return _first(batch, _INPUT_KEYS + _RAW_KEYS)


def _listed(inputs: Any) -> Any:
    # The default collate function gathers texts in a tuple.
    return list(inputs) if is_text(inputs) else inputs


def _first(batch: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((batch[key] for key in keys if key in batch), None)
