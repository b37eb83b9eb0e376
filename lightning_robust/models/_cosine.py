"""A head that scores the angle between the features and each class vector."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import number
from lightning_robust.models._head import find_heads


class CosineHead(nn.Linear):
    """Logits ``scale · φ̂·w_k / (‖w_k‖ + norm_offset)`` for unit features φ̂. An nn.Linear without a bias.

    The result is in at least single precision, also under autocast: `scale` would magnify the rounding.

    >>> head = CosineHead(4, 3, scale=10.0)
    >>> round(head(5 * head.weight)[1, 1].item(), 3)
    10.0
    """

    def __init__(self, in_features: int, out_features: int, *, scale: float = 30.0, norm_offset: float = 0.0) -> None:
        super().__init__(in_features, out_features, bias=False)
        self.scale = number("scale", scale, above=0)
        self.norm_offset = number("norm_offset", norm_offset, at_least=0)

    def forward(self, features: Tensor) -> Tensor:
        precise = torch.promote_types(self.weight.dtype, torch.float32)
        with torch.autocast(features.device.type, enabled=False):
            weight = self.weight.to(precise)
            lengths = (weight.norm(dim=1, keepdim=True) + self.norm_offset).clamp_min(1e-6)
            return self.scale * F.linear(F.normalize(features.to(precise), dim=-1, eps=1e-6), weight / lengths)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scale={self.scale:g}, norm_offset={self.norm_offset:g}"


def use_cosine_head(
    model: nn.Module, *, head: str | None = None, scale: float = 30.0, norm_offset: float = 0.0
) -> nn.Module:
    """Put a :class:`CosineHead` in place of each linear head of `model`, keeping its weight and dropping its bias.

    Returns the network, which is `model` itself unless that is a bare nn.Linear.

    >>> type(use_cosine_head(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3)))[1]).__name__
    'CosineHead'
    """
    for linear in find_heads(model, head):
        model = _replace(model, linear, scale, norm_offset)
    return model


def _replace(model: nn.Module, linear: nn.Module, scale: float, norm_offset: float) -> nn.Module:
    if not isinstance(linear, nn.Linear):
        raise ValueError(
            f"A cosine head replaces an nn.Linear, but the network's head is a {type(linear).__name__}. "
            "Name its last linear layer with `head=`, or use another network."
        )
    with torch.device("meta"):
        cosine = CosineHead(linear.in_features, linear.out_features, scale=scale, norm_offset=norm_offset)
    cosine.weight = linear.weight  # type: ignore[assignment]
    cosine.train(linear.training)
    if not cosine.weight.any():
        # Some networks start their head at zero, where there is no angle.
        cosine.reset_parameters()
    if linear is model:
        return cosine
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if layer is linear:
            model.set_submodule(name, cosine)
    return model
