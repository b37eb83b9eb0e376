"""Empirical risk minimisation."""

from collections.abc import Callable
from typing import TypeVar

from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_robust.batch import Batch
from lightning_robust.methods._wrap import refusal, unwrapped
from lightning_robust.methods.base import RobustModule

M = TypeVar("M", bound=LightningModule)


class ERM(RobustModule):
    """Ordinary training: descend the mean loss plus the penalties."""

    @classmethod
    def wrap(cls, module: M) -> M:
        """Return your own LightningModule training as it is written, which undoes `SAM.wrap`."""
        if cls is not ERM:
            raise refusal(cls)
        return unwrapped(module)

    def training_loss(self, batch: Batch) -> Tensor:
        return self.objective(self.model, batch)

    def _from_scalar_loss(self, loss: Tensor, repeat: Callable[[], Tensor]) -> Tensor:
        return loss
