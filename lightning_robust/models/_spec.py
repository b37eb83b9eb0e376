"""How a method's network comes to be."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_robust.facts import DataFacts
from lightning_robust.models._build import UnbuiltNetwork, build_model, check_model_name
from lightning_robust.models._head import find_heads
from lightning_robust.tasks import Task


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
        self.is_built = self.last_head_only = False
        #: The input shape and the number of outputs that a named network was made for.
        self.sizes: tuple[tuple[int, ...], int] | None = None

    def build(
        self,
        network: nn.Module,
        facts: DataFacts,
        adapt: Callable[[nn.Module], nn.Module],
        *,
        inherit: Callable[[nn.Module], nn.Module],
        dtype: torch.dtype,
        download: bool,
        has_whole_images: bool,
        task: Task,
    ) -> nn.Module:
        """`network` itself if it is built and fits `facts`; else the network, frozen as asked and adapted.

        `inherit` repeats on a newly made network what earlier methods did to the one whose weights it will take.
        `has_whole_images` says that images of the network's own size still need their published crop.
        """
        if not self.is_built and self.sizes is None and not isinstance(network, UnbuiltNetwork):
            self.name = None  # A subclass has put its own network in place of the named one.
        if self.name is not None and (sizes := (facts.input_shape, facts.num_classes)) != self.sizes:
            options: dict[str, Any] = {"pretrained": self.pretrained, **self.options}
            if self.pretrained and has_whole_images:
                options.setdefault("preprocessing", "published")
            shape, width = task.network_input_shape(sizes[0]), task.num_outputs(sizes[1])
            network = inherit(build_model(self.name, shape, width, download=download, **options).to(dtype))
            self.sizes, self.is_built = sizes, False
        if not self.is_built:
            if self.last_head_only and self.head is None and len(heads := _heads(network)) > 1:
                self.head = next(name for name, layer in network.named_modules() if layer is heads[-1])
            if self.freeze_backbone:
                network.requires_grad_(False)
                nn.ModuleList(find_heads(network, self.head)).requires_grad_(True)
            network = adapt(network)
            self.is_built = True
        return network

    def keep_to_last_head(self, network: nn.Module) -> None:
        """Treat only the last of several heads as the head, as checkpoints of the first format did."""
        self.last_head_only = True
        if self.name is not None and self.head is None and len(_heads(network)) > 1:
            self.sizes = None

    def set_modes(self, network: nn.Module, training: bool) -> None:
        """Keep a frozen backbone in eval mode, whatever the mode of the head."""
        if self.freeze_backbone and self.is_built:
            network.eval()
            for head in find_heads(network, self.head):
                head.train(training)


def _heads(network: nn.Module) -> list[nn.Module]:
    try:
        return find_heads(network)
    except ValueError:  # Most methods need no head.
        return []
