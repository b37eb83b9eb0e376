"""Forward passes in mixed precision."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from lightning_robust.evaluation._layout import ChannelsLast

Precision = Literal["32-true", "bf16-mixed", "16-mixed"]
#: By Lightning's names.
DTYPES = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class Autocast:
    """Calls a network under autocast, except for its `head`: half precision would tie logits and coarsen values."""

    def __init__(self, network: nn.Module, head: nn.Module | None, precision: str, device: torch.device) -> None:
        self._kind, self._dtype = device.type, DTYPES[precision]
        self._head = head if isinstance(head, nn.Linear) else None
        # Convolutions in half precision have their fast kernels in this layout.
        self._layout = ChannelsLast(network, device.type in ("cpu", "cuda"))
        with torch.autocast(self._kind, self._dtype):
            if not torch.is_autocast_enabled(self._kind):
                raise ValueError(f"The device {device} cannot compute in {precision}. Leave out `precision`.")

    def __call__(self, forward: Callable[[Any], Any], inputs: Any) -> Any:
        with ExitStack() as stack:
            stack.enter_context(torch.autocast(self._kind, self._dtype))
            if self._head is not None:
                stack.enter_context(self._head.register_forward_pre_hook(self._pause, prepend=True))
                stack.enter_context(self._head.register_forward_hook(self._resume, always_call=True))
            returned = self._layout(forward, inputs)
        return tree_map_only(Tensor, lambda own: own.float() if own.dtype == self._dtype else own, returned)

    def _pause(self, head: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        torch.set_autocast_enabled(self._kind, not inputs)
        return tuple(own.to(head.weight.dtype) for own in inputs)

    def _resume(self, *_: Any) -> None:
        torch.set_autocast_enabled(self._kind, True)
