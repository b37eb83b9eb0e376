"""Sharpness-aware minimisation (Foret et al., 2021)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_robust._checks import number
from lightning_robust.batch import Batch
from lightning_robust.methods.base import RobustModule
from lightning_robust.sharpness import perturb


class SAM(RobustModule):
    """Descend along the gradient taken at the worst weights within a small ball.

    Args:
        model: A network or the name of one.
        rho: The radius ρ of the ball. At 0 this is :class:`ERM`.
    """

    def __init__(self, model: str | nn.Module = "auto", *, rho: float = 0.05, **kwargs: Any) -> None:
        super().__init__(model, **kwargs)
        self.rho = number("rho", rho, at_least=0)

    def training_loss(self, batch: Batch) -> Tensor:
        ascent = self.objective(self.model, batch, update=False)
        return self.objective(perturb(self.model, self.scaled(ascent), self.rho), batch)

    def _from_scalar_loss(self, loss: Tensor, repeat: Callable[[], Tensor]) -> Tensor:
        # The step may use layers that are not in `model`.
        return perturb(self, self.scaled(loss), self.rho).run(repeat)
