"""SAM's perturbation of a sharded network."""

from typing import Any

import torch
from torch import Tensor

from lightning_robust._passes import spare_statistics
from lightning_robust._sharding import reshard, whole


def backward_sharded(network: Any, loss: Tensor, *, retain_graph: bool = False) -> None:
    """One of several backward passes in a step."""
    # An earlier one has freed the weights outside the blocks, which a penalty may reach before the logits.
    network.unshard()
    with spare_statistics(network), torch.autocast(loss.device.type, enabled=False):
        loss.backward(retain_graph=retain_graph)


def perturb_shards(network: Any, loss: Tensor, rho: float) -> dict[Tensor, Tensor]:
    """Move the weights by ρ along the gradient of the ranks' mean `loss`, and return their earlier values.

    FSDP gives gradients only through ``.grad``, and gathers the weights again for the backward pass. So they move in
    place, and `restore_shards` comes after that pass.
    """
    reshard(network)
    accumulated = {weight: weight.grad for weight in network.parameters() if weight.requires_grad}
    network.zero_grad()
    backward_sharded(network, loss)
    reshard(network)
    gradients = {weight: weight.grad for weight in accumulated if weight.grad is not None}
    norm = whole(torch.nn.utils.get_total_norm(list(gradients.values())))
    scale = torch.where(norm > 0, rho / norm, 0.0)
    earlier = {weight: weight.detach().clone() for weight in gradients}
    with torch.no_grad():
        for weight, gradient in gradients.items():
            weight.add_(gradient * scale)
    for weight, gradient in accumulated.items():
        weight.grad = gradient
    # Autocast has kept casts of the weights as they were.
    torch.clear_autocast_cache()
    return earlier


@torch.no_grad()
def restore_shards(earlier: dict[Tensor, Tensor]) -> None:
    while earlier:
        weight, values = earlier.popitem()
        weight.copy_(values)
