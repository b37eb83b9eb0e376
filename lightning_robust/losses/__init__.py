"""Criteria. Each maps logits ``(B, K)`` and labels ``(B,)`` or ``(B, K)`` to one loss per sample."""

from lightning_robust.losses._balanced_softmax import BalancedSoftmaxLoss
from lightning_robust.losses._base import Criterion, CrossEntropyLoss
from lightning_robust.losses._reweighted import ClassBalancedLoss, FocalLoss
from lightning_robust.losses._sample_weights import fair_sample_weights, first_order_sharpness, second_order_sharpness

__all__ = [
    "BalancedSoftmaxLoss",
    "ClassBalancedLoss",
    "Criterion",
    "CrossEntropyLoss",
    "FocalLoss",
    "fair_sample_weights",
    "first_order_sharpness",
    "second_order_sharpness",
]
