"""Finding a network's head, whose input is what this library calls the features."""

import difflib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from lightning_robust._passes import uncompiled
from lightning_robust.batch import call_network


def find_layer(model: nn.Module, name: str) -> nn.Module:
    """The submodule called `name`. An unknown name is answered with the closest ones."""
    layers = {key: layer for key, layer in model.named_modules() if key}
    # A timm network sits under `backbone` and a compiled one under `_orig_mod`; users may leave those out.
    for prefix in ("", "backbone.", "_orig_mod.", "_orig_mod.backbone."):
        if prefix + name in layers:
            return layers[prefix + name]
    closest = difflib.get_close_matches(name, layers, n=12, cutoff=0)
    raise ValueError(f"The network has no layer named {name!r}. Its closest layers are: {', '.join(closest)}.")


def find_heads(model: nn.Module, name: str | None = None) -> list[nn.Module]:
    """As :func:`find_head`, but all of them where ``get_classifier()`` returns several, as distilled networks' does."""
    if name is not None:
        return [find_layer(model, name)]
    get_classifier = getattr(model, "get_classifier", None)
    declared = get_classifier() if callable(get_classifier) else None
    if isinstance(declared, nn.Module):
        return [declared]
    parts = declared if isinstance(declared, tuple | list) else [model]
    parts = [
        each for part in parts for each in (part if isinstance(part, nn.ModuleList) else [part]) if each is not None
    ]
    linears = [list(_linear_layers(part)) for part in parts]
    if not any(linears):
        raise ValueError(
            f"Cannot find the head of {type(model).__name__}: it has no `get_classifier()` and no nn.Linear. "
            "Name its last layer with `head=`."
        )
    return [found[-1] for found in linears if found]


def is_adapted(layer: nn.Module) -> bool:
    """Whether `layer` is peft's wrapper around another."""
    return hasattr(layer, "get_base_layer") and hasattr(layer, "adapter_layer_names")


def _linear_layers(layer: Any) -> Iterator[nn.Module]:
    """An adapted layer counts as one, without the small ones inside it."""
    if isinstance(layer.get_base_layer() if is_adapted(layer) else layer, nn.Linear):
        yield layer
    for child in () if is_adapted(layer) else layer.children():
        yield from _linear_layers(child)


def find_head(model: nn.Module, name: str | None = None) -> nn.Module:
    """The layer called `name` if given, else ``model.get_classifier()``, else the last ``nn.Linear``.

    >>> find_head(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))).out_features
    3
    """
    *others, head = find_heads(model, name)
    if others:
        warnings.warn(
            f"The network has {len(others) + 1} heads, and features and class vectors are read from the last one "
            "alone. Choose one with `head=` to silence this.",
            stacklevel=1,
        )
    return head


@contextmanager
def recording_inputs(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the first argument of every call of `layer` made inside the block."""
    seen: list[Tensor] = []

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        seen.append(args[0] if args else next(iter(kwargs.values())))

    with layer.register_forward_pre_hook(record, with_kwargs=True), uncompiled():
        yield seen


def forward_with_features(model: nn.Module, inputs: Any, *, head: str | None = None) -> tuple[Tensor, Tensor]:
    """Logits ``(B, K)`` and the head's input ``(B, D)`` from one forward pass."""
    with recording_inputs(find_head(model, head)) as seen:
        logits = call_network(model, inputs)
    if not seen:
        raise ValueError("The layer taken for the network's head was never called. Name the head with `head=`.")
    return logits, seen[-1].flatten(1)
