"""Noticing a non-finite loss without making every step wait for the device."""

import torch
from torch import Tensor

NON_FINITE_REMEDY = (
    "Lower the learning rate, set `gradient_clip_val`, or look for NaN or infinite values in the inputs. "
    "Checkpoints written earlier are untouched."
)
# A gradient scaler skips a step that overflows, so only a run of them shows that training has diverged.
_TOLERATED_UNDER_SCALING = 20


class LossWatch:
    """Counts consecutive non-finite losses on their own device."""

    def __init__(self) -> None:
        self._streak: Tensor | int = 0
        self._failed: Tensor | bool = False

    def observe(self, loss: Tensor, *, scaled: bool) -> None:
        self._streak = torch.where(loss.isfinite(), 0, self._streak + 1)
        self._failed = (self._streak > (_TOLERATED_UNDER_SCALING if scaled else 0)) | self._failed

    def check(self, step: int) -> None:
        if self._failed:
            raise FloatingPointError(
                f"The training loss is non-finite (NaN or infinite) at step {step}. {NON_FINITE_REMEDY}"
            )
