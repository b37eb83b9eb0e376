"""Made-up records, on which a network is tried without reading private ones."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from lightning_robust.batch import map_inputs
from lightning_robust.privacy._padding import MASK, mask_in

RECORDS = 3


def made_up_inputs(inputs: Any, dtype: torch.dtype, *, other_lengths: bool = False) -> Any:
    """Three random records with the shapes and types of `inputs`, padded to different lengths if they have a mask."""

    def random(like: Tensor) -> Tensor:
        shape = (RECORDS, *like.shape[1:])
        if like.is_floating_point():
            return torch.rand(shape, dtype=dtype, device=like.device)
        # 0 and 1 are in every vocabulary.
        return torch.randint(256 if like.dtype == torch.uint8 else 2, shape, device=like.device).to(like.dtype)

    records = map_inputs(random, inputs)
    if isinstance(records, Mapping) and MASK in records and (mask := mask_in(records)) is not None:
        width, half = mask.shape[-1], max(1, mask.shape[-1] // 2)
        mask.zero_()
        for row, length in zip(mask, (width, half, half) if other_lengths else made_up_lengths(width), strict=True):
            row[..., :length] = 1
    return records


def made_up_lengths(width: int) -> tuple[int, int, int]:
    return max(1, width // 2), width, max(1, width - 1)


def made_up_targets(target: Tensor, count: int, classes: int = 2) -> Tensor:
    """Up to eight targets like `target`, unevenly spread over `classes`."""
    if target.is_floating_point():
        values = torch.rand(count, *target.shape[1:], device=target.device).to(target.dtype)
        return values.softmax(-1) if values.ndim > 1 else values
    labels = torch.tensor([0, 0, 0, 1, 1, 0, 2, -1][-count:], device=target.device) % classes
    return labels.view(count, *[1] * (target.ndim - 1)).expand(count, *target.shape[1:]).to(target.dtype).contiguous()


def map_values(function: Callable[[Tensor], Tensor], inputs: Any) -> Any:
    """A copy of `inputs` with `function` of each tensor but the attention mask."""
    changed = map_inputs(lambda values: function(values.clone()), inputs)
    return {**changed, MASK: inputs[MASK].clone()} if isinstance(inputs, Mapping) and MASK in inputs else changed


def with_record(inputs: Any, source: Any, row: int) -> Any:
    """A copy of `inputs` whose `row` is that of `source`."""
    return tree_map(lambda own, other: torch.cat([own[:row], other[row : row + 1], own[row + 1 :]]), inputs, source)
