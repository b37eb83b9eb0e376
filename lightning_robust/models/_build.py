"""From a name to a network."""

import difflib
import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lightning_robust.models._builtin import BUILT_IN
from lightning_robust.models._hugging_face import HuggingFaceNetwork, is_hugging_face, require_extra
from lightning_robust.models._timm import TimmClassifier


class UnbuiltNetwork(nn.Module):
    """Stands in for a named network until the data says what shape it must have."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *inputs: Any, **named: Any) -> Tensor:
        raise RuntimeError(
            f"The network {self.name!r} is built once the data is known. Fit the module or load a checkpoint "
            "first, or pass `models.build_model(...)` as the model."
        )


def check_model_name(name: str, *, pretrained: bool = False) -> None:
    """Refuse a name that `build_model` would not know."""
    if name == "auto" or name in BUILT_IN:
        if pretrained:
            raise ValueError(f"The built-in {name!r} has no pretrained weights. Use a timm name, such as 'resnet18'.")
        return
    if is_hugging_face(name):
        require_extra("transformers", f"The network {name!r}")
        return
    import timm

    if not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")) and not timm.is_model(name):
        closest = difflib.get_close_matches(name, [*BUILT_IN, *timm.list_models()], n=5)
        raise ValueError(
            f"Unknown model {name!r}. Use {', '.join(BUILT_IN)}, a timm name, 'hf:<id>' or an nn.Module."
            + (f" Closest names: {', '.join(closest)}." if closest else "")
        )


def build_model(
    name: str,
    input_shape: Sequence[int],
    num_classes: int,
    *,
    pretrained: bool = False,
    download: bool = True,
    activation_checkpointing: bool = False,
    **options: Any,
) -> nn.Module:
    """Build ``linear``, ``mlp``, ``cnn``, ``strided_cnn``, ``resnet32``, a timm network or ``hf:<id>``.

    ``auto`` is ``cnn`` for images of at least 16 pixels and ``mlp`` otherwise. See :class:`TimmClassifier`
    for `pretrained`, `download` and the options of timm networks, and docs/hugging-face.md for those of Hugging Face's.
    With `activation_checkpointing`, both kinds compute their blocks again in the backward pass, to save memory.

    >>> import torch
    >>> build_model("mlp", (1, 8, 8), 10, hidden=[32])(torch.rand(5, 1, 8, 8)).shape
    torch.Size([5, 10])
    """
    check_model_name(name, pretrained=pretrained)
    if is_hugging_face(name):
        named = HuggingFaceNetwork(name, input_shape, num_classes, pretrained=pretrained, download=download, **options)
        if activation_checkpointing:
            named.backbone.activation_checkpointing_enable({"use_reentrant": False})
        return named
    if not len(input_shape):
        raise ValueError(
            f"{name!r} cannot read text. Name a model that can, with `pretrained=True`, such as "
            "'hf:sentence-transformers/all-MiniLM-L6-v2'."
        )
    if name == "auto":
        name = "cnn" if len(input_shape) == 3 and min(input_shape[1:]) >= 16 else "mlp"
    if name not in BUILT_IN:
        network = TimmClassifier(name, input_shape, num_classes, pretrained=pretrained, download=download, **options)
        if activation_checkpointing:
            network.backbone.set_grad_checkpointing()
        return network
    if activation_checkpointing:
        raise ValueError(f"`activation_checkpointing` is for timm and Hugging Face networks, and not for {name!r}.")
    accepted = list(inspect.signature(BUILT_IN[name]).parameters)[2:]
    if unknown := sorted(set(options) - set(accepted)):
        raise ValueError(f"{name!r} has no option {unknown[0]!r}. Its options: {', '.join(accepted) or 'none'}.")
    return BUILT_IN[name](input_shape, num_classes, **options)
