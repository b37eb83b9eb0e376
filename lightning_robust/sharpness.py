"""The network at the worst weights nearby: the inner step of SAM and its relatives."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import CheckpointFunction

from lightning_robust._checks import number
from lightning_robust._passes import recomputing_through, spare_statistics
from lightning_robust._sharding import is_sharded

__all__ = ["PerturbedNetwork", "perturb", "weight_gradients"]

T = TypeVar("T")

_REENTRANT = (
    "The network uses reentrant activation checkpointing, which hides its weights from the inner gradient of a "
    "weight perturbation (SAM, FairSAM, AWP). Pass `use_reentrant=False` to `checkpoint`."
)


class PerturbedNetwork:
    """`model` with `offsets` added to the named weights. Gradients reach the model's own parameters.

    The model is never changed in place: autocast's cache of cast weights would hide such a change. Activation
    checkpointing recomputes at the same perturbed weights.

    Args:
        model: The network.
        offsets: What to add to each parameter, by its name in ``model.named_parameters()``.
        finite: A boolean scalar. If false, the offsets are ignored and the gradient comes out non-finite,
            so that a gradient scaler skips the step without the overflow reaching BatchNorm's statistics.
    """

    def __init__(self, model: nn.Module, offsets: Mapping[str, Tensor], *, finite: Tensor | None = None) -> None:
        self.model = model
        parameters = dict(model.named_parameters())
        weights, steps = [parameters[name] for name in offsets], list(offsets.values())
        if finite is not None and not (finite.device.type == "cpu" and finite):
            steps = [torch.where(finite, step, 0.0) for step in steps]
        moved = [weight + step for weight, step in zip(weights, steps, strict=True)]
        if finite is not None and moved and moved[0].requires_grad:
            moved[0].register_hook(lambda gradient: gradient * torch.where(finite, 1.0, torch.nan))
        self._weights = {f"model.{name}": weight for name, weight in zip(offsets, moved, strict=True)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(lambda: self.model(*args, **kwargs))

    def run(self, function: Callable[[], T]) -> T:
        """Call `function` while the model holds the perturbed weights, for code that reads them directly."""
        with recomputing_through(self._recompute), patch.object(CheckpointFunction, "apply", _refuse_reentrant):
            return functional_call(_Holder(self.model), self._weights, (function,))

    def _recompute(self, function: Callable[[], T]) -> T:
        with spare_statistics(self.model):
            return self.run(function)


def weight_gradients(model: nn.Module, loss: Tensor, *, retain_graph: bool = False) -> dict[str, Tensor]:
    """The gradient of `loss` for each trainable weight it reaches. Leaves ``.grad`` and DDP alone."""
    if is_sharded(model):
        raise ValueError(
            "FSDP hides a network's weights from an inner gradient. Use DDP, or the class SAM, FairSAM or GroupSAM "
            "under ModelParallelStrategy."
        )
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    # Activation checkpointing runs layers again in here.
    with spare_statistics(model), torch.autocast(loss.device.type, enabled=False):
        try:
            found = torch.autograd.grad(loss, list(weights.values()), retain_graph=retain_graph, allow_unused=True)
        except RuntimeError as error:
            if "use_reentrant" in str(error):
                raise ValueError(_REENTRANT) from error
            raise
    # A sparse embedding's gradient lists a row once for each use, so its norm needs the dense form.
    return {name: gradient.to_dense() for name, gradient in zip(weights, found, strict=True) if gradient is not None}


def perturb(model: nn.Module, loss: Tensor, rho: float, *, retain_graph: bool = False) -> PerturbedNetwork:
    """The network at w + ρ·∇loss/‖∇loss‖, with one norm over all trainable weights.

    The scale of `loss` does not matter, so under fp16 pass the scaled loss. `retain_graph` keeps
    `loss` differentiable afterwards.

    >>> model, inputs = nn.Linear(3, 2), torch.ones(4, 3)
    >>> perturb(model, model(inputs).square().mean(), rho=0.05)(inputs).shape
    torch.Size([4, 2])
    """
    rho = number("rho", rho, at_least=0)
    gradients = weight_gradients(model, loss, retain_graph=retain_graph)
    norm = torch.nn.utils.get_total_norm(list(gradients.values()))
    scale = torch.where(norm > 0, rho / norm, 0.0)
    offsets = {name: gradient * scale for name, gradient in gradients.items()}
    return PerturbedNetwork(model, offsets, finite=norm.isfinite())


def _refuse_reentrant(*_: Any) -> None:
    raise ValueError(_REENTRANT)


class _Holder(nn.Module):
    """Lets `functional_call` swap a model's weights around any function, not only its forward."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], T]) -> T:
        return function()
