from lightning_robust import GroupDRO
from lightning_robust.nuisance import LightingShift
from tests.contract.cases import Case

CASES = {
    "FairSAM": Case(
        zero_strength=lambda: {"rho": 0.0}, baseline=GroupDRO, baseline_arguments=lambda: {"step_size": 0.0}
    ),
    "GroupSAM": Case(zero_strength=lambda: {"rho": 0.0}),
    "GroupDRO": Case(arguments=lambda: {"by": "group_and_label", "step_size": 0.1}),
    "AugmentedTraining": Case(
        arguments=lambda: {"transform": LightingShift(strength=0.05)}, zero_strength=lambda: {"share": 0.0}
    ),
    "Reweighing": Case(),
    "FairReg": Case(zero_strength=lambda: {"weight": 0.0}),
}
