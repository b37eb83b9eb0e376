"""One LightningModule per method. The class says how a step is taken; losses and penalties are arguments."""

from lightning_robust.methods.adversarial_training import AdversarialTraining
from lightning_robust.methods.augmented_training import AugmentedTraining
from lightning_robust.methods.base import RobustModule
from lightning_robust.methods.car import CAR
from lightning_robust.methods.concutmix import ConCutMix
from lightning_robust.methods.coral import CORAL
from lightning_robust.methods.dpo import DPO
from lightning_robust.methods.dpsgd import DPSGD
from lightning_robust.methods.erm import ERM
from lightning_robust.methods.fairreg import FairReg
from lightning_robust.methods.fairsam import FairSAM
from lightning_robust.methods.gml import GML
from lightning_robust.methods.group_dro import GroupDRO
from lightning_robust.methods.group_sam import GroupSAM
from lightning_robust.methods.irm import IRMv1
from lightning_robust.methods.ldam import LDAM
from lightning_robust.methods.los import LOS
from lightning_robust.methods.mart import MART
from lightning_robust.methods.mcat import MCAT
from lightning_robust.methods.pmh import PMH
from lightning_robust.methods.reat import REAT
from lightning_robust.methods.reweighing import Reweighing
from lightning_robust.methods.robal import RoBal
from lightning_robust.methods.sam import SAM
from lightning_robust.methods.self_distillation import SelfDistillation
from lightning_robust.methods.taet import TAET
from lightning_robust.methods.trades import TRADES

__all__ = [
    "CAR",
    "CORAL",
    "DPO",
    "DPSGD",
    "ERM",
    "GML",
    "LDAM",
    "LOS",
    "MART",
    "MCAT",
    "PMH",
    "REAT",
    "SAM",
    "TAET",
    "TRADES",
    "AdversarialTraining",
    "AugmentedTraining",
    "ConCutMix",
    "FairReg",
    "FairSAM",
    "GroupDRO",
    "GroupSAM",
    "IRMv1",
    "Reweighing",
    "RoBal",
    "RobustModule",
    "SelfDistillation",
]
