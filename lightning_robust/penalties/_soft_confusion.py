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

    def scaled(self, by_class: Tensor) -> "Memberships":
        return self._replace(shares=self.shares * by_class[self.classes])

    def chunks(self, num_classes: int) -> Iterator["Memberships"]:
        """Pieces of bounded size, since labels that are soft everywhere have B·K entries of K values each."""
        size = max(1, _ENTRIES_PER_CHUNK // num_classes)
        return (Memberships(*piece) for piece in zip(*(column.split(size) for column in self), strict=True))


def soft_confusions(logits: Tensor, members: Memberships, margin: float) -> Tensor:
    """For each member and class i, its share times σ(margin + z_i − z_j)·S_i. Takes detached logits.

    Here j is the member's class, and S the softmax over the other classes.
    """
    gates, rivals = _factors(logits, members, margin)
    return gates.mul_(rivals).mul_(members.shares[:, None])


def confusion_gradient(logits: Tensor, members: Memberships, margin: float, direction: Tensor) -> Tensor:
    """The gradient of ``(soft_confusions(...) @ direction).sum()`` for the logits.

    Written out, it needs no graph, whose B·K² values under soft labels would not fit in memory.
    """
    gradient = torch.zeros_like(logits)
    for chunk in members.chunks(logits.shape[1]):
        gates, rivals = _factors(logits, chunk, margin)
        terms = (gates * rivals).mul_(direction)
        slopes = gates.neg_().add_(2).mul_(terms).addcmul_(rivals, terms.sum(1, keepdim=True), value=-1)
        # Raising all logits alike changes nothing, which fixes the slope of the true class.
        slopes.scatter_(1, chunk.classes[:, None], -slopes.sum(1, keepdim=True))
        add_to_rows(gradient, chunk.samples, slopes.mul_(chunk.shares[:, None]))
    return gradient


def add_to_rows(total: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """``total[rows] += values`` with repeats, summed in an order that is the same on every rank."""
    if total.device.type == "cuda":
        return total.index_put_((rows,), values, accumulate=True)
    return total.index_add_(0, rows, values)


def gather_batches(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and labels of all ranks, whose batches may differ in size and in being soft."""
    num_classes = logits.shape[1]
    layouts = _all_gather(torch.tensor([len(logits), target.ndim], device=logits.device))
    sizes, ranks_of_labels = torch.stack(layouts).T.tolist()
    is_soft = max(ranks_of_labels) == 2
    if target.ndim == 1:
        target = F.one_hot(target, num_classes) if is_soft else target[:, None]
    message = F.pad(torch.cat([logits, target.to(logits.dtype)], 1).detach(), (0, 0, 0, max(sizes) - len(logits)))
    joined = torch.cat([part[:size] for part, size in zip(_all_gather(message), sizes, strict=True)])
    return joined[:, :num_classes], joined[:, num_classes:] if is_soft else joined[:, num_classes].long()


def _factors(logits: Tensor, members: Memberships, margin: float) -> tuple[Tensor, Tensor]:
    rows, own = logits.index_select(0, members.samples), members.classes[:, None]
    gates = (rows - (rows.gather(1, own) - margin)).sigmoid_()
    return gates, rows.scatter_(1, own, -torch.inf).softmax(1)


def _all_gather(tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(world_size())]
    dist.all_gather(parts, tensor)
    return parts
