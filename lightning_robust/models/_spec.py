"""How a method's network comes to be."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_robust.facts import DataFacts
from lightning_robust.models._build import build_model, check_model_name
from lightning_robust.models._head import find_head


class NetworkSpec:
    """A method's arguments about its network, and the one place that acts on them: make, freeze, adapt."""

    def __init__(
        self,
        model: str | nn.Module,
        *,
        pretrained: bool = False,
        options: Mapping[str, Any] | None = None,
        freeze_backbone: bool = False,
        head: str | None = None,
    ) -> None:
        if isinstance(model, str):
            check_model_name(model, pretrained=pretrained)
        elif not isinstance(model, nn.Module):
            raise TypeError(f"`model` is a {type(model).__name__}. Pass an nn.Module or the name of a network.")
        elif pretrained or options:
            raise ValueError("`pretrained` and `model_options` apply to a network given by name. Leave them out.")
        self.name = model if isinstance(model, str) else None
        self.pretrained, self.options = pretrained, dict(options or {})
        self.freeze_backbone, self.head = freeze_backbone, head
        self.is_built = False
        #: The input shape and the number of outputs that a named network was made for.
        self.sizes: tuple[tuple[int, ...], int] | None = None

    @property
    def has_layers(self) -> bool:
        """False while a named network waits for the data."""
        return self.name is None or self.sizes is not None

    def build(
        self,
        network: nn.Module,
        facts: DataFacts,
        adapt: Callable[[nn.Module], nn.Module],
        *,
        inherit: Callable[[nn.Module], nn.Module],
        dtype: torch.dtype,
        download: bool,
    ) -> nn.Module:
        """`network` itself if it is built and fits `facts`; else the network, frozen as asked and adapted.

        `inherit` repeats on a newly made network what earlier methods did to the one whose weights it will take.
        """
        if self.name is not None and (sizes := (facts.input_shape, facts.num_classes)) != self.sizes:
            options = {"pretrained": self.pretrained, **self.options}
            network = inherit(build_model(self.name, *sizes, download=download, **options).to(dtype))
            self.sizes, self.is_built = sizes, False
        if not self.is_built:
            if self.freeze_backbone:
                network.requires_grad_(False)
                find_head(network, self.head).requires_grad_(True)
            network = adapt(network)
            self.is_built = True
        return network

    def set_modes(self, network: nn.Module, training: bool) -> None:
        """Keep a frozen backbone in eval mode, whatever the mode of the head."""
        if self.freeze_backbone and self.is_built:
            network.eval()
            find_head(network, self.head).train(training)
