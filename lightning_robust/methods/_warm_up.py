"""A penalty's warm-up is a share of the planned steps, which early stopping may never reach."""

import warnings

from lightning_robust.methods.base import RobustModule


def warn_if_still_warming_up(module: RobustModule, warmup: float) -> None:
    if warmup and module.progress <= warmup and module.trainer.is_global_zero:
        warnings.warn(
            f"Training ended after {module.progress:.1%} of its planned steps, inside the warm-up of {warmup:.0%}, so "
            f"{type(module).__name__}'s penalty has not acted. Set `max_epochs` to the real length, or lower `warmup`.",
            stacklevel=2,
        )
