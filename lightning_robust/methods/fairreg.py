"""A fairness regulariser, a baseline of FairSAM."""

from typing import Unpack

from torch import Tensor, nn

from lightning_robust.batch import Batch
from lightning_robust.methods._grouped import GroupedModule
from lightning_robust.methods.base import MethodOptions
from lightning_robust.penalties._group_gap import Gap, GroupGapPenalty
from lightning_robust.tasks import Multiclass


class FairReg(GroupedModule):
    """The mean loss plus a :class:`~lightning_robust.penalties.GroupGapPenalty`, which any method can take.

    Args:
        model: A network or the name of one.
        weight: μ. At 0 this is :class:`ERM`.
        gap: What the penalty compares between groups.
    """

    supported_tasks = (Multiclass,)

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        weight: float = 1.0,
        gap: Gap = "probability_per_label",
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.group_gap = GroupGapPenalty(weight=weight, gap=gap)

    def training_loss(self, batch: Batch) -> Tensor:
        return self.objective(self.model, batch)

    def task_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        return super().task_loss(logits, batch) + self.group_gap(logits, batch.target, self._groups(batch))
