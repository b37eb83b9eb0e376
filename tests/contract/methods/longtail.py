from lightning_robust import ERM
from lightning_robust.losses import CrossEntropyLoss
from lightning_robust.models import use_cosine_head
from tests.contract.cases import Case


class CosineERM(ERM):
    def adapt_model(self, model):
        return use_cosine_head(model)


TWO_STAGES = Case(
    arguments=lambda: {"head_fraction": 0.4},
    zero_strength=lambda: {"head_fraction": 0.0},
    exempt={
        "test_batch_norm_sees_each_batch_once_and_frozen_layers_stay_frozen": (
            "the second stage freezes BatchNorm; tests/long_tail/test_two_stages.py counts the first stage's batches"
        )
    },
)

CASES = {
    "CAR": Case(zero_strength=lambda: {"weight": 0.0}),
    "LDAM": Case(
        arguments=lambda: {"reweight_after": 0.6},
        zero_strength=lambda: {"margin": 0.0, "overlap": 0.0},
        baseline=CosineERM,
    ),
    "LOS": TWO_STAGES,
    "GML": TWO_STAGES,
    "ConCutMix": Case(
        zero_strength=lambda: {
            "mix_probability": 0.0,
            "contrastive_weight": 0.0,
            "classification_weight": 1.0,
            "cosine_scale": None,
            "criterion": CrossEntropyLoss(),
        }
    ),
}
