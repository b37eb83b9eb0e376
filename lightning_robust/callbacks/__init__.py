"""Evaluations that work on any LightningModule whose forward returns logits."""

from lightning_robust.callbacks._attack import AttackEvaluation
from lightning_robust.callbacks._drift import DriftEvaluation
from lightning_robust.callbacks._parity import ParityEvaluation

__all__ = [
    "AttackEvaluation",
    "DriftEvaluation",
    "ParityEvaluation",
]
