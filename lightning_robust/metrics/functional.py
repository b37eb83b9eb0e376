"""The metrics as functions of one batch."""

from lightning_robust.metrics._accuracy import balanced_accuracy, worst_class_accuracy, worst_group_accuracy
from lightning_robust.metrics._long_tail import shot_accuracy, weighted_confusion_norm, worst_class_gap

__all__ = [
    "balanced_accuracy",
    "shot_accuracy",
    "weighted_confusion_norm",
    "worst_class_accuracy",
    "worst_class_gap",
    "worst_group_accuracy",
]
