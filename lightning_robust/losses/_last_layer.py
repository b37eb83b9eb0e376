"""How steep each sample's loss is in the weights of the last layer, however many rows of it a sample takes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._passes import uncompiled

#: A layer, its input and its output.
Call = tuple[Any, Tensor, Tensor]


@contextmanager
def recording_layers(model: nn.Module) -> Iterator[list[Call]]:
    """Collect the last few calls of linear and convolutional layers made inside the block."""
    calls: list[Call] = []

    def record(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        # Enough to look past an auxiliary head, which the loss does not use.
        calls[:] = [*calls[-7:], (layer, args[0], output)]

    with ExitStack() as hooks, uncompiled():
        for layer in model.modules():
            if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1):
                hooks.enter_context(layer.register_forward_hook(record))
        yield calls


def last_layer_gradient_norms(losses: Tensor, calls: Sequence[Call]) -> Tensor:
    """‖∇ℓ‖ per sample, ``(B,)``, for the last of `calls` that `losses` depend on. Their graph stays usable."""
    for layer, features, output in reversed(calls):
        if output.requires_grad:
            (slopes,) = torch.autograd.grad(losses.sum(), output, retain_graph=True, allow_unused=True)
            if slopes is not None:
                with torch.autocast(losses.device.type, enabled=False):
                    return _norms(layer, features.detach().float(), slopes.float(), len(losses))
    raise ValueError(
        "Found no linear or convolutional last layer. Name it with `head=`, or use second_order sharpness."
    )


def _norms(layer: Any, features: Tensor, slopes: Tensor, count: int) -> Tensor:
    if isinstance(layer, nn.Conv2d):
        padding: Any = [size // 2 for size in layer.kernel_size] if layer.padding == "same" else layer.padding
        padding = 0 if padding == "valid" else padding
        features = F.unfold(features, layer.kernel_size, layer.dilation, padding, layer.stride).mT
        slopes = slopes.flatten(2).mT
    features, slopes = (own.reshape(count, -1, own.shape[-1]) for own in (features, slopes))
    if layer.bias is not None:
        features = F.pad(features, (0, 1), value=1.0)
    # The gradient is slopesᵀ·features. A vocabulary makes that large, and an image the Gram matrices.
    if features.shape[1] ** 2 < slopes.shape[2] * features.shape[2]:
        return ((slopes @ slopes.mT) * (features @ features.mT)).sum((1, 2)).clamp(min=0).sqrt()
    return torch.linalg.matrix_norm(slopes.mT @ features)
