"""A few values per sample, collected batch by batch and merged over ranks."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from lightning_robust._distributed import gather_objects
from lightning_robust.tasks._base import Columns


class Tally:
    """Named columns whose first axis runs over samples. Nothing needs to be sized in advance.

    >>> tally = Tally([{"hit": torch.tensor([1, 0])}, {"hit": torch.tensor([1])}])
    >>> tally.columns()
    {'hit': tensor([1, 0, 1])}

    Args:
        parts: Columns to start from, such as those of other tallies.
    """

    def __init__(self, parts: Iterable[Mapping[str, Tensor]] = ()) -> None:
        self._buffers: Columns = {}
        self._lengths: dict[str, int] = {}
        for part in parts:
            self.add(part)

    def add(self, columns: Mapping[str, Tensor]) -> None:
        """Append one batch's `columns`, on their device."""
        # A buffer that doubles, because small tensors kept between large freed ones fragment the heap without bound.
        for name, values in columns.items():
            start = self._lengths.get(name, 0)
            end = self._lengths[name] = start + len(values)
            buffer = self._buffers.get(name, values[:0].detach())
            dtype = torch.promote_types(buffer.dtype, values.dtype)
            if end > len(buffer) or dtype != buffer.dtype:
                kept, buffer = buffer[:start], buffer.new_empty((max(end, 2 * start), *buffer.shape[1:]), dtype=dtype)
                buffer[:start] = kept
            buffer[start:end] = values.detach()
            self._buffers[name] = buffer

    def columns(self) -> Columns:
        """All that was added, on the CPU."""
        return {name: buffer[: self._lengths[name]].to("cpu", copy=True) for name, buffer in self._buffers.items()}

    def gather(self) -> Columns:
        """Every rank's columns, merged. All ranks must call this."""
        return merge(gather_objects(self.columns()))


def merge(parts: Iterable[Columns]) -> Columns:
    """Several tallies' columns as one. Samples that have a ``position`` are put in that order, whoever saw them."""
    first, *others = parts
    columns = Tally([first, *others]).columns() if others else first
    if "position" not in columns:
        return columns
    order = columns["position"].argsort(stable=True)
    return {name: values[order] for name, values in columns.items()}
