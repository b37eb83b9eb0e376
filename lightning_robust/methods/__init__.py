"""One LightningModule per method. The class says how a step is taken; losses and penalties are arguments."""

from lightning_robust.methods.base import RobustModule
from lightning_robust.methods.car import CAR
from lightning_robust.methods.erm import ERM
from lightning_robust.methods.fairsam import FairSAM
from lightning_robust.methods.sam import SAM

__all__ = [
    "CAR",
    "ERM",
    "SAM",
    "FairSAM",
    "RobustModule",
]
