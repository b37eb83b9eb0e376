"""Invariant risk minimisation (Arjovsky et al., 2019)."""

from typing import Unpack

from torch import Tensor, nn

from lightning_robust.batch import Batch
from lightning_robust.methods._warm_up import warn_if_still_warming_up
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.penalties._domains import InvariancePenalty
from lightning_robust.tasks import Multiclass


class IRMv1(RobustModule):
    """Descend the loss plus a penalty on how much each environment would gain by rescaling the logits.

    The environments are the groups, which ``ShiftedDataModule(train_on_shifted=True)`` makes from two domains.

    Args:
        model: A network or the name of one.
        weight: λ. At 0 this is :class:`ERM`.
        warmup: The share of training that passes without the penalty.
    """

    supported_tasks = (Multiclass,)

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        weight: float = 1.0,
        warmup: float = 0.2,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.penalties.append(InvariancePenalty(weight, warmup=warmup))

    def training_loss(self, batch: Batch) -> Tensor:
        return self.objective(self.model, batch)

    def on_train_end(self) -> None:
        if (penalty := self.penalties[-1]).weight:
            warn_if_still_warming_up(self, penalty.warmup)
