"""Weights that are unfrozen in mid-run."""

from collections.abc import Callable, Iterable

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from lightning_robust._distributed import world_size


def add_thawed(
    optimizer: Optimizer, weights: list[nn.Parameter], thawed: set[nn.Parameter], make: Callable[[Iterable], Optimizer]
) -> None:
    """Put `thawed` where they would be had `make` been given all of `weights` at the start.

    They join a group rather than form one, so schedulers need not know, and a resumed run finds the same order.
    """
    group_of = {weight: group for group in optimizer.param_groups for weight in group["params"]}
    if not (thawed := thawed - group_of.keys()):
        return
    for planned in make(weights).param_groups:
        if not (new := [weight for weight in planned["params"] if weight in thawed]):
            continue
        home = next((group_of[weight] for weight in planned["params"] if weight in group_of), None)
        if home is None:
            optimizer.add_param_group({**planned, "params": new})
        else:
            place = {weight: index for index, weight in enumerate(planned["params"])}
            home["params"][:] = sorted([*home["params"], *new], key=lambda weight: place.get(weight, len(place)))


def average_gradients(weights: Iterable[nn.Parameter]) -> None:
    """DDP ignores the weights that were frozen when it was set up, so each rank would train its own."""
    for weight in weights:
        if weight.grad is not None:
            dist.all_reduce(weight.grad.div_(world_size()))
