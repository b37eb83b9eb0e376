"""State dicts that mean the same whether or not a network is compiled."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import nn


def uncompiled_name(name: str) -> str:
    """`name` without the levels that ``torch.compile`` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def renamed_for(module: nn.Module, state: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """`state` under the names that `module` has for its entries."""
    # A compiled wrapper comes just before the network inside it, which takes its place here.
    layers = {uncompiled_name(name): name for name, _ in module.named_modules(remove_duplicate=False)}

    def rename(key: str) -> str:
        parts = uncompiled_name(key).split(".")
        known = next(end for end in range(len(parts), -1, -1) if ".".join(parts[:end]) in layers)
        return ".".join(filter(None, [layers[".".join(parts[:known])], *parts[known:]]))

    renamed = OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):
        renamed._metadata = {rename(key): value for key, value in state._metadata.items()}  # type: ignore[attr-defined]
    return renamed
