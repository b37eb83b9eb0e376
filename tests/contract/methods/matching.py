from lightning_robust.attacks import PGD
from lightning_robust.nuisance import AttackEstimator
from tests.contract.cases import Case

CASES = {
    # Attack directions are estimated anew each epoch, which gives the covariance a history to resume.
    "PMH": Case(
        arguments=lambda: {"covariance": AttackEstimator(PGD(eps=0.05, steps=2), rank=2)},
        zero_strength=lambda: {"weight": 0.0},
    ),
    # The groups are alike here, so the default weight would leave CORAL all but equal to ERM.
    "CORAL": Case(arguments=lambda: {"weight": 1000.0}, zero_strength=lambda: {"weight": 0.0}),
    "IRMv1": Case(zero_strength=lambda: {"weight": 0.0}),
}
