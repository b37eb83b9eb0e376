"""Differential privacy: the private step, its clipping rules and accounting."""

from lightning_robust.privacy._accounting import calibrate_noise, compute_epsilon
from lightning_robust.privacy._batch_norm import replace_batch_norm
from lightning_robust.privacy._clipping import AutomaticClipping, BoundedAdaptiveClipping, Clipping, ConstantClipping
from lightning_robust.privacy._gradients import clipped_gradients
from lightning_robust.privacy._search import search_epsilon
from lightning_robust.privacy._step import PrivateStep

__all__ = [
    "AutomaticClipping",
    "BoundedAdaptiveClipping",
    "Clipping",
    "ConstantClipping",
    "PrivateStep",
    "calibrate_noise",
    "clipped_gradients",
    "compute_epsilon",
    "replace_batch_norm",
    "search_epsilon",
]
