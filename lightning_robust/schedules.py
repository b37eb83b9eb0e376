"""Learning-rate schedules defined on the fraction of training done, so they fit a run of any length."""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_robust._checks import number

__all__ = ["CosineDecay", "ProgressSchedule", "StepDecay"]


class ProgressSchedule(LRScheduler):
    """Scales the learning rate by ``factor(progress)``. A method sets its length and steps it every step.

    As with torch's ``CosineAnnealingLR``, a rate that is changed from outside, or a new parameter group, goes on
    from its own value along the same curve.

    Args:
        optimizer: The optimizer to steer.
        warmup: The fraction of training over which the rate rises linearly.
        total_steps: The length of training. Only needed outside this library's methods.
    """

    def __init__(self, optimizer: Optimizer, *, warmup: float = 0.0, total_steps: int | None = None) -> None:
        self.warmup = number("warmup", warmup, at_least=0, below=1)
        self.total_steps = total_steps
        super().__init__(optimizer)

    def factor(self, progress: float) -> float:
        """The multiple of the base rate at `progress`, which runs from 0 to 1."""
        raise NotImplementedError

    def set_total_steps(self, total_steps: int) -> None:
        """Set the length of training, and the current rate to match."""
        self._follow_optimizer()
        self.total_steps = total_steps
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def step(self, epoch: int | None = None) -> None:
        if epoch is None and self.last_epoch >= 0 and hasattr(self, "_last_lr"):
            self._follow_optimizer()
        super().step(epoch)

    def get_lr(self) -> list[Any]:
        if not self.total_steps and self.last_epoch > 0:
            raise ValueError(f"{type(self).__name__} needs the length of training: pass `total_steps`.")
        rise, factor = self._multiples()
        return [rate * rise * factor for rate in self.base_lrs]

    def _multiples(self) -> tuple[float, float]:
        if not self.total_steps:
            return 1.0, 1.0
        rise = min(1.0, (self.last_epoch + 1) / max(1.0, self.warmup * self.total_steps))
        return rise, self.factor(min(1.0, self.last_epoch / self.total_steps))

    def _follow_optimizer(self) -> None:
        """Go on from any rate that somebody else has set, and from that of any new group."""
        multiple = math.prod(self._multiples()) or 1.0
        known = dict(enumerate(zip(self._last_lr, self.base_lrs, strict=True)))
        self.base_lrs = [
            known[index][1] if index in known and group["lr"] == known[index][0] else group["lr"] / multiple
            for index, group in enumerate(self.optimizer.param_groups)
        ]


class CosineDecay(ProgressSchedule):
    """Half a cosine, from the base rate at the end of the warm-up to zero at the end of training."""

    def factor(self, progress: float) -> float:
        return 0.5 * (1 + math.cos(math.pi * max(0.0, progress - self.warmup) / (1 - self.warmup)))


class StepDecay(ProgressSchedule):
    """Multiplies the rate by `decay` at each of the `milestones`, which are fractions of training."""

    def __init__(
        self,
        optimizer: Optimizer,
        *,
        milestones: Sequence[float] = (0.75, 0.9),
        decay: float = 0.1,
        warmup: float = 0.0,
        total_steps: int | None = None,
    ) -> None:
        self.milestones = [number("milestones", milestone, above=0, below=1) for milestone in milestones]
        self.decay = number("decay", decay, above=0)
        super().__init__(optimizer, warmup=warmup, total_steps=total_steps)

    def factor(self, progress: float) -> float:
        return self.decay ** sum(progress >= milestone for milestone in self.milestones)
