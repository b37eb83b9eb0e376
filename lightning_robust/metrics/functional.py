"""The metrics as functions of one batch."""

from lightning_robust.metrics._accuracy import balanced_accuracy, worst_class_accuracy, worst_group_accuracy

__all__ = [
    "balanced_accuracy",
    "worst_class_accuracy",
    "worst_group_accuracy",
]
