"""Terms added to a method's loss through ``penalties=``. Each also works alone."""

from lightning_robust.penalties._base import Penalty, Step
from lightning_robust.penalties._confusion import ConfusionSpectralPenalty
from lightning_robust.penalties._domains import CoralPenalty, InvariancePenalty
from lightning_robust.penalties._group_gap import GroupGapPenalty
from lightning_robust.penalties._matching import MatchingPenalty
from lightning_robust.penalties._simplex import SimplexGeometryPenalty
from lightning_robust.penalties._style import StylePenalty

__all__ = [
    "ConfusionSpectralPenalty",
    "CoralPenalty",
    "GroupGapPenalty",
    "InvariancePenalty",
    "MatchingPenalty",
    "Penalty",
    "SimplexGeometryPenalty",
    "Step",
    "StylePenalty",
]
