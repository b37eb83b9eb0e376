"""Evaluations that work on any LightningModule whose forward returns logits."""

from lightning_robust.callbacks._attack import AttackEvaluation
from lightning_robust.callbacks._corruption import CorruptionEvaluation
from lightning_robust.callbacks._corruption_report import CorruptionReport
from lightning_robust.callbacks._drift import DriftEvaluation
from lightning_robust.callbacks._long_tail import LongTailEvaluation
from lightning_robust.callbacks._parity import ParityEvaluation

__all__ = [
    "AttackEvaluation",
    "CorruptionEvaluation",
    "CorruptionReport",
    "DriftEvaluation",
    "LongTailEvaluation",
    "ParityEvaluation",
]
