"""Criteria. Each maps logits ``(B, K)`` and labels ``(B,)`` or ``(B, K)`` to one loss per sample."""

from lightning_robust.losses._balanced_softmax import BalancedSoftmaxLoss
from lightning_robust.losses._base import Criterion, CrossEntropyLoss

__all__ = [
    "BalancedSoftmaxLoss",
    "Criterion",
    "CrossEntropyLoss",
]
