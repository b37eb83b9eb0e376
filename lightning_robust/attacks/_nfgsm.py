"""N-FGSM: Make Some Noise (de Jorge et al., 2022)."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from lightning_robust._checks import number
from lightning_robust.attacks._ball import Ball
from lightning_robust.attacks._pgd import PGD

TRAINING_ONLY = (
    "NFGSM is for training: it takes one step and leaves the budget, so accuracy under it is not robust accuracy. "
    "Evaluate with PGD or AutoAttack."
)


class NFGSM(PGD):
    """Strong uniform noise and then one signed step of ε, with no projection. For ℓ∞ training alone.

    An example lies up to (`noise` + 1)·ε from its input, inside `bounds`. One-step training can overfit to its own
    attack, so `evaluate` is refused, and a method that trains with this is validated with 20 steps of PGD at ε.
    A budget per class or sample scales the step, and not the noise.

    Args:
        eps: The budget ε that the network should withstand, in the units of the inputs.
        noise: The noise is uniform within ±`noise`·ε. It also replaces the start of TRADES.
        bounds: The range of valid inputs, or None for unbounded ones.

    >>> model, inputs = torch.nn.Linear(64, 2), torch.full((1, 64), 0.5)
    >>> 0.2 < float((NFGSM(0.1)(model, inputs, torch.tensor([0])) - inputs).abs().max()) <= 0.3
    True
    """

    def __init__(
        self, eps: float | str = 8 / 255, *, noise: float = 2.0, bounds: Sequence[float] | None = (0.0, 1.0)
    ) -> None:
        super().__init__(eps, steps=1, bounds=bounds)
        self.noise = number("noise", noise, at_least=0)

    def evaluate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(TRAINING_ONLY)

    def worst_case(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(TRAINING_ONLY)

    @property
    def _step_length(self) -> float:
        return self.eps

    @property
    def _slack(self) -> float:
        return self.noise * self.eps

    def _start(self, ball: Ball, generator: torch.Generator, noise: float | None = None) -> Tensor:
        # Noise that followed a class's budget would tell the network the label.
        return Ball(ball.centre, self._slack, ball.norm, ball.bounds).uniform_start(generator)
