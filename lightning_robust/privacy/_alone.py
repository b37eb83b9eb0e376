"""The general route: each record goes through the network and the criterion alone, which is sound for any of them."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lightning_robust._labels import unwrap_logits
from lightning_robust._precision import at_least_fp32
from lightning_robust.batch import call_network, map_inputs, select_inputs
from lightning_robust.losses._base import CrossEntropyLoss, LossFunction, per_sample_losses
from lightning_robust.tasks import Task
from lightning_robust.tasks._names import NAMED


class Outputs(nn.Module):
    """From inputs to the outputs that a criterion takes: as `task` reads them, or without one as they come."""

    def __init__(self, network: nn.Module, task: Task | None) -> None:
        super().__init__()
        self.network, self.task = network, task

    def forward(self, inputs: Any) -> Tensor:
        if self.task is None:
            return unwrap_logits(call_network(self.network, inputs))
        return self.task.outputs(self.network, inputs)


def copied(inputs: Any) -> Any:
    """For a network that may edit its inputs."""
    return map_inputs(Tensor.clone, inputs)


def is_row_wise(criterion: LossFunction) -> bool:
    """Whether the criterion is one of this library's defaults, which need no trial."""
    task = getattr(criterion, "__self__", None)
    return type(criterion) is CrossEntropyLoss or (type(task) in NAMED.values() and criterion == task.losses)  # type: ignore[union-attr]


def losses_alone(criterion: LossFunction, logits: Tensor, target: Tensor) -> Tensor:
    """The criterion's losses ``(B,)``, computed so that none can depend on another record."""
    if is_row_wise(criterion):
        return criterion(logits, target)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.vmap(lambda row, label: criterion(row[None], label[None]).sum())(logits, target)
    except RuntimeError:
        return losses_in_turn(criterion, logits, target)


def losses_in_turn(criterion: LossFunction, logits: Tensor, target: Tensor) -> Tensor:
    pairs = zip(logits.split(1), target.split(1), strict=True)
    return torch.cat([per_sample_losses(criterion, row, label) for row, label in pairs])


def gradients_alone(
    outputs: Outputs, criterion: LossFunction, parameters: Mapping[str, Tensor], inputs: Any, target: Tensor
) -> dict[str, Tensor]:
    """Each record's gradient ``(B, ...)`` for `parameters`: vectorised if torch can, else in a loop."""

    def loss(logits: Tensor, label: Tensor) -> Tensor:
        # A network that ends in `squeeze()` loses the batch axis of a single record.
        logits = logits if logits.shape[:1] == (1,) else logits[None]
        return criterion(at_least_fp32(logits), label[None]).sum()

    def functional_loss(wanted: dict[str, Tensor], record: Any, label: Tensor) -> Tensor:
        weights = {f"network.{name}": weight for name, weight in (detached | wanted).items()}
        return loss(functional_call(outputs, weights, (map_inputs(lambda row: row[None].clone(), record),)), label)

    model = outputs.network
    detached = {name: value.detach() for name, value in model.named_parameters() if value.requires_grad}

    # `functional_call` cannot put the weights back into a layer that is registered under two names.
    if len(list(model.modules())) == len(list(model.named_modules(remove_duplicate=False))):
        vectorised = torch.vmap(torch.func.grad_and_value(functional_loss), (None, 0, 0), randomness="different")
        try:
            # torch warns of each operation for which it falls back to a loop of its own.
            with warnings.catch_warnings(action="ignore"):
                rows, losses = vectorised({name: detached[name] for name in parameters}, inputs, target)
            # Otherwise the network also holds a weight in a list or a closure, and that use would get no gradient.
            if not losses.requires_grad:
                return rows
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, NotImplementedError):
            pass
    rows = {name: value.new_zeros(len(target), *value.shape) for name, value in parameters.items()}
    for index, label in enumerate(target):
        if (value := loss(outputs(copied(select_inputs(inputs, slice(index, index + 1)))), label)).requires_grad:
            grads = torch.autograd.grad(value, list(parameters.values()), allow_unused=True)
            for row, grad in zip(rows.values(), grads, strict=True):
                if grad is not None:
                    row[index] = grad.to_dense()
    return rows
