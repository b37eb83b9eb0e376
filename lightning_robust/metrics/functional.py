"""The metrics as functions of one batch."""

from lightning_robust.metrics._accuracy import (
    balanced_accuracy,
    worst_class_accuracy,
    worst_group_accuracy,
    worst_group_class_accuracy,
)
from lightning_robust.metrics._degradation import (
    corrupted_degradation_disparity,
    degradation_by_group,
    degradation_disparity_interval,
    mean_corruption_error,
)
from lightning_robust.metrics._drift import directional_drift, embedding_drift, trajectory_deviation_index
from lightning_robust.metrics._geometry import off_manifold_drift, smallest_class_angle
from lightning_robust.metrics._long_tail import shot_accuracy, weighted_confusion_norm, worst_class_gap
from lightning_robust.metrics._parity import accuracy_parity, demographic_parity, equalised_odds
from lightning_robust.metrics._robust import balanced_robust_accuracy, tail_robust_accuracy
from lightning_robust.metrics._style import style_tdi

__all__ = [
    "accuracy_parity",
    "balanced_accuracy",
    "balanced_robust_accuracy",
    "corrupted_degradation_disparity",
    "degradation_by_group",
    "degradation_disparity_interval",
    "demographic_parity",
    "directional_drift",
    "embedding_drift",
    "equalised_odds",
    "mean_corruption_error",
    "off_manifold_drift",
    "shot_accuracy",
    "smallest_class_angle",
    "style_tdi",
    "tail_robust_accuracy",
    "trajectory_deviation_index",
    "weighted_confusion_norm",
    "worst_class_accuracy",
    "worst_class_gap",
    "worst_group_accuracy",
    "worst_group_class_accuracy",
]
