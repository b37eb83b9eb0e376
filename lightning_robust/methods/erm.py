"""Empirical risk minimisation."""

from torch import Tensor

from lightning_robust.batch import Batch
from lightning_robust.methods.base import RobustModule


class ERM(RobustModule):
    """Ordinary training: descend the mean loss plus the penalties."""

    def training_loss(self, batch: Batch) -> Tensor:
        return self.objective(self.model, batch)
