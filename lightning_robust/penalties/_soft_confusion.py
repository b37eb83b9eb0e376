"""What each sample of a batch adds to the soft confusion matrix."""

from collections.abc import Iterable, Iterator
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

    def fit_one_chunk(self, num_classes: int) -> bool:
        return len(self.samples) <= _chunk_size(num_classes)


class Factors(NamedTuple):
    """For each member, of class j, and each class i: σ(margin + z_i − z_j), and the softmax S_i over all but j."""

    members: Memberships
    gates: Tensor
    rivals: Tensor

    @classmethod
    def in_chunks(cls, logits: Tensor, members: Memberships, margin: float) -> Iterator["Factors"]:
        """Pieces of bounded size, since labels that are soft everywhere have B·K members. Takes detached logits."""
        size = _chunk_size(logits.shape[1])
        for start in range(0, len(members.samples), size):
            chunk = Memberships(*(column[start : start + size] for column in members))
            rows, own = logits.index_select(0, chunk.samples), chunk.classes[:, None]
            gates = (rows - (rows.gather(1, own) - margin)).sigmoid_()
            yield cls(chunk, gates, rows.scatter_(1, own, -torch.inf).softmax(1))

    def weights(self, by_class: Tensor) -> Tensor:
        """Each member's share times its class's weight, as a column."""
        return (self.members.shares * by_class.index_select(0, self.members.classes))[:, None]


def add_confusions(by_true_class: Tensor, chunks: Iterable[Factors], by_class: Tensor) -> None:
    """Add each member's gates times rivals, weighted, to the row of its class."""
    for chunk in chunks:
        confusions = (chunk.gates * chunk.rivals).mul_(chunk.weights(by_class))
        # An overflow that a gradient scaler forgives must not stay in the average for good.
        add_to_rows(by_true_class, chunk.members.classes, confusions.nan_to_num_(0.0))


def confusion_gradient(logits: Tensor, chunks: Iterable[Factors], by_class: Tensor, direction: Tensor) -> Tensor:
    """The gradient for the logits of what `add_confusions` adds, times `direction` and summed. Overwrites `chunks`.

    Written out, it needs no graph, whose B·K² values under soft labels would not fit in memory.
    """
    gradient = torch.zeros_like(logits)
    for chunk in chunks:
        members, gates, rivals = chunk
        terms = (gates * rivals).mul_(direction)
        slopes = gates.neg_().add_(2).mul_(terms).addcmul_(rivals, terms.sum(1, keepdim=True), value=-1)
        # Raising all logits alike changes nothing, which fixes the slope of the true class.
        slopes.scatter_(1, members.classes[:, None], -slopes.sum(1, keepdim=True))
        add_to_rows(gradient, members.samples, slopes.mul_(chunk.weights(by_class)))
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


def _chunk_size(num_classes: int) -> int:
    return max(1, _ENTRIES_PER_CHUNK // num_classes)


def _all_gather(tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(world_size())]
    dist.all_gather(parts, tensor)
    return parts
