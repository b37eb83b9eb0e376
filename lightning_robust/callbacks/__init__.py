"""Evaluations that work on any LightningModule whose forward returns logits."""

from lightning_robust.callbacks._attack import AttackEvaluation
from lightning_robust.callbacks._drift import DriftEvaluation

__all__ = [
    "AttackEvaluation",
    "DriftEvaluation",
]
