from lightning_robust import AdversarialTraining
from lightning_robust.attacks import PGD
from lightning_robust.losses import BalancedSoftmaxLoss
from tests.contract.cases import Case


def attacked(**options):
    return lambda: {"attack": PGD(0.05, steps=2), **options}


CASES = {
    "AdversarialTraining": Case(attacked(), zero_strength=lambda: {"attack": PGD(0.0)}),
    "MCAT": Case(
        attacked(manifold_weight=1.0, warmup_epochs=2, refit_every=2, generator_steps=3, search_steps=1),
        zero_strength=lambda: {"manifold_weight": 0.0, "geometry_weight": 0.0},
        baseline=AdversarialTraining,
        baseline_arguments=attacked(),
    ),
    "TRADES": Case(attacked(), zero_strength=lambda: {"kl_weight": 0.0}),
    "MART": Case(attacked(weight_perturbation=0.01)),
    "RoBal": Case(attacked(prediction_prior_scale=0.2)),
    "REAT": Case(
        attacked(attack_with_batch_statistics=True),
        zero_strength=lambda: {"tail_weight": 0.0, "attack_with_batch_statistics": False},
        baseline=AdversarialTraining,
        baseline_arguments=lambda: attacked(criterion=BalancedSoftmaxLoss())(),
    ),
    "TAET": Case(attacked(), zero_strength=lambda: {"clean_fraction": 1.0}),
    "SelfDistillation": Case(attacked(teacher_fraction=0.4)),
}
