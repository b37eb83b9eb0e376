"""Activation checkpointing runs layers again in the backward pass, when temporary hooks are long gone."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

_OWN_CALLERS = ("lightning_robust.methods.", "lightning_robust.penalties._matching")


@contextmanager
def outside_checkpoints(layers: Iterable[nn.Module], what: str, *, reentrant_only: bool = False) -> Iterator[None]:
    """Refuse to run `layers` under activation checkpointing inside the block.

    Args:
        layers: The layers to guard.
        what: Names them in the error.
        reentrant_only: Allow ``use_reentrant=False``, under which activations keep their gradient.
    """

    def check(*_: Any) -> None:
        if not (reentrant_only and torch.is_grad_enabled()) and _is_checkpointed():
            remedy = "Pass `use_reentrant=False`" if reentrant_only else "Turn it off there"
            raise ValueError(
                f"The network uses activation checkpointing around {what}, which would give wrong gradients. {remedy}."
            )

    with ExitStack() as hooks:
        for layer in layers if torch.is_grad_enabled() else ():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(check))
        yield


def _is_checkpointed() -> bool:
    # torch has no public way to ask, so look at the calls between the library's forward pass and here.
    frame = inspect.currentframe()
    while frame is not None and not (module := frame.f_globals.get("__name__", "")).startswith(_OWN_CALLERS):
        if module == "torch.utils.checkpoint":
            return True
        frame = frame.f_back
    return False
