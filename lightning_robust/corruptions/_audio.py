"""Corruptions of waveforms ``(B, samples)``."""

import torch
from torch import Tensor

from lightning_robust.corruptions._draws import Draws

#: For each severity, the signal-to-noise ratio and the change of level.
DECIBELS = {"white_noise": (30, 20, 15, 10, 5), "gain": (6, 12, 18, 24, 30)}


def corrupt_audio(waves: Tensor, name: str, severity: int, draws: Draws) -> Tensor:
    """The result clips at full scale, as a recording does."""
    ratio = 10 ** (DECIBELS[name][severity - 1] / 20)
    if name == "gain":
        changed = waves * ratio ** draws.uniform((1,), -1, 1).sign()
    else:
        # Padding at the end is no part of the recording: it neither lowers the level nor gets noise.
        is_recorded = waves.ne(0).flip(1).cumsum(1).flip(1) > 0
        level = (waves.square().sum(1, keepdim=True) / is_recorded.sum(1, keepdim=True).clamp(min=1)).sqrt()
        changed = waves + draws.normal(waves.shape[1:]) * is_recorded * (level / ratio)
    full_scale = waves.abs().amax(1, keepdim=True).clamp(min=1)
    return torch.clamp(changed, -full_scale, full_scale)
