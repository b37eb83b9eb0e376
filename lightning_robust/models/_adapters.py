"""Fine-tuning that trains few weights and leaves the rest of a network as it was."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_robust._checks import number, whole_number
from lightning_robust.models._head import find_heads, is_adapted
from lightning_robust.models._hugging_face import require_extra


class Adapter(ABC):
    """Says which weights train beside the head. Pass one to any method as `adapter`, or call `apply` yourself."""

    def apply(self, network: nn.Module, *, head: str | None = None) -> nn.Module:
        """Freeze `network` in place, but for this adapter's weights and the head, and return it.

        A language model's head is as large as its vocabulary and often is its embedding, so it stays frozen.
        """
        heads, scores_tokens = _task_layers(network, head)
        inside = {layer for part in heads for layer in part.modules()}
        layers = {name: layer for name, layer in network.named_modules() if name and layer not in inside}
        weights = self.add_weights(network, layers)
        network.requires_grad_(False)
        for weight in weights:
            weight.requires_grad_(True)
        nn.ModuleList(heads).requires_grad_(not scores_tokens)
        return network

    @abstractmethod
    def add_weights(self, network: nn.Module, layers: dict[str, nn.Module]) -> list[nn.Parameter]:
        """Add or choose the weights to train among `layers`, which are all but the head's, by name."""


class LoRA(Adapter):
    """Low-rank adaptation (Hu et al., 2022) through peft: a layer's weight W acts as W + (alpha / rank)·BA.

    Args:
        rank: The rank r of each update.
        alpha: Scales the updates; twice the rank by default.
        dropout: The dropout on an update's input.
        targets: The layers to adapt, by the ends of their names, such as ``["query", "value"]``. By default every
            linear layer but the head; in a network with none, every ungrouped convolution.
    """

    def __init__(
        self, *, rank: int = 8, alpha: float | None = None, dropout: float = 0.0, targets: Sequence[str] | None = None
    ) -> None:
        require_extra("peft", "LoRA")
        self.rank = whole_number("rank", rank)
        self.alpha = None if alpha is None else number("alpha", alpha, above=0)
        self.dropout = number("dropout", dropout, at_least=0, below=1)
        self.targets = None if targets is None else [targets] if isinstance(targets, str) else list(targets)

    def add_weights(self, network: nn.Module, layers: dict[str, nn.Module]) -> list[nn.Parameter]:
        from peft import LoraConfig, inject_adapter_in_model

        alpha = self.alpha or 2 * self.rank
        if present := adapted_layers(network):
            if any(_settings(layer) != (self.rank, alpha) for layer in present):
                raise ValueError("The network has other adapters already. Leave out `adapter`, or merge those first.")
            return adapter_weights(network)
        # peft takes a list for the ends of names, and a text for a pattern of whole ones.
        pattern = "|".join(name.replace(".", r"\.") for name in self._choose(layers))
        config = LoraConfig(r=self.rank, lora_alpha=alpha, lora_dropout=self.dropout, target_modules=pattern)  # type: ignore[arg-type]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            inject_adapter_in_model(config, network)
        for layer in layers.values():
            # Each would read a layer's weight without calling the layer, and so pass its adapter by.
            if isinstance(layer, nn.TransformerEncoderLayer):
                layer.activation_relu_or_gelu = 0
            if hasattr(layer, "qkv_bias_separate"):
                layer.qkv_bias_separate = True  # type: ignore[assignment]
        return adapter_weights(network)

    def _choose(self, layers: dict[str, nn.Module]) -> list[str]:
        # nn.MultiheadAttention never calls its `out_proj`.
        unused = {layer.out_proj for layer in layers.values() if isinstance(layer, nn.MultiheadAttention)}
        linear = [
            name
            for name, layer in layers.items()
            if (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D") and layer not in unused
        ]
        convolutions = [
            name for name, layer in layers.items() if isinstance(layer, nn.Conv1d | nn.Conv2d) and layer.groups == 1
        ]
        if not (known := linear + convolutions):
            raise ValueError("The network has no layer to adapt beside its head. Leave out `adapter`.")
        if self.targets is None:
            return linear or convolutions
        matches = {target: [name for name in known if f".{name}".endswith(f".{target}")] for target in self.targets}
        if not matches or not all(matches.values()):
            unknown = [target for target, names in matches.items() if not names]
            ends = sorted({name.rpartition(".")[2] for name in known})
            raise ValueError(f"LoRA's `targets` {unknown} match no layer beside the head. Use: {', '.join(ends)}.")
        return [name for names in matches.values() for name in names]


class BiasOnly(Adapter):
    """Train the biases and the head (BitFit; Ben Zaken et al., 2022).

    >>> network = BiasOnly().apply(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 3)))
    >>> [name for name, weight in network.named_parameters() if weight.requires_grad]
    ['0.bias', '1.weight', '1.bias']
    """

    def add_weights(self, network: nn.Module, layers: dict[str, nn.Module]) -> list[nn.Parameter]:
        own = (item for layer in layers.values() for item in layer.named_parameters(recurse=False))
        if not (biases := [weight for name, weight in own if name.endswith("bias")]):
            raise ValueError("The network has no biases beside its head's. Use LoRA, or `freeze_backbone=True`.")
        return biases


def adapted_layers(network: nn.Module) -> list[Any]:
    """The layers that peft has wrapped, for this library or for the user."""
    return [layer for layer in network.modules() if is_adapted(layer)]


def adapter_weights(network: nn.Module) -> list[nn.Parameter]:
    return [
        weight
        for layer in adapted_layers(network)
        for name, weight in layer.named_parameters()
        if name.partition(".")[0] in layer.adapter_layer_names
    ]


@contextmanager
def without_adapters(network: nn.Module) -> Iterator[None]:
    """Inside the block, the layers that peft has wrapped compute what they did before."""
    layers = [layer for layer in adapted_layers(network) if not layer.disable_adapters]
    # peft's public switch also sets `requires_grad`, which a sharded network reads in its first pass.
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def merge_adapters(network: nn.Module) -> None:
    """Add each update to its layer's weight, and put the plain layer back, in place."""
    for name, layer in list(network.named_modules()):
        if is_adapted(wrapped := layer):
            wrapped.merge()  # type: ignore[operator]
            network.set_submodule(name, wrapped.get_base_layer())  # type: ignore[operator]


def _settings(layer: Any) -> tuple[Any, Any]:
    return getattr(layer, "r", {}).get("default"), getattr(layer, "lora_alpha", {}).get("default")


def _task_layers(network: Any, head: str | None) -> tuple[list[nn.Module], bool]:
    """The layers that belong to the task, and whether they score tokens."""
    if head is None and hasattr(network, "get_output_embeddings"):
        if (embeddings := network.get_output_embeddings()) is not None:
            return [embeddings], True
        # All that a `transformers` model puts on its base may be new, not only the last layer.
        if (base := getattr(network, "base_model", network)) is not network:
            return [layer for layer in network.children() if layer is not base], False
    return find_heads(network, head), False
