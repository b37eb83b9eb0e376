"""Group distributionally robust optimisation (Sagawa et al., 2020)."""

from typing import Literal, Unpack, cast

import torch
from torch import Tensor, nn

from lightning_robust._buffers import resize_buffers_on_load
from lightning_robust._checks import number, one_of
from lightning_robust._distributed import sum_over_ranks, world_size
from lightning_robust._precision import at_least_fp32
from lightning_robust.batch import Batch
from lightning_robust.methods._grouped import GroupedModule
from lightning_robust.methods.base import MethodOptions


class GroupDRO(GroupedModule):
    """Descend Σ q_g·L_g over the groups' mean losses, while q_g ← q_g·exp(η·L_g) shifts weight to the worst.

    The means are over the batches of all ranks. A group that is missing from them has L_g = 0.

    Args:
        model: A network or the name of one.
        step_size: η. At 0 all groups keep the same weight.
        by: Weigh the groups, or every pair of a group and a label.
    """

    log_weights: Tensor

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        step_size: float = 0.01,
        by: Literal["group", "group_and_label"] = "group",
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.step_size = number("step_size", step_size, at_least=0)
        self.by = one_of("by", by, ("group", "group_and_label"))
        if by == "group_and_label" and not self.task.has_classes:
            raise ValueError(f"The task {type(self.task).__name__} has no classes to group by. Use by='group'.")
        # As logarithms, weights that have become tiny can still recover.
        self.register_buffer("log_weights", torch.empty(0))
        resize_buffers_on_load(self)

    @property
    def group_weights(self) -> Tensor:
        """q, ``(G,)`` or ``(G, K)``."""
        return self.log_weights.flatten().softmax(0).view_as(self.log_weights)

    def prepare(self) -> None:
        super().prepare()
        shape = (self._num_groups,) if self.by == "group" else (self._num_groups, self.facts.num_classes)
        if self.log_weights.shape != shape:
            self.log_weights = self.log_weights.new_zeros(shape)

    def training_loss(self, batch: Batch) -> Tensor:
        return self.objective(self.model, batch)

    def task_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        losses, cells = self.sample_losses(logits, batch.target).float(), self._groups(batch)
        if self.by == "group_and_label":
            cells = cells * self.log_weights.shape[1] + cast(Tensor, self.task.classes(batch.target))
        own = losses.new_zeros(2, self.log_weights.numel())
        sums, sizes = sum_over_ranks(own.index_add(1, cells, torch.stack([losses.detach(), torch.ones_like(losses)])))
        # Under true half precision the buffer was cast with the module, and would round its small steps away.
        self.log_weights = at_least_fp32(self.log_weights)
        moved = (self.log_weights.flatten() + self.step_size * sums / sizes.clamp(min=1)).log_softmax(0)
        # An fp16 overflow skips the step, and must not reach the weights either.
        self.log_weights.copy_(moved.view_as(self.log_weights).where(sums.isfinite().all(), self.log_weights))
        # DDP averages the ranks' gradients, which must add up.
        return world_size() * (self.group_weights.flatten()[cells] * losses / sizes[cells]).sum()
