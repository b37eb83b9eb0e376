"""Reweighing (Kamiran and Calders, 2012)."""

from typing import Unpack

import torch
from torch import Tensor, nn

from lightning_robust._buffers import resize_buffers_on_load
from lightning_robust.batch import Batch
from lightning_robust.methods._grouped import GroupedModule
from lightning_robust.methods.base import MethodOptions


class Reweighing(GroupedModule):
    """Weigh each sample by P(group)·P(label) / P(group, label), which makes the two independent in training.

    The weights, ``cell_weights`` of shape ``(G, K)``, come from the training set's counts. A pair that does not
    occur there has the weight 1. Where group and label are independent already, this is :class:`ERM`.

    Under a task that has no one label per sample, such as regression, every group gets the same total weight, and
    ``cell_weights`` has shape ``(G, 1)``.
    """

    cell_weights: Tensor

    def __init__(self, model: str | nn.Module = "auto", **kwargs: Unpack[MethodOptions]) -> None:
        super().__init__(model, **kwargs)
        self.register_buffer("cell_weights", torch.empty(0))
        resize_buffers_on_load(self)

    def prepare(self) -> None:
        if self.task.has_classes:
            counts = self.facts.group_class_counts.double()
            wanted = counts.sum(1, keepdim=True) * counts.sum(0) / counts.sum()
        else:
            counts = self.facts.group_counts.double()[:, None]
            wanted = counts[counts > 0].mean()
        super().prepare()
        self.cell_weights = torch.where(counts > 0, wanted / counts, 1.0).to(self.cell_weights)

    def training_loss(self, batch: Batch) -> Tensor:
        return self.objective(self.model, batch)

    def task_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        by_label, target = self.cell_weights[self._groups(batch)], batch.target
        if (labels := self.task.classes(target)) is None:
            weights = by_label[:, 0]
        elif target.shape == by_label.shape:
            weights = (by_label * target).sum(1)
        else:
            weights = by_label.gather(1, labels[:, None])[:, 0]
        return (weights * self.sample_losses(logits, target)).mean()
