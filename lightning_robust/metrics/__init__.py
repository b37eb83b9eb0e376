"""torchmetrics for the worst-off class or group. `functional` holds a twin of each. Undefined is NaN."""

from lightning_robust.metrics import functional
from lightning_robust.metrics._accuracy import BalancedAccuracy, WorstClassAccuracy, WorstGroupAccuracy
from lightning_robust.metrics._long_tail import ShotAccuracy, WeightedConfusionNorm, WorstClassGap

__all__ = [
    "BalancedAccuracy",
    "ShotAccuracy",
    "WeightedConfusionNorm",
    "WorstClassAccuracy",
    "WorstClassGap",
    "WorstGroupAccuracy",
    "functional",
]
