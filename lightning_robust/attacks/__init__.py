"""Adversarial attacks. Call one to get examples to train on; use its `evaluate` to measure robustness."""

from lightning_robust.attacks._autoattack import AutoAttack
from lightning_robust.attacks._base import Attack, AttackResult
from lightning_robust.attacks._nfgsm import NFGSM
from lightning_robust.attacks._pgd import FGSM, PGD

__all__ = ["FGSM", "NFGSM", "PGD", "Attack", "AttackResult", "AutoAttack"]
