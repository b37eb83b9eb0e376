"""Forward passes in the memory layout in which convolutions and pooling are fastest."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust.batch import map_inputs

_TRUSTED = ("torch.nn.", "torchvision.", "timm.", "lightning_robust.")


class ChannelsLast:
    """Gives a convolutional network its images with the channels last, if that `helps`."""

    def __init__(self, network: nn.Module, helps: bool) -> None:
        layers = [layer for layer in network.modules() if not list(layer.children())]
        # A layer with a kernel of its own may assume the usual layout.
        is_known = all(type(layer).__module__.startswith(_TRUSTED) for layer in layers)
        self._is_used = helps and is_known and any(isinstance(layer, nn.Conv2d) for layer in layers)

    def __call__(self, forward: Callable[[Any], Any], inputs: Any) -> Any:
        if self._is_used:
            try:
                return forward(map_inputs(_copied, inputs))
            except RuntimeError:
                # A network that calls `view` on its feature maps refuses the layout.
                self._is_used = False
        return forward(inputs)


def _copied(values: Tensor) -> Tensor:
    # Always a copy, so that a network that changes its input and then fails can be tried again.
    return values.clone(memory_format=torch.channels_last if values.ndim == 4 else torch.preserve_format)
