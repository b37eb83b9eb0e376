"""Empirical risk minimisation."""

from collections.abc import Callable

from torch import Tensor

from lightning_robust.batch import Batch
from lightning_robust.methods.base import RobustModule


class ERM(RobustModule):
    """Ordinary training: descend the mean loss plus the penalties."""

    def training_loss(self, batch: Batch) -> Tensor:
        return self.objective(self.model, batch)

    def _from_scalar_loss(self, loss: Tensor, repeat: Callable[[], Tensor]) -> Tensor:
        return loss
