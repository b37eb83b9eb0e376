"""The source of a script that rebuilds a network with torch, and timm where the network is timm's."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from lightning_robust._precision import at_least_fp32
from lightning_robust.models import CosineHead, TimmClassifier
from lightning_robust.models._builtin import CentrePixels, ResidualBlock
from lightning_robust.models._pixels import resize_pixels

_HEADER = '''"""Rebuilds the exported network. `load()` returns it in eval mode; model.json says how to feed it."""

from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
'''
_LOAD = """def load():
    network = build()
    network.load_state_dict(torch.load(Path(__file__).with_name("weights.pt"), weights_only=True))
    return network.eval()
"""
# The constructors of these two need this library, so the script has its own; `forward` is copied.
_CONSTRUCTORS: dict[type, str] = {
    CosineHead: """class CosineHead(nn.Linear):
    def __init__(self, in_features, out_features, scale, norm_offset):
        super().__init__(in_features, out_features, bias=False)
        self.scale, self.norm_offset = scale, norm_offset
""",
    TimmClassifier: """class TimmClassifier(nn.Module):
    def __init__(self, size, channels, arguments, preprocessing, crop):
        import timm

        super().__init__()
        self.size, self.backbone = size, timm.create_model(**arguments)
        self.register_buffer("mean", torch.zeros(channels, 1, 1))
        self.register_buffer("std", torch.ones(channels, 1, 1))
        self.preprocessing, self.crop = preprocessing, crop
        self.register_buffer("always_crops", None if preprocessing == "resize" else torch.zeros(()))
""",
}


class NoScriptError(Exception):
    """The network has a layer whose code is the user's own."""


def network_script(network: nn.Module) -> str:
    """Follows what methods did to the network, such as a cosine head or GroupNorm in place of BatchNorm."""
    classes: dict[type, str] = {}
    lines = [f"network = {_expression(network, classes, 1)}"]
    # Layers inside a class are made by its constructor, so those replaced since then are set one by one.
    while True:
        body = "".join(f"    {line}\n" for line in [*lines, "return network"])
        script = "\n\n".join([_HEADER, *classes.values(), f"def build():\n{body}", _LOAD])
        replaced = [
            f"network.set_submodule({path!r}, {_expression(layer, classes, 1)})"
            for path, layer in _replaced_layers(build_from(script), network)
        ]
        if not replaced:
            return script
        if set(replaced) & set(lines):
            raise NoScriptError
        lines += replaced


def build_from(script: str) -> nn.Module:
    """The untrained network of a script that `network_script` has just written."""
    namespace: dict[str, Any] = {}
    try:
        exec(compile(script, "network.py", "exec"), namespace)
        return namespace["build"]()
    except (SyntaxError, NameError, TypeError, ValueError, AttributeError) as error:
        # Not every layer's repr is a call of its constructor.
        raise NoScriptError from error


def _expression(layer: Any, classes: dict[type, str], depth: int) -> str:
    kind = type(layer)
    if kind is nn.Sequential:
        indent = "    " * depth
        children = (
            f"{indent}    ({name!r}, {_expression(child, classes, depth + 1)}),\n"
            for name, child in layer._modules.items()
        )
        return f"nn.Sequential(OrderedDict([\n{''.join(children)}{indent}]))"
    if kind in _CONSTRUCTORS:
        classes[kind] = f"{_CONSTRUCTORS[kind]}\n{inspect.getsource(kind.forward)}"
    elif kind in (CentrePixels, ResidualBlock):
        classes[kind] = inspect.getsource(kind)
    if kind is TimmClassifier:
        classes[kind] = "\n\n".join([inspect.getsource(at_least_fp32), inspect.getsource(resize_pixels), classes[kind]])
        return f"TimmClassifier{(layer.size, len(layer.mean), layer.timm_arguments, layer.preprocessing, layer.crop)!r}"
    if kind is CosineHead:
        return f"CosineHead({layer.in_features}, {layer.out_features}, {layer.scale!r}, {layer.norm_offset!r})"
    if kind is ResidualBlock:
        return f"ResidualBlock({layer.conv1.in_channels}, {layer.conv1.out_channels})"
    if kind is CentrePixels:
        return f"CentrePixels({layer.mean!r}, {layer.std!r})"
    if kind.__module__.startswith("timm.") and kind.__name__ == "GroupNormAct":
        classes[kind] = "from timm.layers import GroupNormAct\n"
        return f"GroupNormAct({layer.num_channels}, {layer.num_groups}, {layer.eps!r}, {layer.affine})"
    if getattr(nn, kind.__name__, None) is kind and not layer._modules:
        return f"nn.{layer!r}"
    raise NoScriptError


def _replaced_layers(fresh: nn.Module, actual: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, layer in actual.named_children():
        made = fresh._modules.get(name)
        is_own = isinstance(layer, CosineHead)
        if (
            made is None
            or type(made).__name__ != type(layer).__name__
            or not (is_own or made.extra_repr() == layer.extra_repr())
        ):
            yield prefix + name, layer
        else:
            yield from _replaced_layers(made, layer, f"{prefix}{name}.")
