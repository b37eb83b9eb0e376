"""Buffers whose size depends on the data, and so on the checkpoint."""

from typing import Any

import torch
from torch import nn


def resize_buffers_on_load(module: nn.Module) -> None:
    """Let `module`'s own buffers take the shapes found in a state dict, so that restored values win."""
    module.register_load_state_dict_pre_hook(_resize)


def _resize(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        saved = state.get(prefix + name)
        if saved is not None and saved.shape != buffer.shape:
            setattr(module, name, torch.empty(saved.shape, dtype=buffer.dtype, device=buffer.device))
