"""torchmetrics for the worst-off class or group. `functional` holds a twin of each. Undefined is NaN."""

from lightning_robust.metrics import functional
from lightning_robust.metrics._accuracy import BalancedAccuracy, WorstClassAccuracy, WorstGroupAccuracy

__all__ = [
    "BalancedAccuracy",
    "WorstClassAccuracy",
    "WorstGroupAccuracy",
    "functional",
]
