"""How much noise a fit adds, and how many steps it may take."""

import math
from typing import NamedTuple

from lightning.pytorch import Trainer

from lightning_robust.privacy._accounting import noise_for, spent, steps_within
from lightning_robust.privacy._ledger import Ledger
from lightning_robust.privacy._renyi import Phase

# With less than the rest of the budget left, further steps would need noise that wipes out the weights.
_SPENT_SHARE = 0.97
_MOST_STEPS = 10**8


class Allowance(NamedTuple):
    """`steps` is infinite if no budget limits them."""

    noise_multiplier: float
    steps: float


class RunPlan(NamedTuple):
    """What a fit will do. `steps` is the most that it will take, and infinite if nothing ends it."""

    sample_rate: float
    noise_multiplier: float
    steps: float
    delta: float


def steps_left(trainer: Trainer, per_epoch: int, *, same_epochs: bool) -> float:
    """The optimizer steps that a fit will still take. `same_epochs`: earlier epochs had as many as those to come."""
    left = math.inf if trainer.max_steps == -1 else trainer.max_steps - trainer.global_step
    if trainer.max_epochs is None or trainer.max_epochs == -1:
        return max(1, left)
    taken = trainer.global_step if same_epochs else trainer.current_epoch * per_epoch
    return max(1, min(left, trainer.max_epochs * per_epoch - taken))


def steps_per_epoch(trainer: Trainer, batches: int) -> int:
    """The optimizer steps in an epoch over a loader of so many `batches`."""
    limit = trainer.limit_train_batches
    used = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    return math.ceil(used / trainer.accumulate_grad_batches)


def allowance(
    ledger: Ledger, sample_rate: float, steps: float, *, target: float | None, noise: float | None, delta: float
) -> Allowance:
    """`target` covers the ledger's steps as well as the `steps` to come."""
    if target is None:
        assert noise is not None
        return Allowance(noise, math.inf)
    history = ledger.phases
    if ledger.search_cost:
        if (total := ledger.spent(delta).epsilon) < _SPENT_SHARE * target:
            raise ValueError(
                f"This module won a private search that spent ε = {total:.3g}, and `target_epsilon` cannot plan steps "
                "on top of a search. Set `target_epsilon=None` and a `noise_multiplier`; `epsilon` keeps adding up."
            )
        return Allowance(math.inf, 0)
    if noise is not None:
        planned = Phase(sample_rate, noise, int(min(steps, _MOST_STEPS)))
        fits = math.isfinite(steps) and spent([*history, planned], delta).epsilon <= target
        return Allowance(noise, planned.steps if fits else steps_within(target, history, planned, delta))
    if math.isinf(steps):
        raise ValueError("`target_epsilon` is spread over the length of training. Set `max_epochs` or `max_steps`.")
    if history:
        # A resumed run keeps its noise.
        continued = Phase(sample_rate, history[-1].noise_multiplier, int(steps))
        if _SPENT_SHARE * target <= spent([*history, continued], delta).epsilon <= target:
            return Allowance(continued.noise_multiplier, steps)
        if ledger.spent(delta).epsilon >= _SPENT_SHARE * target:
            return Allowance(math.inf, 0)
    return Allowance(noise_for(target, history, sample_rate, int(steps), delta), steps)


def refuse_minimum_beyond(trainer: Trainer, per_epoch: int, steps: float) -> None:
    """Lightning ignores a request to stop before `min_steps` and `min_epochs`."""
    needed = max(
        (trainer.min_steps or 0) - trainer.global_step,
        ((trainer.min_epochs or 0) - trainer.current_epoch) * per_epoch,
    )
    if needed > steps:
        raise ValueError(
            f"The privacy budget allows {steps:.0f} more steps, fewer than `min_steps` or `min_epochs` demand. "
            "Lower those, or raise `target_epsilon`."
        )
