"""Sharpness-aware minimisation (Foret et al., 2021)."""

from collections.abc import Callable
from typing import TypeVar, Unpack

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_robust._checks import number, whole_number
from lightning_robust.batch import Batch
from lightning_robust.methods._wrap import SharpnessAwareStep, refusal, unwrapped
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.sharpness import perturb

M = TypeVar("M", bound=LightningModule)


class SAM(RobustModule):
    """Descend along the gradient taken at the worst weights within a small ball.

    Args:
        model: A network or the name of one.
        rho: The radius ρ of the ball. At 0 this is :class:`ERM`.
        perturb_every: Perturb on every k-th optimizer step only. The steps between are ordinary ones, at half the cost.
    """

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        rho: float = 0.05,
        perturb_every: int = 1,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self.rho = number("rho", rho, at_least=0)
        self.perturb_every = whole_number("perturb_every", perturb_every)

    @classmethod
    def wrap(cls, module: M, *, rho: float = 0.05, perturb_every: int = 1) -> M:
        """Make your own LightningModule train with SAM, and return it: the same object, of the same class.

        Its `training_step` runs again at the perturbed weights, where it logs nothing and leaves the module's
        state alone. All else is the module's own, and its checkpoints hold nothing of this library.

        Args:
            module: Its `training_step` returns a loss, or a dict with one, under automatic optimization.
            rho: The radius ρ of the ball, over the weights that the optimizer holds.
            perturb_every: Perturb on every k-th optimizer step only.
        """
        if cls is not SAM:
            raise refusal(cls)
        step = SharpnessAwareStep(module, number("rho", rho, at_least=0), whole_number("perturb_every", perturb_every))
        unwrapped(module).training_step = step
        return module

    def training_loss(self, batch: Batch) -> Tensor:
        if self.global_step % self.perturb_every:
            return self.objective(self.model, batch)
        ascent = self.objective(self.model, batch, update=False)
        return self.objective(self._perturbed(ascent, self.rho), batch)

    def _from_scalar_loss(self, loss: Tensor, repeat: Callable[[], Tensor]) -> Tensor:
        if self.global_step % self.perturb_every:
            return loss
        # The step may use layers that are not in `model`.
        return perturb(self, self.scaled(loss), self.rho).run(repeat)
