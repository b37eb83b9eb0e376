"""A network with a linear map on its logits, for when its own last layer cannot take a repair."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_robust._labels import unwrap_logits


class AdjustedLogits(nn.Module):
    """Takes and returns what `network` does. The map starts as the identity."""

    def __init__(self, network: nn.Module, outputs: int) -> None:
        super().__init__()
        self.network, self.training = network, network.training
        like = next((weight for weight in network.parameters() if weight.is_floating_point()), torch.empty(0))
        self.adjustment = nn.utils.skip_init(nn.Linear, outputs, outputs, device=like.device, dtype=like.dtype)
        nn.init.eye_(self.adjustment.weight)
        nn.init.zeros_(self.adjustment.bias)

    def get_classifier(self) -> nn.Module:
        return self.adjustment

    def forward(self, inputs: Any = None, **named: Any) -> Any:
        # Not `*args`, to which torch.export cannot give a dynamic batch size.
        returned = self.network(**named) if inputs is None else self.network(inputs, **named)
        logits = unwrap_logits(returned)
        adjusted = self.adjustment(logits.reshape(-1, self.adjustment.in_features)).view(logits.shape)
        if isinstance(returned, Tensor):
            return adjusted
        if isinstance(returned, tuple):
            return returned._replace(logits=adjusted)  # type: ignore[attr-defined]
        returned = copy.copy(returned)
        fields: Any = returned if isinstance(returned, Mapping) else vars(returned)
        fields["logits"] = adjusted
        return returned
