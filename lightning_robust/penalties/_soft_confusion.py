"""What each sample of a batch adds to the soft confusion matrix."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._distributed import world_size

_ENTRIES_PER_CHUNK = 2**22


class Memberships(NamedTuple):
    """Sample ``samples[m]`` belongs to class ``classes[m]`` with ``shares[m]``: one entry per non-zero label."""

    samples: Tensor
    classes: Tensor
    shares: Tensor

    @classmethod
    def of(cls, target: Tensor, dtype: torch.dtype) -> "Memberships":
        if target.ndim == 1:
            return cls(torch.arange(len(target), device=target.device), target, torch.ones_like(target, dtype=dtype))
        samples, classes = (target > 0).nonzero(as_tuple=True)
        return cls(samples, classes, target.detach()[samples, classes].to(dtype))

    def chunks(self, num_classes: int) -> Iterator["Memberships"]:
        """Pieces of bounded size, since labels that are soft everywhere have B·K entries of K values each."""
        size = max(1, _ENTRIES_PER_CHUNK // num_classes)
        return (Memberships(*piece) for piece in zip(*(column.split(size) for column in self), strict=True))


def soft_confusions(logits: Tensor, classes: Tensor, margin: float) -> Tensor:
    """σ(margin + z_i − z_j)·S_i for every i, where j is the row's class and S the softmax over the others."""
    own = classes[:, None]
    return (logits - (logits.gather(1, own) - margin)).sigmoid() * logits.scatter(1, own, -torch.inf).softmax(1)


def add_to_rows(total: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """``total[rows] += values`` with repeats, summed in an order that is the same on every rank."""
    if total.device.type == "cuda":
        return total.index_put_((rows,), values, accumulate=True)
    return total.index_add_(0, rows, values)


def gather_batches(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The detached logits and labels of all ranks, whose batches may differ in size and in being soft."""
    num_classes = logits.shape[1]
    layouts = _all_gather(torch.tensor([len(logits), target.ndim], device=logits.device))
    sizes, ranks_of_labels = torch.stack(layouts).T.tolist()
    is_soft = max(ranks_of_labels) == 2
    if target.ndim == 1:
        target = F.one_hot(target, num_classes) if is_soft else target[:, None]
    message = F.pad(torch.cat([logits, target.to(logits.dtype)], 1).detach(), (0, 0, 0, max(sizes) - len(logits)))
    joined = torch.cat([part[:size] for part, size in zip(_all_gather(message), sizes, strict=True)])
    return joined[:, :num_classes], joined[:, num_classes:] if is_soft else joined[:, num_classes].long()


def _all_gather(tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(world_size())]
    dist.all_gather(parts, tensor)
    return parts
