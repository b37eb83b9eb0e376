"""Evaluations that work on any LightningModule whose forward returns logits."""

from lightning_robust.callbacks._attack import AttackEvaluation

__all__ = [
    "AttackEvaluation",
]
