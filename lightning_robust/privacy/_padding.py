"""Padded sequences, whose width must not carry one record's length into another's gradient."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust.batch import Batch
from lightning_robust.models._text import IGNORED, TEXT_KEY

MASK = "attention_mask"
_TARGET_KEYS = ("target", "targets", "label", "labels", "y")


def mask_in(batch: Any) -> Tensor | None:
    """The attention mask ``(B, ..., T)`` of inputs, or of a loader's batch that holds them."""
    if isinstance(batch, Mapping) and isinstance(mask := batch.get(MASK), Tensor):
        return mask if mask.ndim > 1 else None
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next((mask for part in parts if (mask := mask_in(part)) is not None), None)


def without_text(inputs: Any) -> Any:
    """The raw text that a named network keeps beside its tokens has a width of its own, and is never read."""
    has_text = _own_mask(inputs) is not None and getattr(inputs.get(TEXT_KEY), "dtype", None) == torch.uint8
    return {key: values for key, values in inputs.items() if key != TEXT_KEY} if has_text else inputs


def padded_to(batch: Any, mask: Tensor, width: int, fill: int = IGNORED) -> Any:
    """A loader's `batch` with all that runs along its `mask` padded on the right: inputs with 0, labels with -100."""
    if isinstance(batch, Tensor):
        return _resized(batch, mask.ndim - 1, width, fill) if _runs_along(batch, mask) else batch
    if isinstance(batch, MutableMapping):
        batch, beside_mask = copy.copy(batch), 0 if MASK in batch else fill
        for key, value in list(batch.items()):
            batch[key] = padded_to(value, mask, width, IGNORED if key in _TARGET_KEYS else beside_mask)
    elif isinstance(batch, list | tuple):
        parts = [padded_to(part, mask, width) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def without_padding(record: Batch, *, leading: bool) -> Batch:
    """One record without the positions that are masked at its end, and with `leading` those at its start."""
    if (mask := _own_mask(record.inputs)) is None:
        return record
    used = mask.flatten(0, -2).any(0).nonzero()[:, 0].tolist() or [0]
    start = used[0] if leading else 0

    def cut(values: Any) -> Any:
        return values.narrow(mask.ndim - 1, start, used[-1] + 1 - start) if _runs_along(values, mask) else values

    return Batch({key: cut(values) for key, values in record.inputs.items()}, cut(record.target))


class Padding:
    """Gives each record a width that follows from its own length. Records of one width share a pass.

    Attributes:
        widths: Those of the batches so far. No record is padded beyond the greatest, which the network may not take.
        keys: The inputs that ran along the mask in all of them. None stands for the target.
    """

    def __init__(self) -> None:
        self.widths: set[int] = set()
        self.keys: set[str | None] = set()

    def observe(self, batch: Batch) -> bool:
        """Take note of a batch's shapes, and say whether it has a mask."""
        if (mask := _own_mask(batch.inputs)) is None:
            return False
        keys = {key for key, values in [*batch.inputs.items(), (None, batch.target)] if _runs_along(values, mask)}
        # Another axis can have the mask's size by chance, but not for two sizes.
        self.keys = self.keys & keys if self.widths else keys
        self.widths.add(mask.shape[-1])
        return True

    def by_width(self, batch: Batch, views: int, token: int) -> Iterator[tuple[Tensor, Batch]]:
        """The places of the records that share a width, and their rows at it. A record has `views` rows."""
        lengths = _lengths(batch.inputs[MASK]).view(-1, views).amax(1)
        widths = torch.tensor([min(_rounded_up(length), max(self.widths)) for length in lengths.tolist()])
        for width in widths.unique().tolist():
            records = (widths == width).nonzero()[:, 0]
            rows = (records[:, None] * views + torch.arange(views)).flatten()
            yield records, self.at_width(batch.select(rows.to(batch.target.device)), width, token)

    def at_width(self, batch: Batch, width: int, token: int) -> Batch:
        """`batch` cut or extended to `width`. Whatever follows a sequence's end becomes padding, with this `token`."""
        mask = batch.inputs[MASK]
        is_padding = _resized(mask, mask.ndim - 1, width, 0).ne(0).flip(-1).cumsum(-1).flip(-1) == 0

        def resized(key: str | None, values: Tensor) -> Tensor:
            if key not in self.keys:
                return values
            fill = IGNORED if key is None or key in _TARGET_KEYS else token if key == "input_ids" else 0
            values = _resized(values, mask.ndim - 1, width, 0)
            places = is_padding.view(*is_padding.shape, *[1] * (values.ndim - mask.ndim))
            return values.masked_fill(places, _fitting(fill, values))

        return Batch({key: resized(key, values) for key, values in batch.inputs.items()}, resized(None, batch.target))


def padding_token(model: nn.Module) -> int:
    """Some Hugging Face networks find the end of a text by this token, and not by the mask."""
    tokens = (getattr(vars(layer).get("config"), "pad_token_id", None) for layer in model.modules())
    return next((token for token in tokens if isinstance(token, int) and token >= 0), 0)


def _own_mask(inputs: Any) -> Tensor | None:
    return mask_in(inputs) if isinstance(inputs, Mapping) and MASK in inputs else None


def _runs_along(values: Any, mask: Tensor) -> bool:
    return isinstance(values, Tensor) and values.shape[: mask.ndim] == mask.shape


def _lengths(mask: Tensor) -> Tensor:
    places = torch.arange(1, mask.shape[-1] + 1, device=mask.device)
    return (mask.ne(0) * places).flatten(1).amax(1)


def _rounded_up(length: int) -> int:
    """The next of 8, 16, 24, 32, 48, 64, 96 and so on: few widths, and little padding."""
    unit = max(8, 2 ** (length.bit_length() - 2))
    return max(1, -(-length // unit)) * unit


def _resized(values: Tensor, axis: int, width: int, fill: int) -> Tensor:
    sides = (0, 0) * (values.ndim - 1 - axis) + (0, width - values.shape[axis])
    return F.pad(values, sides, value=_fitting(fill, values))


def _fitting(fill: int, values: Tensor) -> int:
    return 0 if values.is_floating_point() or (fill < 0 and not values.dtype.is_signed) else fill
