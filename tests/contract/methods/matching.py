from lightning_robust.attacks import PGD
from lightning_robust.nuisance import AttackEstimator
from tests.contract.cases import Case

CASES = {
    # Attack directions are estimated anew each epoch, which gives the covariance a history to resume.
    "PMH": Case(
        arguments=lambda: {"covariance": AttackEstimator(PGD(eps=0.05, steps=2), rank=2)},
        zero_strength=lambda: {"weight": 0.0},
    ),
    "CORAL": Case(zero_strength=lambda: {"weight": 0.0}),
    "IRMv1": Case(zero_strength=lambda: {"weight": 0.0}),
}
