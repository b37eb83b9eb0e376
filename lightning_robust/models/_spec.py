"""How a method's network comes to be."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from lightning_robust._checks import number, one_of
from lightning_robust.facts import DataFacts
from lightning_robust.models._adapters import Adapter, adapted_layers, adapter_weights
from lightning_robust.models._build import UnbuiltNetwork, build_model, check_model_name
from lightning_robust.models._builtin import BUILT_IN
from lightning_robust.models._cosine import use_cosine_head
from lightning_robust.models._head import find_heads
from lightning_robust.models._hugging_face import is_hugging_face, modality_of
from lightning_robust.models._identity import frozen_digests
from lightning_robust.models._segmenter import Segmenter
from lightning_robust.tasks import Task

_COSINE_SCALE = 25.0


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
        adapter: Adapter | None = None,
        checkpoint_weights: str = "all",
        cosine_head: bool | float = False,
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
        self.adapter = adapter
        scale = _COSINE_SCALE if cosine_head is True else cosine_head
        self.cosine_scale = None if scale is False else number("cosine_head", scale, above=0)
        self.leaves_out_base = one_of("checkpoint_weights", checkpoint_weights, ("all", "trained")) == "trained"
        self._check_base()
        #: The digests of the frozen weights as they were given, if checkpoints are to leave those out.
        self.base_digests: frozenset[str] = frozenset()
        #: The name of the task whose head a Hugging Face network gets, if not the method's own.
        self.task: str | None = None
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
        is_base = self.name is None
        if self.name is not None and (sizes := self._sizes(self.name, facts, task)) != self.sizes:
            options: dict[str, Any] = {"pretrained": self.pretrained, **self.options}
            make: Callable[..., nn.Module] = build_model
            if is_hugging_face(self.name):
                options["task"] = self.task or task.name
            elif task.name == "segmentation":
                make = Segmenter
            elif self.pretrained and has_whole_images:
                options.setdefault("preprocessing", "published")
            shape, width = task.network_input_shape(sizes[0]), task.num_outputs(sizes[1])
            network = inherit(make(self.name, shape, width, download=download, **options).to(dtype))
            self.sizes, self.is_built, is_base = sizes, False, download
        if not self.is_built:
            if self.last_head_only and self.head is None and len(heads := _heads(network)) > 1:
                self.head = next(name for name, layer in network.named_modules() if layer is heads[-1])
            self._freeze(network)
            if self.leaves_out_base and is_base:
                self.base_digests = frozenset(frozen_digests(network).values())
            network = adapt(self.with_own_head(network))
            self.is_built = True
        return network

    def with_own_head(self, network: nn.Module) -> nn.Module:
        """`network`, with a cosine head if one was asked for."""
        scale = self.cosine_scale
        return network if scale is None else use_cosine_head(network, head=self.head, scale=scale)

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
            for layer in adapted_layers(network):
                getattr(layer, "lora_dropout", nn.Identity()).train(training)

    def _check_base(self) -> None:
        if not isinstance(self.adapter, Adapter | None):
            raise TypeError(f"`adapter` is {self.adapter!r:.80}. Pass models.LoRA() or models.BiasOnly().")
        is_random = self.name is not None and not self.pretrained
        if self.adapter is not None and is_random and self.name not in (*BUILT_IN, "auto"):
            warnings.warn(
                f"The adapter is put on random weights. Pass `pretrained=True` for {self.name!r}.", stacklevel=1
            )
        if self.leaves_out_base and (is_random or self.options.get("small_stem")):
            raise ValueError(
                "checkpoint_weights='trained' leaves out the frozen weights, and random ones could not be had again. "
                "Pass `pretrained=True` and no `small_stem`, or leave it out."
            )

    def _sizes(self, name: str, facts: DataFacts, task: Task) -> tuple[tuple[int, ...], int]:
        # A text has no shape, and a language model has a head of its own.
        if is_hugging_face(name) and modality_of(name, self.options.get("revision")) == "text":
            return (), 1 if (self.task or task.name) == "causal_lm" else task.num_classes or facts.num_classes
        return facts.input_shape, facts.num_classes

    def _freeze(self, network: nn.Module) -> None:
        if self.adapter is not None:
            self.adapter.apply(network, head=self.head)
        elif self.freeze_backbone:
            adapters = [weight for weight in adapter_weights(network) if weight.requires_grad]
            network.requires_grad_(False)
            nn.ParameterList(adapters).requires_grad_(True)
            nn.ModuleList(find_heads(network, self.head)).requires_grad_(True)


def _heads(network: nn.Module) -> list[nn.Module]:
    try:
        return find_heads(network)
    except ValueError:  # Most methods need no head.
        return []
