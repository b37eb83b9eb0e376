"""Finding the samples on which a model is weak, without group labels. Everything here takes arrays."""

from lightning_robust.evaluation.slices._confirm import Outcomes, SliceResult, confirm_slices
from lightning_robust.evaluation.slices._search import find_slices, held_out_part
from lightning_robust.evaluation.slices._slice import Samples, Slice, membership

__all__ = [
    "Outcomes",
    "Samples",
    "Slice",
    "SliceResult",
    "confirm_slices",
    "find_slices",
    "held_out_part",
    "membership",
]
