"""torchmetrics for the worst-off class or group. `functional` holds a twin of each. Undefined is NaN."""

from lightning_robust.metrics import functional
from lightning_robust.metrics._accuracy import (
    BalancedAccuracy,
    WorstClassAccuracy,
    WorstGroupAccuracy,
    WorstGroupClassAccuracy,
)
from lightning_robust.metrics._degradation import CorruptedDegradationDisparity, Degradation
from lightning_robust.metrics._drift import DirectionalDrift, EmbeddingDrift, TrajectoryDeviationIndex
from lightning_robust.metrics._geometry import OffManifoldDrift, SmallestClassAngle
from lightning_robust.metrics._long_tail import ShotAccuracy, WeightedConfusionNorm, WorstClassGap
from lightning_robust.metrics._parity import AccuracyParity, DemographicParity, EqualisedOdds
from lightning_robust.metrics._robust import BalancedRobustAccuracy, TailRobustAccuracy
from lightning_robust.metrics._style import StyleTDI

__all__ = [
    "AccuracyParity",
    "BalancedAccuracy",
    "BalancedRobustAccuracy",
    "CorruptedDegradationDisparity",
    "Degradation",
    "DemographicParity",
    "DirectionalDrift",
    "EmbeddingDrift",
    "EqualisedOdds",
    "OffManifoldDrift",
    "ShotAccuracy",
    "SmallestClassAngle",
    "StyleTDI",
    "TailRobustAccuracy",
    "TrajectoryDeviationIndex",
    "WeightedConfusionNorm",
    "WorstClassAccuracy",
    "WorstClassGap",
    "WorstGroupAccuracy",
    "WorstGroupClassAccuracy",
    "functional",
]
