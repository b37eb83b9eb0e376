"""FairSAM's sample weights: each group gets the same total, and within it sharper samples get more."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from lightning_robust._checks import number
from lightning_robust._passes import forked_rng, frozen_statistics
from lightning_robust.batch import map_inputs
from lightning_robust.losses._base import CrossEntropyLoss, per_sample_losses

_SMALLEST_SLOPE = 1e-4


def group_slots(groups: Tensor, count: int) -> Tensor:
    """Renumber any group ids of `count` samples to lie below `count`, without waiting for the device."""
    if groups.shape != (count,):
        raise ValueError(f"Got {count} samples and groups of shape {tuple(groups.shape)}. Pass one group per sample.")
    groups = groups.long().contiguous()
    return torch.searchsorted(groups.sort().values, groups)


def group_totals(values: Tensor, groups: Tensor) -> Tensor:
    """For each sample, the sum of `values` over its group."""
    slots = group_slots(groups, len(values))
    return torch.zeros_like(values).index_add(0, slots, values)[slots]


def mean_of_group_means(losses: Tensor, groups: Tensor) -> Tensor:
    """The mean over the groups that occur of each one's mean loss."""
    weights = 1 / group_totals(torch.ones_like(losses, dtype=torch.float32), groups)
    return (weights * losses).sum() / weights.sum()


def fair_sample_weights(sharpness: Tensor, groups: Tensor, *, uniform_share: float = 0.5) -> Tensor:
    """Weights g, ``(B,)``, that sum to 1 within each group and carry no gradient.

    `uniform_share` of a group's weight is spread evenly, and the rest in proportion to `sharpness`.

    >>> fair_sample_weights(torch.tensor([1.0, 3.0, 7.0]), torch.tensor([0, 0, 1]))
    tensor([0.3750, 0.6250, 1.0000])
    """
    uniform_share = number("uniform_share", uniform_share, at_least=0, at_most=1)
    sharpness = _at_least_float32(sharpness.detach()).clamp(min=0)
    uniform = 1 / group_totals(torch.ones_like(sharpness), groups)
    totals = group_totals(sharpness, groups)
    return torch.where(totals == 0, uniform, sharpness / totals).lerp(uniform, uniform_share)


def first_order_sharpness(losses: Tensor, logits: Tensor, features: Tensor, rho: float, *, bias: bool = True) -> Tensor:
    """ℓ + ρ·‖∇ℓ‖ per sample, the gradient being that of a linear head. Costs no pass through the network.

    Args:
        losses: ``(B,)``, computed from `logits`. Their graph stays usable.
        logits: The head's output, ``(B, K)``.
        features: The head's input, ``(B, D)``.
        rho: The radius ρ of the ball of weights.
        bias: Whether the head has a bias.
    """
    rho = number("rho", rho, at_least=0)
    (slopes,) = torch.autograd.grad(losses.sum(), logits, retain_graph=True)
    # A sample's weight gradient is the outer product of its slopes and its features.
    feature_norms = (_at_least_float32(features.detach()).flatten(1).square().sum(1) + bias).sqrt()
    return losses.detach() + rho * _at_least_float32(slopes).norm(dim=1) * feature_norms


@torch.no_grad()
def second_order_sharpness(
    model: nn.Module,
    inputs: Any,
    target: Tensor,
    *,
    criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
    probe_std: float = 1e-3,
) -> Tensor:
    """Each sample's curvature over its slope along one random probe r of the weights, ``(B,)``.

    That is ``|ℓ(w+r) + ℓ(w−r) − 2ℓ(w)| / max(|ℓ(w+r) − ℓ(w−r)|, 1e-4)`` with r ~ N(0, `probe_std`²·I). The three
    passes run in fp32, share their dropout masks, and leave the network and the random stream as they were.
    """
    probe_std = number("probe_std", probe_std, above=0)
    criterion = CrossEntropyLoss() if criterion is None else criterion
    state = {name: _at_least_float32(value) for name, value in (*model.named_parameters(), *model.named_buffers())}
    with forked_rng(target.device):
        probe = {name: torch.randn_like(state[name]) for name, own in model.named_parameters() if own.requires_grad}

    def losses_at(step: float) -> Tensor:
        moved = {name: state[name].add(direction, alpha=step) for name, direction in probe.items()}
        with frozen_statistics(model), forked_rng(target.device), torch.autocast(target.device.type, enabled=False):
            logits = functional_call(model, {**state, **moved}, (map_inputs(_at_least_float32, inputs),))
            return per_sample_losses(criterion, logits, _at_least_float32(target))

    ahead, behind, here = losses_at(probe_std), losses_at(-probe_std), losses_at(0.0)
    return ((ahead - here) + (behind - here)).abs() / (ahead - behind).abs().clamp(min=_SMALLEST_SLOPE)


def _at_least_float32(values: Tensor) -> Tensor:
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values
